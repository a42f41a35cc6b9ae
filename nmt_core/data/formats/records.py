"""JSON Lines, JSON and Parquet, with flat records or Hugging Face's nested `translation`."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from nmt_core.data.formats.headers import Row
from nmt_core.data.formats.table import SAMPLE_SIZE, Table, build_table, join_lines
from nmt_core.data.text_io import iter_lines, open_input
from nmt_core.errors import UserError
from nmt_core.files import PathLike

MAX_JSON_LENGTH = 100_000_000  # characters in a JSON document, which is parsed in memory
MAX_ROW_GROUP_SIZE = 2_000_000_000  # uncompressed bytes in a Parquet row group
PARQUET_BATCH_SIZE = 256  # records converted to Python objects at a time

Record = tuple[int, Any]  # line or record number; value


def open_json(path: PathLike, languages: Sequence[str], encoding: str | None) -> Table:
    """Return the table in `path`, which holds one JSON value per line or one in all."""
    lines = enumerate(iter_lines(path, MAX_JSON_LENGTH, encoding=encoding), start=1)
    filled_lines = ((number, line) for number, line in lines if line.strip())
    head = list(islice(filled_lines, 2))
    if not head or (len(head) == 2 and _is_json(head[0][1])):
        records = ((n, _parse_json(path, line, n)) for n, line in chain(head, filled_lines))
        return _build_record_table(path, records, languages, "line")
    document = _parse_json(path, _join_document(path, chain(head, filled_lines)), 1)
    return _build_record_table(path, enumerate(_list_records(document), 1), languages, "record")


def open_parquet(path: PathLike, languages: Sequence[str]) -> Table:
    """Return the table in the Parquet file `path`."""
    return _build_record_table(path, enumerate(_iter_parquet(path), 1), languages, "record")


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _parse_json(path: PathLike, text: str, first_line: int) -> Any:
    try:
        value = json.loads(text)
        if "\\ud" in text or "\\uD" in text:  # half of a surrogate pair cannot be encoded later
            json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        number = first_line + error.lineno - 1
        raise UserError(f"{path}, line {number}: not valid JSON: {error.msg}") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}, line {first_line}: not valid JSON: {error}") from error
    return value


def _join_document(path: PathLike, lines: Iterable[tuple[int, str]]) -> str:
    """Return the text of the numbered `lines`, each on its original line."""
    parts, length, previous_number = [], 0, 1
    for number, line in lines:
        parts.append("\n" * (number - previous_number) + line)
        length, previous_number = length + len(parts[-1]), number
        if length > MAX_JSON_LENGTH:
            raise UserError(
                f"{path}: a JSON document may have {MAX_JSON_LENGTH:,} characters; use JSON Lines"
            )
    return "".join(parts)


def _list_records(document: Any) -> list[Any]:
    """Return the records in a list, in {"data": [...]}, or in a dictionary of columns."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        return [document]
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    if len(lists) == 1:
        (records,) = lists.values()
        if all(isinstance(record, dict | list) for record in records):
            return records
    if lists and len(lists) == len(document) and len({len(v) for v in lists.values()}) == 1:
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    return [document]


def _iter_parquet(path: PathLike) -> Iterator[dict[str, Any]]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise UserError(f"reading {path} needs: pip install 'nmt-core[tables]'") from error
    with open_input(path, "rb") as file:
        try:
            parquet = pyarrow.parquet.ParquetFile(file)
            for index in range(parquet.num_row_groups):
                size = parquet.metadata.row_group(index).total_byte_size
                if size > MAX_ROW_GROUP_SIZE:
                    limit = f"the limit is {MAX_ROW_GROUP_SIZE:,}"
                    raise UserError(f"{path} has a row group of {size:,} bytes; {limit}")
            for index in range(parquet.num_row_groups):
                for batch in parquet.iter_batches(PARQUET_BATCH_SIZE, [index], use_threads=False):
                    yield from batch.to_pylist()
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            cause = " ".join(str(error).split())
            raise UserError(f"{path} is not a valid Parquet file: {cause}") from error


def _build_record_table(
    path: PathLike, records: Iterator[Record], languages: Sequence[str], unit: str
) -> Table:
    """Return the table whose headings are the keys of the first `records`."""
    records = ((number, _flatten_record(record)) for number, record in records)
    head = list(islice(records, SAMPLE_SIZE))
    keys = list(dict.fromkeys(key for _, record in head for key in record))

    def iter_rows() -> Iterator[Row]:
        known_keys = set(keys)
        for number, record in chain(head, records):
            if record and known_keys.isdisjoint(record):
                actual_keys = ", ".join(map(str, record))
                raise UserError(
                    f"{path}, {unit} {number}: expected the keys {keys}, found {actual_keys}"
                )
            yield number, [_format_value(record.get(key)) for key in keys]

    if len({isinstance(key, int) for key in keys}) > 1:
        raise UserError(f"{path}: expected records of one type, found objects among other values")
    headings = [key if isinstance(key, str) else "" for key in keys]
    table = build_table(str(path), iter_rows(), languages, headings or None)
    table.unit = unit
    return table


def _flatten_record(record: Any) -> dict[Any, Any]:
    """Return the fields of `record` by key or, if it is a list, by index."""
    if isinstance(record, dict):
        translation = record.get("translation")
        return translation if isinstance(translation, dict) else record
    return dict(enumerate(record if isinstance(record, list) else [record]))


def _format_value(value: Any) -> Any:
    """Return a string or number as one line of text. Anything else is refused if it is read."""
    if isinstance(value, str):
        return join_lines(value)
    if value is None or value != value:  # pandas writes a missing value as NaN
        return ""
    return str(value) if isinstance(value, int | float) else value
