"""Pairs that are held in memory: tuples, lists, array rows, dicts and data frames.

The keys of a dict select the source and the target as the header of a file does.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from reprlib import repr as abbreviate
from typing import Any

from nmt_core.data.formats import Pair
from nmt_core.data.formats.headers import parse_headings
from nmt_core.data.formats.table import SAMPLE_SIZE, Table, build_table, select_pair_columns
from nmt_core.errors import UserError


def list_rows(table: Any, name: str) -> list[Any]:
    """Return the rows of `table`: a data frame, a dict of columns or a source-to-target mapping.

    `name` is the parameter that holds it.
    """
    if not isinstance(table, Mapping):
        table = {key: list(table[key]) for key in table.columns}
    if table and all(map(_is_collection, table.values())):
        if len({len(column) for column in table.values()}) > 1:
            lengths = ", ".join(f"{key!r} has {len(column):,}" for key, column in table.items())
            raise UserError(f"the columns of {name} differ in length: {lengths}")
        return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]
    columns = parse_headings(list(table), ()) if len(table) == 2 else []
    if columns and all(column.language or column.role for column in columns):
        raise UserError(f"{name} must have a list under each key, not {abbreviate(table)}")
    return list(table.items())


def detect_row_languages(rows: Sequence[Any]) -> tuple[str | None, str | None]:
    """Return the languages that the keys of `rows` name, if those are dicts with two sides."""
    if not rows or not isinstance(rows[0], Mapping):
        return None, None
    columns = _build_sample_table(rows, ()).columns
    if len(columns) != 2:
        return None, None
    first, second = columns
    if first.role == "ref" or second.role == "src":
        first, second = second, first
    return first.language, second.language


def iter_row_pairs(rows: Sequence[Any], src_lang: str, tgt_lang: str) -> Iterator[Pair]:
    """Yield the source and the target of each of `rows`, which are all pairs or all dicts."""
    if rows and isinstance(rows[0], Mapping):
        table, keys = _build_sample_table(rows, (src_lang, tgt_lang)), list(_get_fields(rows[0]))
        columns = select_pair_columns(table, src_lang, tgt_lang)
        selected_keys = [keys[column.index] for column in columns]
        rows = [[_get_fields(row).get(key) for key in selected_keys] for row in rows]
    for number, row in enumerate(rows, start=1):
        is_sequence = type(row) is tuple or _is_collection(row)  # the first test is much faster
        if not is_sequence or len(row) != 2 or not all(isinstance(side, str) for side in row):
            hint = "; zip the sources with the targets" if is_sequence and len(rows) == 2 else ""
            raise UserError(
                f"pair {number} is not a (source, target) pair of strings: {abbreviate(row)}{hint}"
            )
        source, target = row
        yield source, target


def _build_sample_table(rows: Sequence[Any], languages: Sequence[str]) -> Table:
    """Return the first `rows` as a table whose headings are the keys of the first."""
    keys = list(_get_fields(rows[0]))
    cells = ([_get_fields(row).get(key, "") for key in keys] for row in rows[:SAMPLE_SIZE])
    return build_table("the list given", enumerate(cells, start=1), languages, [*map(str, keys)])


def _get_fields(row: Any) -> Mapping[Any, Any]:
    """Return the dict `row`, or the one that Hugging Face's datasets nest under "translation"."""
    if not isinstance(row, Mapping):
        return {}
    return row["translation"] if isinstance(row.get("translation"), Mapping) else row


def _is_collection(value: Any) -> bool:
    """Return whether `value` is an ordered collection, such as a list or an array."""
    return isinstance(value, Collection) and not isinstance(value, str | bytes | Mapping | Set)
