"""Links to files that are not pages: library code is shown highlighted, and notebooks download."""

import html
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.highlighting import PygmentsBridge
from sphinx.util.osutil import relative_uri

# Schemes for MyST to pass through, followed by a path from the root of the repository.
SOURCE_SCHEME = "source"
DOWNLOAD_SCHEME = "download"
FILE_LINK_PATTERN = re.compile(r"\]\(([\w./-]+\.(?:py|ipynb))\)")


def rewrite_file_links(app: Sphinx, docname: str, markdown: str) -> str:
    """Give a scheme to each link to a notebook, or to a .py file that is not a page.

    MyST would take both for links to pages, as chapters have those suffixes.
    """

    def rewrite_link(match: re.Match[str]) -> str:
        path = Path(os.path.normpath(Path(docname).parent / match[1]))
        if not (app.srcdir / path).is_file():
            return match[0]  # MyST warns of it
        if path.suffix == ".ipynb":
            return f"]({DOWNLOAD_SCHEME}:{path.as_posix()})"
        if path.with_suffix("").as_posix() in app.env.found_docs:
            return match[0]
        return f"]({SOURCE_SCHEME}:{path.as_posix()})"

    return FILE_LINK_PATTERN.sub(rewrite_link, markdown)


def resolve_file_links(app: Sphinx, doctree: nodes.document) -> None:
    """Replace the schemes of `rewrite_file_links` with relative URLs, and note the source files."""
    docname = app.env.docname
    source_paths = []
    for reference in list(doctree.findall(nodes.reference)):
        scheme, _, path = reference.get("refuri", "").partition(":")
        if scheme == SOURCE_SCHEME:
            source_paths.append(path)
            reference["refuri"] = relative_uri(docname, f"source/{path}.html")
            reference["internal"] = True
        elif scheme == DOWNLOAD_SCHEME:
            url = html.escape(relative_uri(docname, path))
            start_tag = f'<a class="reference download" download href="{url}">'
            start = nodes.raw("", start_tag, format="html")
            end = nodes.raw("", "</a>", format="html")
            reference.replace_self([start, *reference.children, end])
    # Sphinx merges `metadata` from parallel processes, and keeps it for incremental builds.
    app.env.metadata[docname]["linked_source_paths"] = source_paths


def generate_source_pages(app: Sphinx) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Yield the name, context and template of a page for each .py file that the book links to."""
    paths = set()
    for metadata in app.env.metadata.values():
        paths.update(metadata.get("linked_source_paths", ()))
    highlighter = PygmentsBridge("html")
    for path in sorted(paths):
        code = (app.srcdir / path).read_text(encoding="utf-8")
        listing = highlighter.highlight_block(code, "python", linenos="inline")
        title = html.escape(path)
        body = f'<h1>{title}</h1>\n<div class="highlight-python notranslate">{listing}</div>'
        yield f"source/{path}", {"title": title, "body": body}, "page.html"
