"""The glossary defines every bold term of the chapters, and links to where it is taught."""

import re
from pathlib import Path

import jupytext
import pytest

ROOT = Path(__file__).parents[2]
CHAPTER_PATHS = sorted(ROOT.glob("chapters/[0-9]*.py"))
ENTRIES = re.findall(
    r"^\| (.+?) \| .+ \| (\[\d+\].*) \|$",
    (ROOT / "docs/glossary.md").read_text(encoding="utf-8"),
    re.MULTILINE,
)


def normalize_term(term):
    """Return `term` without case, markup, hyphens or a plural ending."""
    return re.sub(r"[\W_]|e?s\b|e\b", "", term.lower())


def list_bold_terms(prose):
    """Return the bold spans of `prose`, other than labels such as "**Pencil.**"."""
    spans = [" ".join(span.split()) for span in re.findall(r"\*\*(\S.*?)\*\*", prose, re.DOTALL)]
    return [span for span in spans if not span.endswith((".", "?", ":"))]


@pytest.mark.parametrize("path", CHAPTER_PATHS, ids=lambda path: path.stem)
def test_every_bold_term_is_in_the_glossary(path):
    defined = {normalize_term(name) for name, _ in ENTRIES}
    cells = [cell for cell in jupytext.read(path).cells if cell.cell_type == "markdown"]
    bold_terms = [term for cell in cells for term in list_bold_terms(cell.source)]
    assert bold_terms
    assert [term for term in bold_terms if normalize_term(term) not in defined] == []


def test_every_entry_links_to_a_section():
    for term, links in ENTRIES:
        assert re.search(r"chapters/\w+\.py#[\w-]+\)", links), term
