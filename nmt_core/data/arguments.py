"""Converting the arguments of Python calls, whatever their type, into files or lists of text.

A corpus is read several times, so an iterator is copied into a list. Files stay on disk.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from reprlib import repr as abbreviate
from typing import Any

from nmt_core.data.formats import Pair, detect_language_pair, read_pairs, read_segments
from nmt_core.data.formats.sides import select_sides
from nmt_core.data.rows import detect_row_languages, iter_row_pairs, list_rows
from nmt_core.errors import UserError
from nmt_core.files import PathLike


@dataclass(frozen=True)
class TextFiles:
    """Files in any format, of which one side is read."""

    paths: tuple[PathLike, ...]
    encoding: str | None = None


@dataclass(frozen=True)
class PairFiles:
    """Corpora on disk. Plain-text files are aligned only with files of their own group."""

    groups: tuple[tuple[PathLike, ...], ...]
    encoding: str | None = None


# Files, or the lines themselves.
TextSource = PathLike | Iterable[str] | Iterable[PathLike] | TextFiles


@dataclass(frozen=True)
class MonolingualCorpus:
    """Text in one language as a corpus: each line is paired with itself."""

    text: TextSource


# Files; several groups of files; pairs; or dicts, as `rows.py` describes them.
PairSource = PathLike | Iterable[Any] | PairFiles | MonolingualCorpus
ParsedPairs = PairFiles | MonolingualCorpus | list[Any]


def parse_path(value: Any, name: str) -> str:
    """Return the path of `value`, which may be a `Run` or a `Translator`, for parameter `name`."""
    if not _is_path(value):
        raise UserError(f"{name} must be a path, not {abbreviate(value)}")
    return os.fspath(value)


def parse_paths(value: Any, name: str) -> list[PathLike]:
    """Return the paths of one or several values of parameter `name`."""
    values = value if isinstance(value, Iterable) and not _is_path(value) else [value]
    return [parse_path(item, name) for item in values]


def parse_text(text: Any, name: str, encoding: str | None = None) -> TextFiles | list[str]:
    """Return the files or the lines that parameter `name` holds. Files are in `encoding`."""
    if isinstance(text, TextFiles):
        return text
    if isinstance(text, Mapping | bytes) or hasattr(text, "columns"):
        raise UserError(f"{name} must be a file or an iterable of lines, not {abbreviate(text)}")
    items: list[Any] = [Path(text)] if _is_path(text) else _copy_to_list(text, name, "lines")
    if items and all(map(_is_file, items)):
        return TextFiles(tuple(map(os.fspath, items)), encoding)
    for number, line in enumerate(items, start=1):
        if not isinstance(line, str):
            raise UserError(f"line {number} of {name} is not a string: {abbreviate(line)}")
    return items


def parse_pairs(source: Any, name: str, encoding: str | None = None) -> ParsedPairs:
    """Return the files or the rows that parameter `name` holds. Files are in `encoding`."""
    if isinstance(source, PairFiles):
        return source
    if isinstance(source, MonolingualCorpus):
        return MonolingualCorpus(parse_text(source.text, name, encoding))
    if isinstance(source, Mapping) or hasattr(source, "columns"):
        return list_rows(source, name)
    rows = [source] if _is_path(source) else _copy_to_list(source, name, "pairs")
    if rows and all(map(_is_path, rows)):
        groups = [rows]
    elif rows and _is_file_group(rows[0]):
        groups = rows
    else:
        return rows
    return PairFiles(tuple(tuple(parse_paths(group, name)) for group in groups), encoding)


def list_paths(source: ParsedPairs | TextSource) -> list[PathLike]:
    """Return the files of a parsed `source`; none if it is in memory."""
    if isinstance(source, MonolingualCorpus):
        return list_paths(source.text)
    if isinstance(source, PairFiles):
        return [path for group in source.groups for path in group]
    return list(source.paths) if isinstance(source, TextFiles) else []


def detect_languages(source: ParsedPairs) -> tuple[str | None, str | None]:
    """Return the languages that file names, headers, attributes or keys give, in their order."""
    if isinstance(source, PairFiles):
        detected = (
            detect_language_pair(group, encoding=source.encoding) for group in source.groups
        )
        return next((languages for languages in detected if any(languages)), (None, None))
    return detect_row_languages(source) if isinstance(source, list) else (None, None)


def complete_languages(
    src_lang: str | None, tgt_lang: str | None, detected: tuple[str | None, str | None]
) -> tuple[str | None, str | None]:
    """Return `src_lang` and `tgt_lang`, with a missing one taken from the `detected` pair."""
    first, second = detected
    if select_sides(detected, (src_lang, tgt_lang)) == (1, 0):
        first, second = second, first
    return src_lang or first, tgt_lang or second


def iter_text(text: TextSource, language: str | None = None) -> Iterator[str]:
    """Yield the lines of `text`. Of a file of pairs, yield the side `language`, or the last."""
    parsed = parse_text(text, "text")
    if isinstance(parsed, list):
        yield from parsed
        return
    language = None if language == "und" else language  # BCP 47 for "undetermined"
    for path in parsed.paths:
        yield from read_segments(path, "ref", language, encoding=parsed.encoding)


def iter_pairs(
    source: ParsedPairs, src_lang: str, tgt_lang: str, blanks: bool = False
) -> Iterator[Pair]:
    """Yield the pairs of `source`. With `blanks`, blank rows stay and one ends each corpus."""
    if isinstance(source, MonolingualCorpus):
        yield from ((line, line) for line in iter_text(source.text, tgt_lang))
    elif isinstance(source, PairFiles):
        for group in source.groups:
            yield from read_pairs(group, src_lang, tgt_lang, blanks, encoding=source.encoding)
            if blanks:
                yield "", ""
    else:
        yield from iter_row_pairs(source, src_lang, tgt_lang)


def _copy_to_list(values: Any, name: str, kind: str) -> list[Any]:
    if not isinstance(values, Iterable) or isinstance(values, bytes):
        raise UserError(f"{name} must be a file or an iterable of {kind}, not {abbreviate(values)}")
    if isinstance(values, Set):  # its order differs between processes, which would break resuming
        return sorted(values, key=repr)
    return values if isinstance(values, list) else list(values)


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_file(value: Any) -> bool:
    """Tell a file from a sentence: a string counts as a file only if that file exists."""
    if isinstance(value, str):
        return os.path.isfile(value)  # noqa: PTH113
    return isinstance(value, os.PathLike)


def _is_file_group(row: Any) -> bool:
    if _is_path(row):
        return _is_file(row)
    return isinstance(row, Sequence) and len(row) > 0 and all(map(_is_file, row))
