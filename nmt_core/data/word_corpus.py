"""The training and validation text of a word-level model, as arrays of token ids."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nmt_core.data.arguments import TextSource
from nmt_core.data.leakage import hash_sentence
from nmt_core.data.vocabulary import EOS_ID, Vocabulary, iter_nonblank_lines, split_words
from nmt_core.errors import UserError

HELD_OUT_FRACTION = 0.05
MAX_HELD_OUT_TOKENS = 50_000


@dataclass(frozen=True)
class WordCorpus:
    """The encoded text of a word-level run."""

    vocabulary: Vocabulary
    train_ids: np.ndarray
    valid_ids: np.ndarray
    first_line: str
    line_hashes: np.ndarray  # of the training lines, and then of the validation lines

    def hash_ids(self, token_ids: np.ndarray) -> str:
        """Return the SHA-256 of the vocabulary and `token_ids`."""
        content = "\n".join(self.vocabulary.words).encode() + token_ids.tobytes()
        return hashlib.sha256(content).hexdigest()

    @property
    def valid_line_count(self) -> int:
        """The number of validation lines."""
        return int((self.valid_ids == EOS_ID).sum())

    def count_leaked_lines(self) -> int:
        """Return the number of validation lines that also occur in the training text."""
        train_hashes, valid_hashes = np.split(self.line_hashes, [-self.valid_line_count])
        return int(np.isin(valid_hashes, train_hashes).sum())


def load_word_corpus(
    train: TextSource,
    valid: TextSource | None,
    language: str | None,
    vocab_size: int,
    vocabulary: Vocabulary | None = None,
) -> WordCorpus:
    """Encode the text of a run, iterating over it once.

    Args:
        train: The training text.
        valid: The validation text. If None, the last lines of `train` are held out.
        language: The side to select from files of pairs.
        vocab_size: The maximum size of the vocabulary that is built from `train`.
        vocabulary: An existing vocabulary to use instead.
    """
    first_line = ""
    line_hashes = bytearray()

    def iter_words(text: TextSource) -> Iterator[str]:
        nonlocal first_line
        for line in iter_nonblank_lines(text, language):
            first_line = first_line or line
            line_hashes.extend(hash_sentence(line))
            yield from split_words(line)

    if vocabulary is None:
        vocabulary, train_ids = Vocabulary.from_words(iter_words(train), vocab_size)
    else:
        train_ids = vocabulary.encode(iter_words(train))
    if valid is None:
        train_ids, valid_ids = _hold_out_last_lines(train_ids)
    else:
        valid_ids = vocabulary.encode(iter_words(valid))
    hashes = np.frombuffer(line_hashes, np.uint64)
    return WordCorpus(vocabulary, train_ids, valid_ids, first_line, hashes)


def _hold_out_last_lines(token_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split `token_ids` at a line boundary into training and validation ids."""
    held_out_count = max(1, min(MAX_HELD_OUT_TOKENS, round(HELD_OUT_FRACTION * len(token_ids))))
    eos_positions = np.flatnonzero(token_ids[:-held_out_count] == EOS_ID)
    if len(eos_positions) == 0:
        raise UserError(
            f"--train has too few lines ({(token_ids == EOS_ID).sum():,}) to hold out "
            f"{HELD_OUT_FRACTION:.0%} of its tokens; give --valid"
        )
    boundary = eos_positions[-1] + 1
    return token_ids[:boundary], token_ids[boundary:]
