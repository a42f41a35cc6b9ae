"""What the book adds to chapters and solutions: numbers, downloads and links to each other."""

import re
import shutil
import textwrap
from pathlib import Path

import jupytext
import nbformat
from docutils import nodes
from nbformat import NotebookNode
from sphinx.application import Sphinx
from sphinx.util import logging

from nmt_core.course import notebooks
from nmt_core.course.book.links import DOWNLOAD_SCHEME, rewrite_file_links

CHAPTER_PATTERN = re.compile(r"chapters/(?P<solutions>solutions/)?(?P<number>\d+)_\w+")
logger = logging.getLogger(__name__)


def _list_markdown_cells(notebook: NotebookNode) -> list[NotebookNode]:
    return [cell for cell in notebook.cells if cell.cell_type == "markdown"]


def parse_exercises(chapter: NotebookNode) -> dict[str, str]:
    """Return the Markdown of each numbered item under "## Exercises", by its number."""
    markdown = "\n\n".join(cell.source for cell in _list_markdown_cells(chapter))
    section = markdown.rpartition("## Exercises")[2].partition("\n## ")[0]
    # An item continues over blank lines and indented lines.
    items = re.findall(r"^(\d+)\. (.*\n)((?:(?: +.*)?\n)*)", f"{section}\n", re.MULTILINE)
    return {number: (first + textwrap.dedent(rest)).strip() for number, first, rest in items}


def insert_questions(solutions: NotebookNode, chapter_path: Path) -> None:
    """Repeat each exercise of `chapter_path` below its heading "## N." in `solutions`."""
    exercises = parse_exercises(jupytext.read(chapter_path))

    def append_question(heading: re.Match[str]) -> str:
        number = heading[1]
        if number not in exercises:
            return heading[0]
        question = re.sub(r"^\*\*.*?\*\*\s*", "", exercises[number])  # the heading has its name
        # The question's relative links start from the chapter's directory.
        question = question.replace("](#", f"]({chapter_path.name}#")
        question = re.sub(r"\]\((?!\w+:)(?=[^)\s]+\.(?:py|md)\b)", "](../", question)
        label = f"[Exercise {number}](../{chapter_path.name}#exercises)"
        return f"{heading[0]}\n\n````{{admonition}} {label}\n:class: exercise\n\n{question}\n````\n"

    for cell in _list_markdown_cells(solutions):
        cell.source = re.sub(r"^## (\d+)\..*", append_question, cell.source, flags=re.MULTILINE)


def _insert_links_below_title(notebook: NotebookNode, docname: str, related_link: str) -> None:
    links = [
        f"[Download the notebook]({DOWNLOAD_SCHEME}:{docname}.ipynb)",
        f"[Download the script]({DOWNLOAD_SCHEME}:{docname}.py)",
        related_link,
    ]
    cell = _list_markdown_cells(notebook)[0]
    title, _, body = cell.source.partition("\n")
    cell.source = f"{title}\n\n```{{container}} chapter-links\n{' '.join(links)}\n```\n{body}"


def prepare_source(app: Sphinx, docname: str, source: list[str]) -> None:
    """Edit `source` before it is parsed. A chapter or a solution becomes a notebook's JSON."""
    match = CHAPTER_PATTERN.fullmatch(docname)
    if not match:
        source[0] = rewrite_file_links(app, docname, source[0])
        return

    path = Path(app.env.doc2path(docname))
    notebook = jupytext.reads(source[0], fmt="py:percent")
    if match["solutions"]:
        chapter_path = path.parents[1] / path.name
        app.env.note_dependency(chapter_path)
        insert_questions(notebook, chapter_path)
        related_link = f"[Back to chapter {int(match['number'])}](../{path.name})"
    else:
        related_link = f"[Solutions](solutions/{path.name})"
    _insert_links_below_title(notebook, docname, related_link)
    for cell in _list_markdown_cells(notebook):
        cell.source = rewrite_file_links(app, docname, cell.source)

    notebook_path = notebooks.get_notebook_path(path)
    if app.config.nb_execution_mode == "off" and notebook_path.exists():
        app.env.note_dependency(notebook_path)
        if stale_count := notebooks.copy_saved_outputs(notebook, path):
            message = f"{stale_count} code cells have no saved output; run: make notebooks"
            logger.warning(message, location=docname)
    source[0] = nbformat.writes(notebook)


def _number_section(section: nodes.section, number: str, separator: str = " ") -> None:
    section[0].insert(0, nodes.Text(f"{number}{separator}"))
    subsections = [child for child in section.children if isinstance(child, nodes.section)]
    for index, subsection in enumerate(subsections, start=1):
        _number_section(subsection, f"{number}.{index}")


def number_headings(app: Sphinx, doctree: nodes.document) -> None:
    """Number a chapter's headings 5., 5.1, 5.1.1 from its file name. Anchors stay unnumbered."""
    match = CHAPTER_PATTERN.fullmatch(app.env.docname)
    if match and not match["solutions"]:
        title_section = next(doctree.findall(nodes.section))
        _number_section(title_section, str(int(match["number"])), separator=". ")


def write_downloads(app: Sphinx, exception: Exception | None) -> None:
    """Write the script and the notebook of each chapter and solution beside its page."""
    if exception or app.builder.format != "html":
        return
    for docname in filter(CHAPTER_PATTERN.fullmatch, app.env.found_docs):
        path = Path(app.env.doc2path(docname))
        shutil.copyfile(path, app.outdir / f"{docname}.py")
        notebook = notebooks.build_notebook(path)
        notebooks.copy_saved_outputs(notebook, path)
        (app.outdir / f"{docname}.ipynb").write_bytes(notebooks.serialize_notebook(notebook))
