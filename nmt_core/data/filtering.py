"""Filters for crawled text. A row is a pair, or for monolingual text one sentence."""

import sqlite3
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import cache, partial
from itertools import batched
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from nmt_core.data.leakage import hash_sentence
from nmt_core.errors import UserError

Row = tuple[str, ...]

# Lengths are in bytes of UTF-8, which unlike words are comparable across scripts.
MAX_SENTENCE_BYTES = 1500
MAX_LENGTH_RATIO = 2
LENGTH_TOLERANCE_BYTES = 20  # allowed in addition to the ratio
MIN_LANGUAGE_ID_BYTES = 40  # language identification is unreliable on shorter text
# More candidate languages would cause more false rejections.
CANDIDATE_LANGUAGES = (
    "en",
    "de",
    "fr",
    "es",
    "it",
    "pt",
    "nl",
    "pl",
    "cs",
    "ru",
    "ar",
    "zh",
    "ja",
    "ko",
)
MAX_WINDOWS_WORKERS = 61  # ProcessPoolExecutor raises ValueError for more


def get_rejection_reason(row: Row, languages: Sequence[str]) -> str | None:
    """Return why `row`, with one text in each of `languages`, is rejected, or None."""
    byte_counts = [len(text.encode()) for text in row]
    if min(byte_counts) == 0:
        return "empty"
    if max(byte_counts) > MAX_SENTENCE_BYTES:
        return "too long"
    if max(byte_counts) > MAX_LENGTH_RATIO * min(byte_counts) + LENGTH_TOLERANCE_BYTES:
        return "length ratio"
    if any("\ufffd" in text for text in row):
        return "broken characters"
    if len(set(row)) < len(row):
        return "untranslated"
    identify_language = load_language_identifier(tuple(languages))
    for text, byte_count, language in zip(row, byte_counts, languages, strict=True):
        if byte_count >= MIN_LANGUAGE_ID_BYTES and identify_language(text)[0] != language:
            return "wrong language"
    return None


@cache
def load_language_identifier(languages: tuple[str, ...]) -> Any:
    """Return a function from text to (language, score), over `languages` and the candidates."""
    try:
        from py3langid.langid import MODEL_FILE, LanguageIdentifier
    except ImportError as error:
        raise UserError("filtering by language needs: pip install py3langid") from error
    identifier = LanguageIdentifier.from_model_file(MODEL_FILE)
    identifier.set_languages(sorted({*languages, *CANDIDATE_LANGUAGES}))
    return identifier.classify


def filter_rows(
    rows: Iterable[Row],
    languages: Sequence[str],
    held_out: Iterable[str],
    drop_counts: Counter[str],
    database_path: Path,
    workers: int = 1,
) -> Iterator[Row]:
    """Yield the `rows` that pass the filters, in order, without duplicates or `held_out` sentences.

    `languages` are those of a row's texts, and `drop_counts` is updated in place. Row hashes are
    stored in a SQLite database at `database_path`, so memory use is constant. `workers` is the
    number of processes.
    """
    held_out_keys = {hash_sentence(text) for text in held_out}
    if sys.platform == "win32":
        workers = min(workers, MAX_WINDOWS_WORKERS)
    inspect_row = partial(_inspect_row, languages=languages)
    with (
        closing(sqlite3.connect(database_path)) as database,
        ProcessPoolExecutor(workers, get_context("spawn")) as pool,
    ):
        database.executescript(
            "PRAGMA journal_mode = OFF; CREATE TABLE seen (key INTEGER PRIMARY KEY)"
        )
        for chunk in batched((tuple(text.strip() for text in row) for row in rows), 50_000):
            if workers > 1:
                results = pool.map(inspect_row, chunk, chunksize=1000)
            else:
                results = map(inspect_row, chunk)
            for row, (reason, keys) in zip(chunk, results, strict=True):
                if not reason and not held_out_keys.isdisjoint(keys):
                    reason = "held out"
                if not reason and not _insert_if_new(database, keys):
                    reason = "duplicate"
                if reason:
                    drop_counts[reason] += 1
                else:
                    yield row


def _inspect_row(row: Row, languages: Sequence[str]) -> tuple[str | None, list[bytes]]:
    return get_rejection_reason(row, languages), [hash_sentence(text) for text in row]


def _insert_if_new(database: sqlite3.Connection, keys: list[bytes]) -> bool:
    """Add the row with the sentence hashes `keys` to `database`; return whether it was new."""
    key = int.from_bytes(hash_sentence(b"".join(keys).hex()), signed=True)
    try:
        return database.execute("INSERT OR IGNORE INTO seen VALUES (?)", (key,)).rowcount == 1
    except sqlite3.OperationalError as error:
        raise UserError(f"cannot write the deduplication database: {error}") from error
