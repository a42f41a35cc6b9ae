import json
import re
from pathlib import Path

from nmt_core.course import pages

ROOT = Path(__file__).parents[2]
DOCS_DIRECTORY = ROOT / "docs"
CHAPTERS_DIRECTORY = ROOT / "chapters"


def read_page(name):
    return (DOCS_DIRECTORY / name).read_text(encoding="utf-8")


def test_generated_pages_are_current():
    for path, content in pages.build_pages(DOCS_DIRECTORY, CHAPTERS_DIRECTORY).items():
        assert path.read_text(encoding="utf-8") == content, "run: make notebooks"


def test_results_page_has_the_recorded_scores():
    record = json.loads((CHAPTERS_DIRECTORY / "results" / "01_first_translator.json").read_bytes())
    page = read_page("results.md")
    assert all(f"| {row['bleu']:.2f} [" in page for row in record["rows"])


def test_bibliography_has_every_citation():
    citation_count = 0
    for prose in pages.read_chapter_prose(CHAPTERS_DIRECTORY).values():
        citation_count += len(re.findall(r"\(\d{4}\),\s+\[?\*", prose.rpartition("## Reading")[2]))
    bibliography = "".join(pages.build_bibliography(CHAPTERS_DIRECTORY))
    assert citation_count == bibliography.count("](../chapters/") > 90


def test_bibliography_keeps_links_and_merges_citations(tmp_path):
    (tmp_path / "01_a.py").write_text("# ## Reading\n#\n# - Ames et al. (2017), *First Title*.\n")
    (tmp_path / "02_b.py").write_text(
        "# ## Reading\n#\n"
        "# - Bell (1990), [*Second\n#   Title?*](https://example.org/0364(90)2), and\n"
        "#   Ames et al. (2017),\n#   [*First Title*](https://example.org/1): a remark.\n"
    )
    assert pages.build_bibliography(tmp_path) == [
        "- Ames et al. (2017). [*First Title*](https://example.org/1). "
        "Chapters [1](../chapters/01_a.py), [2](../chapters/02_b.py).",
        "- Bell (1990). [*Second Title?*](https://example.org/0364(90)2) "
        "Chapter [2](../chapters/02_b.py).",
    ]


def test_technique_index_cites_existing_papers_and_definitions():
    bibliography = read_page("bibliography.md")
    index = read_page("index-of-techniques.md")
    rows = re.findall(r"\| (\w+) (\d{4}) \| `(\w+)` in \[.*?\]\((.*?)\)", index)
    assert len(rows) == index.count("\n| ") - 1
    for author, year, name, path in rows:
        assert re.search(rf"^- {author}\b.*\({year}\)", bibliography, re.MULTILINE), author
        assert re.search(rf"(def|class) {name}\b", read_page(path)), name
