"""The Sphinx extension, on a book of one small chapter."""

import subprocess
import sys
from pathlib import Path

import lxml.html
import nbformat
import pytest

from nmt_core.course import notebooks

ROOT = Path(__file__).parents[2]
HEADER = """\
# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

"""
CHAPTER = """\
# %% [markdown]
# # Title
#
# See [the code](../library/module.py).
#
# ## First section
#
# ### Subsection

# %% tags=["hide-input"]
PIXEL = "R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"
display({"image/gif": PIXEL}, metadata={"image/gif": {"alt": "A <pixel>"}}, raw=True)

# %% [markdown]
# ## Exercises
#
# 1. **Pencil.** Compute $f[x](y)$ as in
#    [this section](#first-section), with [the code](../library/module.py).
# 2. **Open.** Why?
#
# Not a question.
"""
SOLUTIONS = """\
# %% [markdown]
# # Solutions 7: title
#
# ## 1. Pencil
#
# An answer.
#
# ## 2. Open
"""
FILES = {
    "book.yml": "root: README\nentries:\n- file: chapters/07_title\n- glob: chapters/solutions/*\n",
    "README.md": "# Book\n\n[notebook](chapters/07_title.ipynb)\n",
    "library/module.py": "IS_LESS = 1 < 2\n",
    "chapters/07_title.py": HEADER + CHAPTER,
    "chapters/solutions/07_title.py": HEADER + SOLUTIONS,
}


@pytest.fixture(scope="module", params=["force", "off"])
def book_directory(request, tmp_path_factory):
    """The built book, with the chapter executed ("force") or its saved outputs ("off")."""
    root = tmp_path_factory.mktemp("book")
    for name, content in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    notebooks.regenerate_notebook(root / "chapters" / "07_title.py")
    command = [sys.executable, "-m", "sphinx", "--quiet", "--fail-on-warning", "--jobs", "2"]
    command += ["--conf-dir", ROOT / "docs", "--define", f"nb_execution_mode={request.param}"]
    subprocess.run([*command, root, root / "build" / "book"], check=True)
    return root / "build" / "book"


def parse_article(path):
    return lxml.html.parse(path).find(".//article")


def test_headings_have_the_chapter_number_and_anchors_do_not(book_directory):
    article = parse_article(book_directory / "chapters/07_title.html")
    headings = [heading.text for heading in article.iter("h1", "h2", "h3")]
    assert headings == ["7. Title", "7.1 First section", "7.1.1 Subsection", "7.2 Exercises"]
    assert article.xpath("//section[@id='first-section']")


def test_hidden_cell_collapses_its_code_and_shows_its_image_with_alt_text(book_directory):
    article = parse_article(book_directory / "chapters/07_title.html")
    assert "PIXEL" in article.xpath("string(.//details[not(@open)])")
    assert article.xpath(".//img[not(ancestor::details)]/@alt") == ["A <pixel>"]


def test_code_link_opens_a_source_listing(book_directory):
    article = parse_article(book_directory / "chapters/07_title.html")
    url = article.xpath(".//a[.='the code']/@href")[0]
    assert "IS_LESS = 1 < 2" in parse_article(book_directory / "chapters" / url).text_content()


def test_notebook_link_downloads_the_notebook_with_its_outputs(book_directory):
    (url,) = parse_article(book_directory / "README.html").xpath(".//a[@download]/@href")
    notebook = nbformat.read(book_directory / url, as_version=4)
    assert notebook.cells[1].source == notebooks.INSTALL_CELL
    assert "image/gif" in notebook.cells[2].outputs[0].data


def test_solutions_repeat_each_question_and_link_back(book_directory):
    article = parse_article(book_directory / "chapters/solutions/07_title.html")
    first, second = article.find_class("exercise")
    assert r"Compute \(f[x](y)\)" in first.text_content()
    assert first.xpath(".//a/@href") == [
        "../07_title.html#exercises",
        "../07_title.html#first-section",
        "../../source/library/module.py.html",
    ]
    assert second.text_content().split() == ["Exercise", "2", "Why?"]
