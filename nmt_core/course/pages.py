"""Generate the pages and figures of the manual that derive from the chapters and their records.

python -m nmt_core.course.pages
"""

import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

import nmt_core
from nmt_core.course import plots, results
from nmt_core.course.api_reference import build_api_reference

DOCS_DIRECTORY = Path("docs")
CHAPTERS_DIRECTORY = Path("chapters")
MAP_POSITIONS = {  # (x, y) by chapter number
    **{1: (0, 4), 2: (0, 5.6), 3: (1, 4), 4: (2, 4), 5: (3, 4), 6: (4, 3), 7: (4, 5.6)},
    **{8: (5, 5.6), 9: (6, 4.5), 10: (4, 7), 11: (6, 7), 12: (7, 8), 13: (8, 6.2)},
    **{14: (5.4, 0.8), 15: (5.6, 2.6), 16: (8, 1.9), 17: (8, 0.6), 18: (1, 2)},
    **{19: (7.1, 4.4), 20: (7.1, 3.0), 21: (2, 5.6)},
}
# The colour of each part of the course, by the number of its first chapter.
PART_COLORS = {1: plots.BLUE, 7: plots.GREEN, 11: plots.PURPLE, 14: plots.ORANGE, 19: plots.RED}
# "Authors (2017), *Title*" or "Authors (2017), [*Title*](url)". A DOI can contain parentheses.
CITATION_PATTERN = re.compile(
    r"(?:- |, and |\. )(?P<authors>[^()*:]+?) \((?P<year>\d{4})\), \[?\*(?P<title>.+?)\*"
    r"(?:\]\((?P<url>(?:[^()\s]|\([^()\s]*\))+)\))?"
)


@dataclass
class BibliographyEntry:
    """A cited work, with the file stems of the chapters that cite it."""

    authors: str
    year: str
    title: str
    url: str | None = None
    chapter_names: list[str] = field(default_factory=list)

    def format_markdown(self) -> str:
        title = f"[*{self.title}*]({self.url})" if self.url else f"*{self.title}*"
        full_stop = "" if self.title.endswith("?") else "."
        label = "Chapters" if len(self.chapter_names) > 1 else "Chapter"
        links = ", ".join(
            f"[{int(name[:2])}](../chapters/{name}.py)" for name in self.chapter_names
        )
        return f"- {self.authors} ({self.year}). {title}{full_stop} {label} {links}."


def replace_section(page_path: Path, name: str, text: str) -> str:
    """Return the page with `text` between its markers <!-- `name` --> and <!-- end -->."""
    start_marker = f"<!-- {name} -->"
    prefix, remainder = page_path.read_text(encoding="utf-8").split(start_marker)
    suffix = remainder[remainder.index("<!-- end -->") :]
    return f"{prefix}{start_marker}\n\n{text}\n\n{suffix}"


def read_chapter_prose(chapters_directory: Path) -> dict[str, str]:
    """Return each chapter's unindented comment lines without their "# ", by file stem."""
    prose = {}
    for path in sorted(chapters_directory.glob("[0-9]*.py")):
        lines = re.findall(r"^# ?(.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
        prose[path.stem] = "\n".join(lines)
    return prose


def read_chapter_titles(chapters_directory: Path) -> dict[str, str]:
    """Return each chapter's number and title, such as "4. Attention", by file stem."""
    titles = {}
    for name, prose in read_chapter_prose(chapters_directory).items():
        heading = re.findall("^# (.*)", prose, re.MULTILINE)[0]
        titles[name] = f"{int(name[:2])}. {heading}"
    return titles


def parse_prerequisites(prose: str) -> set[int]:
    """Return the chapter numbers in the first sentence of `prose` that starts "You need"."""
    sentence = re.findall(r"You\s+need([^.]*)\.", prose)[0]
    return {int(number) for number in re.findall(r"\d+", sentence)}


def build_bibliography(chapters_directory: Path) -> list[str]:
    """Return a Markdown list item for each work in the chapters' reading lists, by author."""
    entries: dict[tuple[str, str, str], BibliographyEntry] = {}
    for name, prose in read_chapter_prose(chapters_directory).items():
        reading_list = " ".join(prose.rpartition("## Reading")[2].split())
        for citation in CITATION_PATTERN.finditer(reading_list):
            authors = citation["authors"].rpartition("- ")[2].rpartition(". ")[2]
            year, title = citation.group("year", "title")
            key = re.split("[ ,]", authors)[0], year, title[:12]  # a title may be abbreviated
            entry = entries.setdefault(key, BibliographyEntry(authors, year, title))
            entry.url = entry.url or citation["url"]
            entry.chapter_names.append(name)
    return [entries[key].format_markdown() for key in sorted(entries)]


def build_pages(docs_directory: Path, chapters_directory: Path) -> dict[Path, str]:
    """Return the expected content of each generated page, by path."""
    titles = read_chapter_titles(chapters_directory)
    sections = {
        "results": "\n\n".join(results.build_sections(chapters_directory, titles)),
        "bibliography": "\n".join(build_bibliography(chapters_directory)),
        "api": "\n\n".join(build_api_reference()),
    }
    pages = {}
    for name, text in sections.items():
        path = docs_directory / f"{name}.md"
        pages[path] = replace_section(path, name, text)
    return pages


def draw_course_map(chapters_directory: Path, output_path: Path) -> None:
    """Save the graph of the chapters' prerequisites, without the edges that others imply."""
    labels = {
        int(name[:2]): textwrap.fill(title, 13, break_long_words=False)
        for name, title in read_chapter_titles(chapters_directory).items()
    }
    ancestors: dict[int, set[int]] = {}
    edges = []
    for number, prose in enumerate(read_chapter_prose(chapters_directory).values(), start=1):
        direct = parse_prerequisites(prose)
        indirect = {ancestor for prerequisite in direct for ancestor in ancestors[prerequisite]}
        ancestors[number] = direct | indirect
        edges += [(labels[start], labels[number]) for start in sorted(direct - indirect)]
    nodes = {}
    for number, (x, y) in MAP_POSITIONS.items():
        part = max(first_chapter for first_chapter in PART_COLORS if first_chapter <= number)
        nodes[labels[number]] = (x, y, PART_COLORS[part])
    figure, axes = plots.create_figure(height=5.6, width=11)
    plots.plot_flowchart(axes, nodes, edges)
    figure.savefig(output_path, metadata={"Software": None})


def draw_attention(output_path: Path) -> None:
    """Save the README's plot of the bundled model's last cross-attention layer."""
    translator = nmt_core.Translator.load("de-en")
    attention = translator.attention("Ich weiß, dass sie das Buch gelesen hat.")
    weights = attention.weights[-1].mean(axis=0)
    figure = plots.plot_attention(attention.source, attention.target, weights)
    figure.savefig(output_path, metadata={"Software": None})


def main() -> None:
    for path, content in build_pages(DOCS_DIRECTORY, CHAPTERS_DIRECTORY).items():
        path.write_text(content, encoding="utf-8")
    draw_course_map(CHAPTERS_DIRECTORY, DOCS_DIRECTORY / "figures" / "course.png")
    draw_attention(DOCS_DIRECTORY / "figures" / "attention.png")


if __name__ == "__main__":
    main()
