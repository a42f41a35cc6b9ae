"""Reading text files. Only LF ends a line; without a byte-order mark, the default is UTF-8."""

import bz2
import codecs
import gzip
import lzma
import sys
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import IO, Any

import webencodings

from nmt_core.errors import UserError
from nmt_core.files import PathLike

MAX_READ_LINE_CHARACTERS = 10_000_000
BLOCK_SIZE = 1 << 16  # bytes decoded at a time

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


@dataclass(frozen=True)
class ZipMember:
    """A file in a zip archive. `open_input` accepts it in binary mode, in place of a path."""

    archive: PathLike
    name: str

    def __str__(self) -> str:
        return f"{self.archive}/{self.name}"

    def __fspath__(self) -> str:
        return str(self)


def get_file_type(path: PathLike) -> str:
    """Return the lower-case suffix of `path` before any compression: .tsv for a.TSV.gz."""
    name = Path(Path(path).name.lower())
    return Path(name.stem).suffix if name.suffix in _OPENERS else name.suffix


def get_display_name(path: PathLike) -> str:
    """Return the name of `path` in messages."""
    return "standard input" if path == "-" else str(path)


@contextmanager
def open_input(path: PathLike, mode: str, **options: Any) -> Iterator[IO[Any]]:
    """Open `path`, which may be compressed or "-". An I/O error becomes a `UserError`."""
    try:
        if path == "-":
            with open(sys.stdin.fileno(), mode, closefd=False, **options) as file:
                yield file
        elif isinstance(path, ZipMember):
            with zipfile.ZipFile(path.archive) as archive, archive.open(path.name) as member:
                yield member
        else:
            with _OPENERS.get(Path(path).suffix.lower(), open)(path, mode, **options) as file:
                yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"cannot read {get_display_name(path)}: {cause}") from error


def iter_lines(
    path: PathLike,
    max_length: int = MAX_READ_LINE_CHARACTERS,
    errors: str = "strict",
    encoding: str | None = None,
) -> Iterator[str]:
    """Yield the lines of `path` without their endings, as soon as each is available.

    A line of more than `max_length` characters is an error. `encoding` applies to a file without a
    byte-order mark, and `errors` is the codec's error handler.
    """
    return chain.from_iterable(_iter_line_blocks(path, max_length, errors, encoding))


def read_lines(path: PathLike, encoding: str | None = None) -> list[str]:
    """Return the lines of `path`, compressed or not, without their endings.

    Args:
        path: A text file, or "-" for standard input.
        encoding: The encoding of a file without a byte-order mark; UTF-8 by default.
    """
    return list(iter_lines(path, encoding=encoding))


def _iter_line_blocks(
    path: PathLike, max_length: int, errors: str, encoding: str | None
) -> Iterator[list[str]]:
    """Yield the complete lines of each block of bytes, which is faster than `readline`."""
    name = get_display_name(path)
    decoder = webencodings.IncrementalDecoder(_get_encoding(encoding or "utf-8"), errors)
    line_count = 0
    pending = ""  # the incomplete last line
    is_final = False
    with open_input(path, "rb") as file:
        while not is_final:
            block = file.read1(BLOCK_SIZE)  # type: ignore[attr-defined]
            is_final = not block
            try:
                text = pending + decoder.decode(block, is_final)
            except UnicodeDecodeError as error:
                valid_text = pending + error.object[: error.start].decode(error.encoding, "ignore")
                number = line_count + valid_text.count("\n") + 1
                raise UserError(
                    f"{name}, line {number}: not valid {decoder.encoding.name.upper()}; "
                    "give its encoding with --encoding, such as cp1252 or shift_jis"
                ) from error
            if line_count == 0 and text.count("\0") > 1 + len(text) // 10:
                raise UserError(
                    f"{name} is full of NUL characters; if it is UTF-16 without a byte-order "
                    "mark, give --encoding utf-16le or utf-16be"
                )
            if line_count == 0 and _has_cr_line_endings(text):
                if is_final or len(text) > max_length:
                    raise UserError(f"{name}: a lone CR does not end a line; save it with LF")
                pending = text  # a second line would show that the CRs are part of the first
                continue
            if is_final and text:
                text += "\n"
            *lines, pending = (text.replace("\r\n", "\n") if "\r" in text else text).split("\n")
            if len(text) > max_length:
                _check_line_lengths(
                    [*lines, pending.removesuffix("\r")], max_length, name, line_count
                )
            line_count += len(lines)
            yield lines


def _get_encoding(name: str) -> webencodings.Encoding:
    """Return the encoding that web browsers, or else Python, call `name`."""
    try:
        if encoding := webencodings.lookup(name):
            return encoding
        "".encode(name)  # raises LookupError for a codec that is not for text, such as base64
        return webencodings.Encoding(name, codecs.lookup(name))
    except (LookupError, ValueError) as error:
        expected = "expected a name such as utf-8, cp1252 or shift_jis"
        raise UserError(f"unknown --encoding {name!r}; {expected}") from error


def _has_cr_line_endings(text: str) -> bool:
    """Return whether CR separates the lines of `text`, which has LF at most at its end."""
    content = text.rstrip("\r\n")
    if "\r" not in content or "\n" in content:
        return False
    return text.count("\r") > 1 or "\n" not in text


def _check_line_lengths(lines: list[str], max_length: int, name: str, line_count: int) -> None:
    for number, line in enumerate(lines, start=line_count + 1):
        if len(line) > max_length:
            raise UserError(f"{name}, line {number}: longer than {max_length:,} characters")


def zip_aligned(texts: Sequence[tuple[str, Iterable[str]]]) -> Iterator[tuple[str, ...]]:
    """Zip the lines of `texts`, given as (name, lines).

    Raises `UserError` if their line counts differ, except by trailing blank lines.
    """
    rows = zip_longest(*(lines for _, lines in texts))
    for complete_row_count, row in enumerate(rows):
        if None not in row:
            yield row
            continue
        remaining_rows = [row, *rows]
        if any(line and line.strip() for line in chain.from_iterable(remaining_rows)):
            descriptions = []
            for (name, _), lines in zip(texts, zip(*remaining_rows, strict=True), strict=True):
                line_count = complete_row_count + len(lines) - lines.count(None)
                descriptions.append(f"{name} has {line_count:,}")
            raise UserError(f"the numbers of lines differ: {', '.join(descriptions)}")
