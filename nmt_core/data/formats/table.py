"""What all tabular formats share: finding the text columns, and reading the requested ones."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from typing import Any

from nmt_core.data.formats.headers import (
    Column,
    Row,
    find_header,
    is_blank,
    is_identifier,
    is_metadata_heading,
    parse_headings,
)
from nmt_core.data.formats.sides import Role
from nmt_core.data.languages import (
    is_same_language,
    parse_language,
    select_language,
    select_language_pair,
)
from nmt_core.errors import UserError
from nmt_core.log import log

SAMPLE_SIZE = 100  # non-blank rows from which a table's layout is inferred
MAX_SAMPLE_SIZE = 10_000  # the same, blank rows included

_LANGUAGE_HEADING = re.compile(r"(?:(source|src)|target|tgt|trg)[ _-]?lang(?:uage)?", re.I)


@dataclass
class Table:
    """The rows of one file or worksheet, which can be iterated once."""

    name: str
    columns: list[Column]  # those that may hold text
    rows: Iterator[Row]  # those below the header
    sample: list[list[Any]]  # the cells of the first non-blank rows
    width: int  # a cell beyond this many is an error
    header: list[Any] | None = None
    titles: Sequence[Row] = ()  # the non-blank rows above the header
    unit: str = "line"  # what a row's number counts
    separator: str = ""  # for error messages: "tab", "comma" or "semicolon"

    @property
    def text_columns(self) -> list[Column]:
        """`columns` without an id column. Only in a corpus may numbers be one of two sides."""
        columns = [c for c in self.columns if c.language or not _has_ids(self.sample, c.index)]
        return columns or self.columns


@cache
def warn_once(message: str) -> None:
    """Log `message` as a warning the first time, since a corpus is read several times."""
    log.warning(message)


def join_lines(text: str) -> str:
    """Return the text of a cell with each line break replaced by a space."""
    if "\n" not in text:
        return text
    return " ".join(filter(None, map(str.strip, text.split("\n"))))


def take_sample(rows: Iterator[Row]) -> list[Row]:
    """Consume and return the first `rows`, up to the `SAMPLE_SIZE`th that is not blank."""
    sample, filled_count = [], 0
    for row in rows:
        sample.append(row)
        if not is_blank(row[1]):
            filled_count += 1
        if filled_count == SAMPLE_SIZE or len(sample) == MAX_SAMPLE_SIZE:
            break
    return sample


def compute_common_width(rows: Iterable[Sequence[Any]]) -> int:
    """Return the most frequent cell count above one in `rows`, the lower of a tie; or else 1."""
    counts = Counter(len(cells) for cells in rows if len(cells) > 1 and not is_blank(cells))
    return max(sorted(counts), key=counts.__getitem__, default=1)


def build_table(
    name: str, rows: Iterator[Row], languages: Sequence[str], headings: list[str] | None = None
) -> Table:
    """Return the table of `rows`, with a layout inferred from the first of them.

    `languages` are those that the caller expects, and `headings` are given by formats that store
    them apart from the rows.
    """
    head = take_sample(rows)
    titles: list[Row] = []
    header = None
    if headings is None and (index := find_header(head, languages)) is not None:
        titles = [row for row in head[:index] if not is_blank(row[1])]
        headings = header = head[index][1]
        head = head[index + 1 :]
    sample = [cells for _, cells in head if not is_blank(cells) and cells != header]
    if headings is None:
        width = compute_common_width(sample) if sample else 2
        columns = [Column(index) for index in range(width)]
    else:
        width = len(headings)
        columns = _apply_language_columns(name, parse_headings(headings, languages), sample)
    columns = _remove_metadata(columns, sample)
    return Table(name, columns, chain(head, rows), sample, width, header, titles)


def _apply_language_columns(
    name: str, columns: list[Column], sample: list[list[Any]]
) -> list[Column]:
    """Give source and target the languages held in columns such as src_lang and tgt_lang."""
    for column in list(columns):
        match = _LANGUAGE_HEADING.fullmatch(column.heading)
        values = sorted(set(_get_values(sample, column.index)))
        if not match or not values or not all(map(parse_language, values)):
            continue
        if len(values) > 1:
            actual = ", ".join(values)
            raise UserError(f"{name}: expected one language in {column.heading}, found {actual}")
        role = "src" if match[1] else "ref"
        columns = [
            replace(other, language=parse_language(values[0])) if other.role == role else other
            for other in columns
            if other.index != column.index
        ]
    return columns


def _remove_metadata(columns: list[Column], sample: list[list[Any]]) -> list[Column]:
    """Return `columns` without those that hold ids, scores, attributions or nothing."""
    named = [column for column in columns if column.language or column.role]
    # "id" is also the code of Indonesian, and "no" that of Norwegian.
    named = [c for c in named if not (is_metadata_heading(c.heading) and _has_ids(sample, c.index))]
    if sum(column.language is not None for column in named) > 1:
        # Beside two languages, a column named "source" says where the text comes from.
        return [column for column in named if column.language or column.role == "hyp"]
    if len(named) > 1:
        return named
    columns = [c for c in columns if c in named or not is_metadata_heading(c.heading)]
    for is_metadata in (_is_empty, _has_ids, _is_constant):
        for column in reversed(columns):
            if len(columns) > 2 and column not in named and is_metadata(sample, column.index):
                columns = [other for other in columns if other != column]
    return columns


def _get_values(sample: list[list[Any]], index: int) -> list[str]:
    values = (str(cells[index]).strip() for cells in sample if index < len(cells))
    return [value for value in values if value]


def _is_empty(sample: list[list[Any]], index: int) -> bool:
    return not _get_values(sample, index)


def _has_ids(sample: list[list[Any]], index: int) -> bool:
    values = _get_values(sample, index)
    return bool(values) and all(map(is_identifier, values))


def _is_constant(sample: list[list[Any]], index: int) -> bool:
    """Return whether a column repeats one value, or a licence as in Tatoeba's exports."""
    values = _get_values(sample, index)
    if all(value.startswith(("CC-BY", "CC0")) for value in values):
        return True
    return len(values) > 1 and len(set(values)) == 1


