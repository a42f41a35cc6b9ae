"""Word-level tokenization and vocabulary, by the conventions of the Penn Treebank benchmark."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from nmt_core.data.arguments import TextSource, iter_text, list_paths, parse_text
from nmt_core.data.downloads import fetch_file
from nmt_core.data.text_io import get_display_name
from nmt_core.errors import UserError

EOS_ID = 0
UNK_ID = 1
SPECIAL_TOKENS = ("<eos>", "<unk>")
MAX_UNK_FRACTION = 0.5
PTB_DESCRIPTION = (
    "a million words of news, for nmt lm (Marcus et al. 1993, as prepared by Mikolov et al. 2010)"
)


def fetch_penn_treebank() -> dict[str, Path]:
    """Download the Penn Treebank unless it is cached; return the path of each split."""
    return {split: fetch_file(f"ptb/ptb.{split}.txt") for split in ("train", "valid", "test")}


def tokenize_words(text: TextSource, language: str | None = None) -> Iterator[str]:
    """Yield the whitespace-separated tokens of `text`, with <eos> after each non-blank line."""
    for line in iter_nonblank_lines(text, language):
        yield from split_words(line)


def iter_nonblank_lines(text: TextSource, language: str | None = None) -> Iterator[str]:
    """Yield the non-blank lines of `text`, in NFC. `language` selects a side of pairs."""
    text = parse_text(text, "text")
    is_empty = True
    for line in iter_text(text, language):
        if line.strip():
            is_empty = False
            yield unicodedata.normalize("NFC", line)
    if is_empty:
        name = " and ".join(map(get_display_name, list_paths(text))) or "the list given"
        raise UserError(f"no words in {name}, expected at least one non-blank line")


def split_words(line: str) -> list[str]:
    """Return the words of `line`, and then <eos>."""
    return [*line.split(), SPECIAL_TOKENS[EOS_ID]]


@dataclass(frozen=True)
class Vocabulary:
    """`SPECIAL_TOKENS`, and then the words in order of decreasing frequency."""

    words: list[str]

    @classmethod
    def from_words(cls, tokens: Iterable[str], max_size: int) -> tuple[Self, np.ndarray]:
        """Return a vocabulary of at most `max_size` entries, and the ids of `tokens`, in one pass.

        A model must be trained on <unk>. So if `tokens` has none, it replaces the singletons.
        """
        type_indices: dict[str, int] = {}  # in order of first occurrence
        token_types = np.fromiter(
            (type_indices.setdefault(token, len(type_indices)) for token in tokens), np.int32
        )
        counts = Counter(dict(zip(type_indices, np.bincount(token_types).tolist(), strict=True)))
        min_count = 1 if SPECIAL_TOKENS[UNK_ID] in counts else 2
        frequent_words = [
            word
            for word, count in counts.most_common()
            if count >= min_count and word not in SPECIAL_TOKENS
        ]
        vocabulary = cls([*SPECIAL_TOKENS, *frequent_words][:max_size])
        token_ids = vocabulary.encode(type_indices)[token_types]
        unk_fraction = (token_ids[token_ids != EOS_ID] == UNK_ID).mean()
        if unk_fraction > MAX_UNK_FRACTION:
            raise UserError(
                f"{unk_fraction:.0%} of the training tokens would be <unk>, expected at most "
                f"{MAX_UNK_FRACTION:.0%}. Put spaces between words, give more text, or use the "
                "subword model --preset transformer-lm"
            )
        return vocabulary, token_ids

    def __len__(self) -> int:
        return len(self.words)

    @cached_property
    def index(self) -> dict[str, int]:
        """The id of each word."""
        return {word: token_id for token_id, word in enumerate(self.words)}

    def encode(self, words: Iterable[str]) -> np.ndarray:
        """Return the int32 ids of `words`, with `UNK_ID` for those out of vocabulary."""
        return np.fromiter((self.index.get(word, UNK_ID) for word in words), np.int32)
