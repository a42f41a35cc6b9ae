"""Recognising a table's header, and what each heading says about its column."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nmt_core.data.formats.sides import Role
from nmt_core.data.languages import parse_column_language, select_language

Row = tuple[int, list[Any]]  # line, row or record number; cells

MAX_HEADER_INDEX = 10  # non-blank rows that may precede a header

_ROLE_WORDS: dict[Role, str] = {
    "src": "source src input original text quelle quelltext ausgangstext 原文",
    "ref": "target tgt trg output translation translated reference ref "
    "ziel zieltext übersetzung traduction traducción 訳文 译文",
    "hyp": "hypothesis hyp prediction pred mt",
}
_ROLES = {word: role for role, words in _ROLE_WORDS.items() for word in words.split()}
_GENERIC_WORDS = ("text", "txt", "sentence", "sent", "segment", "string")
_SHORT_HEADING = re.compile(r"[^\s.!?。！？]{1,20}( [^\s.!?]+){0,2}|(?i:n[or]\.)")
_METADATA_HEADING = re.compile(
    r"(.*[ _.-])?(id|idx|index|key|no|nr|number|score|comment|note|url|label|attribution"
    r"|licen[cs]e|domain|date|status|context|kommentar)s?\.?|#|unnamed: 0"
)


@dataclass(frozen=True)
class Column:
    """A column's index and heading, and the language and role that are declared for it."""

    index: int
    heading: str = ""
    language: str | None = None
    role: Role | None = None


def is_blank(cells: Sequence[Any]) -> bool:
    """Return whether all `cells` are empty or white space."""
    return not any(str(cell).strip() for cell in cells)


def is_identifier(cell: Any) -> bool:
    """Return whether `cell` is a number, a key such as doc1_s3, or a URL."""
    text = str(cell).strip()
    if not text.isascii() or " " in text:
        return False
    return "://" in text or any(character.isdigit() for character in text)


def is_metadata_heading(heading: str) -> bool:
    """Return whether `heading` names something other than text, such as an id or a score."""
    return bool(_METADATA_HEADING.fullmatch(heading.lower()))


def parse_headings(cells: Sequence[Any], languages: Sequence[str]) -> list[Column]:
    """Return a `Column` for each of `cells`. `languages` are those that the caller expects."""
    headings = [str(cell).strip().strip('"') for cell in cells]
    expected_codes = [language.lower() for language in languages]
    # "De" and "It" are also words, unless they stand beside a code that is expected.
    has_code = any(heading.lower() in (expected_codes or ["en"]) for heading in headings)
    columns = []
    for index, heading in enumerate(headings):
        is_expected = heading.lower() in expected_codes
        name = heading.lower() if has_code and len(heading) == 2 else heading
        name = re.sub(r"(?i)\bwords?\b", "", name)  # as in "English words/sentences"
        language = parse_column_language(name, languages) or (heading if is_expected else None)
        role = _parse_role(heading, has_language=language is not None)
        if role and heading.lower() in _ROLES:  # "mt" is also Maltese, and "src" a default label
            language = heading if is_expected and len(heading) == 2 else None
        columns.append(Column(index, heading, language, role))
    return columns


def find_header(rows: Sequence[Row], languages: Sequence[str]) -> int | None:
    """Return the index of the header in `rows`, the first rows of a table, or None.

    Below the first row, a header must follow a title: otherwise it is a pair that happens to
    look like one, such as "Output", "input" in a glossary.
    """
    indices = [index for index, (_, cells) in enumerate(rows) if not is_blank(cells)]
    for position, index in enumerate(indices[: MAX_HEADER_INDEX + 1]):
        cells = rows[index][1]
        if position > 0:
            first_cells = rows[indices[0]][1]
            has_title = _count_filled(first_cells) < _count_filled(cells)
            if not has_title and not is_blank(rows[index - 1][1]):
                continue
        if _is_header(cells, [rows[later][1] for later in indices[position + 1 :]], languages):
            return index
    return None


def _is_header(cells: list[Any], body: list[list[Any]], languages: Sequence[str]) -> bool:
    columns = parse_headings(cells, languages)
    filled = [column for column in columns if column.heading]
    named = [column for column in filled if column.language or column.role]
    # "Deutsch", "German" and "Text", "text" are translations of each other, and so are data.
    if len({column.language or column.role for column in named}) > 1:
        return True
    if len(filled) == 1:  # the only column, unless it is a title above wider rows
        return bool(named) and all(_count_filled(row) == 1 for row in body)
    # One expected language is enough, if the other headings are not sentences.
    if len(named) == 1 and select_language(named[0].language or "", languages):
        return all(_SHORT_HEADING.fullmatch(column.heading) for column in filled)
    # A heading such as "id" above identifiers marks a header, whatever the other headings are.
    return len(filled) > 1 and any(
        is_metadata_heading(column.heading)
        and (len(filled) > 2 or len(named) == 1)
        and bool(body)
        and all(len(row) > column.index and is_identifier(row[column.index]) for row in body)
        for column in filled
    )


def _parse_role(heading: str, has_language: bool) -> Role | None:
    """Return the role in a heading such as "source_text", "ref2" or "Target (German)"."""
    if match := re.fullmatch(r"(?:sentence|text|lang|language)[ _]?([12])", heading.lower()):
        return "src" if match[1] == "1" else "ref"
    words = re.findall(r"[^\W\d_]+", heading.lower())
    specific_words = [word for word in words if word not in _GENERIC_WORDS]
    if has_language:
        return next((_ROLES[word] for word in specific_words if word in _ROLES), None)
    words = specific_words or words
    if len(words) != 1 or heading.endswith((".", "!", "?")):
        return None
    return _ROLES.get(words[0])


def _count_filled(cells: Sequence[Any]) -> int:
    return sum(1 for cell in cells if str(cell).strip())