def select_pair_columns(table: Table, src_lang: str, tgt_lang: str) -> tuple[Column, Column]:
    """Return the source and target columns of `table`: by language, else by role or order."""
    columns = table.columns
    if len(columns) < 2:
        number = next((number for number, cells in table.rows if not is_blank(cells)), 1)
        raise _build_column_count_error(table, number, 2, len(columns))
    by_language = {column.language: column for column in reversed(columns) if column.language}
    src_tag, tgt_tag = select_language_pair(src_lang, tgt_lang, list(by_language))
    source, target = by_language.get(src_tag or ""), by_language.get(tgt_tag or "")
    source = source or _select_by_role(table, "src", src_lang, target)
    target = target or _select_by_role(table, "ref", tgt_lang, source)
    return source, target


def select_columns(table: Table, role: Role, language: str | None) -> list[Column]:
    """Return the column of `table` that is in `language`, or else the one that has `role`.

    Further references or system outputs, such as "ref2" after "ref1", follow it.
    """
    table = replace(table, columns=table.text_columns)
    columns = table.columns
    tag = select_language(language or "", [c.language for c in columns if c.language])
    in_language = [column for column in columns if tag and column.language == tag]
    with_role = [c for c in columns if c.role == role and c.language in (tag, None)]
    if with_role and role != "src" and (role == "hyp" or not in_language):
        return with_role
    if in_language:
        return [column for column in in_language if column.role == role] or in_language[:1]
    return [_select_by_role(table, role, language or "", None)]


def _select_by_role(table: Table, role: Role, language: str, excluded: Column | None) -> Column:
    """Return the column with `role`; else the first one for a source, and otherwise the last."""
    candidates = [
        column
        for column in table.columns
        if column != excluded and is_same_language(column.language or "", language)
    ]
    if not candidates:
        available = ", ".join(c.language or c.heading or "unnamed" for c in table.columns)
        raise UserError(f"{table.name} has no {language!r} column, only: {available}")
    for preferred_role in (role, "ref") if role == "hyp" else (role,):
        if matches := [column for column in candidates if column.role == preferred_role]:
            return matches[0]
    if len(table.columns) > 2 and not all(column.language for column in table.columns):
        raise UserError(
            f"{table.name} has {len(table.columns)} columns of text; expected two, or a header "
            "that names their languages, or source and target"
        )
    candidates = [column for column in candidates if not column.role] or candidates
    return candidates[0] if role == "src" else candidates[-1]


def iter_cells(
    table: Table, first: Column, second: Column, blanks: bool
) -> Iterator[tuple[str, str]]:
    """Yield the cells of two columns of `table`. Blank rows are skipped, unless `blanks` is set."""
    if table.titles:
        warn_once(f"{table.name}: skipped {len(table.titles)} title row(s) above the header")
    first_index, second_index, width, header = first.index, second.index, table.width, table.header
    min_width = max(first_index, second_index) + 1
    if header is None:  # without headings, a missing cell could be any of the columns
        min_width = max(column.index for column in table.columns) + 1
    for number, cells in table.rows:
        if len(cells) != width:
            if is_blank(cells):
                cells = [""] * width
            elif len(cells) < min_width or not is_blank(cells[width:]):
                raise _build_column_count_error(table, number, width, len(cells))
        first_cell, second_cell = cells[first_index], cells[second_index]
        if type(first_cell) is not str or type(second_cell) is not str:
            column = second if type(first_cell) is str else first
            raise UserError(
                f"{table.name}, {table.unit} {number}: expected text in {column.heading!r}, "
                f"found a {type(cells[column.index]).__name__}"
            )
        if cells == header:
            warn_once(f"{table.name}, {table.unit} {number}: skipped a repeated header")
        elif blanks or first_cell.strip() or not is_blank(cells):
            yield first_cell, second_cell


def _build_column_count_error(table: Table, number: int, expected: int, actual: int) -> UserError:
    kind = f"{table.separator}-separated columns" if table.separator else "columns of text"
    return UserError(
        f"{table.name}, {table.unit} {number}: expected {expected} {kind}, found {actual}"
    )
