"""TSV and CSV. In TSV a quote is usually text, so the `csv` module would merge rows there."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Literal

from nmt_core.data.formats.headers import Row, find_header, is_blank, is_identifier, parse_headings
from nmt_core.data.formats.table import (
    SAMPLE_SIZE,
    Table,
    build_table,
    compute_common_width,
    join_lines,
    take_sample,
    warn_once,
)
from nmt_core.data.text_io import (
    MAX_READ_LINE_CHARACTERS,
    get_display_name,
    get_file_type,
    iter_lines,
)
from nmt_core.errors import UserError
from nmt_core.files import PathLike

# Which quoted cells of a TSV file lose their quotes, apart from those that can only be CSV syntax.
Quoting = Literal["none", "with comma", "all"]

MAX_CELL_LINES = 100  # lines over which a quoted TSV cell may continue

_SEPARATORS = {"\t": "tab", ";": "semicolon", ",": "comma"}  # a tie goes to the earlier one
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_UNCLOSED = re.compile(r'"(?:[^"]|"")*+')
_TSV_CELL = re.compile(rf"\t({_QUOTED.pattern}(?=\t|\Z)|[^\t]*)")


def open_delimited(path: PathLike, languages: Sequence[str], encoding: str | None) -> Table:
    """Return the table in the TSV or CSV file `path`. `languages` help to recognise a header."""
    name, lines = get_display_name(path), iter_lines(path, encoding=encoding)
    head = [line for _, (line,) in take_sample((0, [line]) for line in lines)]
    if head and (declared := re.fullmatch(r'"?sep=([\t;,])"?', head[0])):  # Excel's convention
        delimiter, head[0] = declared[1], ""
    else:
        delimiter = _detect_delimiter(head, get_file_type(path) == ".csv", languages)
    if delimiter == "\t":
        rows = _iter_tsv_rows(chain(head, lines), *_infer_tsv_layout(head, languages))
    else:
        rows = _iter_csv_rows(name, chain(head, lines), delimiter)
    table = build_table(name, rows, languages)
    table.separator = _SEPARATORS[delimiter]
    return table


def _detect_delimiter(head: list[str], is_csv: bool, languages: Sequence[str]) -> str:
    """Return the delimiter that splits the lines `head` into a header and rows of equal width."""
    if not is_csv and any("\t" in line for line in head):
        return "\t"
    scores = {}
    for delimiter in _SEPARATORS:
        rows: list[Row] = []
        with suppress(csv.Error):
            for cells in csv.reader(head, delimiter=delimiter, skipinitialspace=True):
                rows.append((0, cells))
        widths = Counter(len(cells) for _, cells in rows if not is_blank(cells))
        width, row_count = max(widths.items(), key=lambda item: item[::-1], default=(1, 0))
        header_index = find_header(rows, languages)
        has_header = header_index is not None and len(rows[header_index][1]) > 1
        if is_csv and (delimiter != "\t" or width > 1):
            scores[delimiter] = (has_header, width > 1, row_count)
        elif has_header and header_index == 0 and len(widths) == 1:
            columns = parse_headings(rows[0][1], languages)
            if sum(bool(c.language or c.role) for c in columns) > 1:  # prose has commas too
                return delimiter
    return max(scores, key=scores.__getitem__, default="\t")


def _iter_csv_rows(name: str, lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_READ_LINE_CHARACTERS))
    terminated = (line + "\n" for line in lines)
    reader = csv.reader(terminated, delimiter=delimiter, skipinitialspace=True, strict=True)
    number, has_warned = 1, False
    try:
        for cells in reader:
            if reader.line_num > number:
                row_lines = delimiter.join(cells).split("\n")
                if not has_warned and all(
                    line.count(delimiter) == len(cells) - 1 > 0 for line in row_lines
                ):
                    has_warned = True
                    warn_once(
                        f"{name}: lines {number} to {reader.line_num} are read as one row, since "
                        "a quoted cell spans them; check for an unmatched quote"
                    )
                cells = [join_lines(cell) for cell in cells]
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        cause = "a lone CR" if "new-line" in str(error) else f"an unmatched quote ({error})"
        raise UserError(f"{name}, line {number}: not valid CSV: {cause}") from error


def _infer_tsv_layout(head: list[str], languages: Sequence[str]) -> tuple[int, Quoting]:
    """Return the number of columns and the quoting of the TSV file whose first lines are `head`."""
    # A line with an odd number of quotes may be only a part of a row.
    width = compute_common_width(_split_quoted(line) for line in head if line.count('"') % 2 == 0)
    if width == 1:
        width = compute_common_width(line.split("\t") for line in head)
    rows = list(_iter_tsv_rows(head, width, None))
    if len(head) >= SAMPLE_SIZE:
        del rows[-10:]  # these may be parts of a row that continues after `head`
    header_index = find_header(rows, languages)
    body = rows if header_index is None else rows[header_index + 1 :]
    return width, _detect_quoting([cell for _, cells in body for cell in cells if cell.strip()])


def _iter_tsv_rows(lines: Iterable[str], width: int, quoting: Quoting | None) -> Iterator[Row]:
    """Yield the rows in `lines`, which should have `width` cells. No `quoting` keeps all quotes."""
    numbered = enumerate(lines, start=1)
    lookahead: deque[tuple[int, str]] = deque()
    while numbered_line := lookahead.popleft() if lookahead else next(numbered, None):
        number, line = numbered_line
        cells = line.split("\t")
        if '"' in line:
            if width > 1 and _UNCLOSED.fullmatch(cells[-1]):
                lookahead.extend(islice(numbered, MAX_CELL_LINES - len(lookahead)))
                line = _continue_row(line, lookahead, width)
                cells = line.split("\t")
            if len(cells) > width:
                cells = _split_quoted(line)
            if quoting:
                cells = [_unquote_cell(cell, quoting) for cell in cells]
        yield number, cells


def _detect_quoting(cells: list[str]) -> Quoting:
    """Return "all" or, as Excel saves, "with comma", if every one of `cells` agrees."""
    quoted = [cell for cell in cells if _QUOTED.fullmatch(cell)]
    unquoted = [cell for cell in cells if not _QUOTED.fullmatch(cell)]
    if quoted and all(map(is_identifier, unquoted)):
        return "all"
    if (
        any(not re.search('["\t\n]', cell[1:-1]) for cell in quoted)
        and all(re.search('[,"\t\n]', cell[1:-1]) for cell in quoted)
        and not any(re.search('[,"]', cell) for cell in unquoted)
    ):
        return "with comma"
    return "none"


def _continue_row(line: str, lookahead: deque[tuple[int, str]], width: int) -> str:
    """Return `line` with the lines that its quoted cells span, which are taken from `lookahead`.

    The result must have `width` cells like any other row. So it cannot swallow a complete row,
    and if the quote is unmatched, `line` is returned as it is.
    """
    text = line
    for line_count, (_, next_line) in enumerate(lookahead, start=1):
        text += "\n" + next_line
        cells = text.split("\t")
        if len(cells) > width:
            break
        is_complete = len(cells) == width and not _UNCLOSED.fullmatch(cells[-1])
        if is_complete and all(_QUOTED.fullmatch(cell) for cell in cells if "\n" in cell):
            for _ in range(line_count):
                lookahead.popleft()
            return text
    return line


def _split_quoted(text: str) -> list[str]:
    """Split `text` at the tabs that are not inside a quoted cell, keeping the quotes."""
    return _TSV_CELL.findall("\t" + text)


def _unquote_cell(cell: str, quoting: Quoting) -> str:
    if not _QUOTED.fullmatch(cell):
        return cell
    text = cell[1:-1]
    is_csv_syntax = '""' in text or "\n" in text or "\t" in text
    if is_csv_syntax or quoting == "all" or (quoting == "with comma" and "," in text):
        return join_lines(text.replace('""', '"'))
    return cell
