"""A parallel corpus that is streamed from its files on every iteration."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from random import Random
from typing import Any

from nmt_core.data.arguments import MonolingualCorpus, iter_pairs, list_paths, parse_pairs
from nmt_core.data.cleaning import clean_pairs, describe_drop_counts
from nmt_core.data.formats import Pair
from nmt_core.errors import UserError

PREVIEW_LENGTH = 100  # characters of a sentence that the log shows
CHUNK_PAIRS = 10_000  # pairs that are hashed or tokenized in one call


@dataclass(frozen=True)
class CorpusStats:
    """Statistics of the clean pairs of a corpus."""

    pairs: int
    byte_count: int  # of both sides in UTF-8
    unique_character_count: int
    sha256: str  # of the text, so independent of the file's name, format and line endings
    drop_counts: Counter[str]  # by reason

    @property
    def tokens(self) -> int:
        """The estimated token count of one side, at 4.5 bytes per subword."""
        return max(1, self.byte_count // 9)


@dataclass(frozen=True)
class ParallelCorpus:
    """An iterable of clean pairs. With `documents`, a `DOCUMENT_BOUNDARY` separates documents."""

    source: Any  # a PairSource
    src_lang: str
    tgt_lang: str
    max_length: int  # in tokens
    documents: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "source", parse_pairs(self.source, "a corpus"))

    def __iter__(self) -> Iterator[Pair]:
        return clean_pairs(self._iter_raw_pairs(), self.max_length, Counter(), self.documents)

    def compute_stats(self) -> CorpusStats:
        """Return the statistics of one full pass, which raises `UserError` for a malformed file."""
        drop_counts: Counter[str] = Counter()
        characters: set[str] = set()
        digest = hashlib.sha256()
        pair_count = 0
        byte_count = 0
        pairs = clean_pairs(self._iter_raw_pairs(), self.max_length, drop_counts, self.documents)
        for chunk in batched(pairs, CHUNK_PAIRS):
            text = "".join(f"{source}\n{target}\n" for source, target in chunk)
            encoded = text.encode()
            pair_count += len(chunk)
            byte_count += len(encoded)
            characters.update(text)
            digest.update(encoded)
        if pair_count == 0:
            name = " and ".join(map(str, list_paths(self.source))) or "the list given"
            unit = "lines" if isinstance(self.source, MonolingualCorpus) else "pairs"
            raise UserError(
                f"no usable {unit} in {name} (dropped: {describe_drop_counts(drop_counts)})"
            )
        return CorpusStats(pair_count, byte_count, len(characters), digest.hexdigest(), drop_counts)

    def sample_pairs(self, sample_size: int, pair_count: int) -> list[Pair]:
        """Return a seeded sample of at most `sample_size` of the `pair_count` pairs, in order."""
        if pair_count <= sample_size:
            return list(self)
        selected_indices = set(Random(0).sample(range(pair_count), sample_size))
        return [pair for index, pair in enumerate(self) if index in selected_indices]

    def describe_first_pair(self) -> str:
        """Return the first clean pair with its languages, so that a misread corpus shows."""
        source, target = next(iter(self))
        if isinstance(self.source, MonolingualCorpus):
            return describe_first_line(target)
        return (
            f"first pair: {self.src_lang} {_format_preview(source)} "
            f"-> {self.tgt_lang} {_format_preview(target)}"
        )

    def _iter_raw_pairs(self) -> Iterator[Pair]:
        for path in list_paths(self.source):
            if path == "-" or Path(path).is_fifo():
                raise UserError(
                    f"{path} is a pipe, but a corpus is read several times; give a file"
                )
        return iter_pairs(self.source, self.src_lang, self.tgt_lang, blanks=self.documents)


def describe_first_line(line: str) -> str:
    """Return the log message that shows the first `line` of a monolingual text."""
    return f"first line: {_format_preview(line)}"


def _format_preview(sentence: str) -> str:
    """Return the start of `sentence` in quotes, with tabs and invisible characters escaped."""
    return repr(sentence[:PREVIEW_LENGTH]) + ("..." if len(sentence) > PREVIEW_LENGTH else "")
