"""The Sphinx extension that turns the chapters and the manual into a website."""

from typing import Any

import sphinx.builders
from myst_nb.core.render import MimeData, NbElementRenderer
from sphinx.application import Sphinx

from nmt_core.course.book import chapter_pages, links

CHUNK_STRIDE = 4
_render_image = NbElementRenderer.render_image


def render_image_with_alt_text(renderer: NbElementRenderer, data: MimeData) -> list[Any]:
    """Render an image output with the alt text of its metadata, which MyST-NB ignores."""
    image_nodes = _render_image(renderer, data)
    if alt := data.output_metadata.get(data.mime_type, {}).get("alt"):
        image_nodes[0]["alt"] = alt
    return image_nodes


def make_single_page_chunks(docnames: list[str], process_count: int) -> list[list[str]]:
    """Return one parallel task per page, so that the processes finish at about the same time.

    Adjacent chapters share cached runs and would block on their locks, so they are interleaved.
    """
    return [[name] for offset in range(CHUNK_STRIDE) for name in docnames[offset::CHUNK_STRIDE]]


def setup(app: Sphinx) -> dict[str, bool]:
    """Register the extension. List it after the extensions that it patches."""
    setattr(NbElementRenderer, "render_image", render_image_with_alt_text)  # noqa: B010
    if app.config.nb_execution_mode != "off":
        setattr(sphinx.builders, "make_chunks", make_single_page_chunks)  # noqa: B010
    # These do not declare that they are safe, so Sphinx would execute one chapter at a time.
    for name in ("sphinx_multitoc_numbering", "sphinx-mathjax-offline"):
        app.extensions[name].parallel_read_safe = True

    app.connect("source-read", chapter_pages.prepare_source)
    # Sphinx collects titles and tables of contents at the default priority, 500.
    app.connect("doctree-read", chapter_pages.number_headings, priority=400)
    app.connect("doctree-read", links.resolve_file_links, priority=400)
    app.connect("html-collect-pages", links.generate_source_pages)
    app.connect("build-finished", chapter_pages.write_downloads)
    return {"parallel_read_safe": True, "parallel_write_safe": True}
