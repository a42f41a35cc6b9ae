"""Excel workbooks (.xlsx), read row by row with openpyxl."""

import datetime
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, dropwhile
from typing import Any

from nmt_core.data.formats.archive import list_checked_members
from nmt_core.data.formats.headers import Row
from nmt_core.data.formats.table import Table, build_table, join_lines, take_sample, warn_once
from nmt_core.data.text_io import open_input
from nmt_core.errors import UserError
from nmt_core.files import PathLike

MAX_WORKBOOK_SIZE = 250_000_000  # uncompressed bytes; the shared strings are held in memory
MAX_ROW_COUNT = 1_048_576  # Excel's own limit
MAX_COLUMN_COUNT = 256
MAX_CELL_COUNT = 20_000_000  # in a worksheet, counting the empty cells before a row's last one


def open_workbook(path: PathLike, languages: Sequence[str]) -> Iterator[Table]:
    """Yield a table for each visible worksheet of `path` that holds the corpus.

    Worksheets with a header are preferred to those without, and then those with several columns.
    """
    try:
        import openpyxl
    except ImportError as error:
        raise UserError(f"reading {path} needs: pip install 'nmt-core[tables]'") from error
    list_checked_members(path, MAX_WORKBOOK_SIZE)
    with open_input(path, "rb") as file:
        # openpyxl warns about styles and extensions, which do not affect the text.
        with _report_damage(path), warnings.catch_warnings(action="ignore"):
            workbook = openpyxl.load_workbook(
                file, read_only=True, data_only=True, keep_links=False
            )
        tables = {}
        for sheet in workbook.worksheets:
            table = _open_sheet(f"{path}, sheet {sheet.title!r}", sheet, languages)
            if table.sample:
                is_visible = sheet.sheet_state == "visible"
                is_parallel = len(table.columns) > 1
                tables[sheet.title] = (is_visible, is_parallel, table.header is not None), table
        if not tables:
            raise UserError(f"{path} holds no text")
        best_rank = max(rank for rank, _ in tables.values())
        selected = [title for title, (rank, _) in tables.items() if rank == best_rank]
        if len(tables) > 1:
            warn_once(
                f"{path}: reading {len(selected)} of {len(tables)} sheets: {', '.join(selected)}"
            )
        for title in selected:
            yield tables[title][1]


@contextmanager
def _report_damage(name: PathLike) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # openpyxl lets the exceptions of its parsers through
        cause = " ".join(str(error).split())
        raise UserError(f"{name} is not a valid xlsx workbook: {cause}") from error


def _open_sheet(name: str, sheet: Any, languages: Sequence[str]) -> Table:
    rows = dropwhile(lambda row: not row[1], _iter_sheet_rows(name, sheet))
    head = take_sample(rows)
    width = max((len(cells) for _, cells in head), default=0)
    # A worksheet does not store the empty cells at the end of a row.
    padded = ((n, cells + [""] * (width - len(cells))) for n, cells in chain(head, rows))
    table = build_table(name, padded, languages)
    table.unit = "row"
    if table.header is not None:  # cells cannot shift, so one without a heading is a remark
        table.width = MAX_COLUMN_COUNT
    return table


def _iter_sheet_rows(name: str, sheet: Any) -> Iterator[Row]:
    from openpyxl.cell.cell import ERROR_CODES
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # the declared ones may be too small, or far too large
    cell_count = 0
    with _report_damage(name):
        for number, values in enumerate(sheet.iter_rows(values_only=True), start=1):
            cell_count += len(values)
            overflow = values[MAX_COLUMN_COUNT:]
            is_too_wide = overflow.count(None) < len(overflow)
            if is_too_wide or number > MAX_ROW_COUNT or cell_count > MAX_CELL_COUNT:
                raise UserError(
                    f"{name} is too large at row {number:,}; the limits are {MAX_ROW_COUNT:,} "
                    f"rows, {MAX_COLUMN_COUNT} columns and {MAX_CELL_COUNT:,} cells"
                )
            cells = [
                ""
                if value is None or value in ERROR_CODES
                else join_lines(unescape(_format_value(value)))
                for value in values[:MAX_COLUMN_COUNT]
            ]
            while cells and not cells[-1]:
                cells.pop()
            yield number, cells


def _format_value(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)
