"""Interpolated modified Kneser-Ney smoothing (Kneser and Ney 1995; Chen and Goodman 1998).

An n-gram's key is one integer: the index of its first n - 1 words in the table of (n-1)-grams,
times `base`, plus its last word. So counting is a sort, and a lookup is a binary search. `base` is
the vocabulary size plus one, because the last id is the beginning-of-sentence token, BOS.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from nmt_core.data.vocabulary import EOS_ID
from nmt_core.models.migrations import migrate_ngram_tables
from nmt_core.models.weights_file import validate_tensors
from nmt_core.models.word_base import WordModel
from nmt_core.settings.word_lm import NGramSettings

FALLBACK_DISCOUNTS = np.array([0, 0.5, 1, 1.5])


def estimate_discounts(counts: np.ndarray) -> np.ndarray:
    """Return the discounts D(0) to D(3) for n-grams with these `counts`.

    They depend on t_k, the number of n-grams with count k. If a t_k is zero or a discount is not
    positive, as in a small text, return `FALLBACK_DISCOUNTS`.
    """
    t = np.bincount(counts.clip(max=5), minlength=5).astype(float)
    if not t[1:4].all():
        return FALLBACK_DISCOUNTS
    k = np.arange(1, 4)
    discounts = k - (k + 1) * t[1] / (t[1] + 2 * t[2]) * t[2:5] / t[1:4]
    return np.array([0, *discounts]) if (discounts > 0).all() else FALLBACK_DISCOUNTS


class NGramTable(NamedTuple):
    """p(w | h) = discounted_prob(h w) + back_off(h) p(w | h without its first word)."""

    keys: np.ndarray  # the n-grams, sorted
    discounted_prob: np.ndarray  # of each n-gram: its discounted count over its history's total
    back_off: np.ndarray  # of each history: γ, the probability mass that discounting removed

    @classmethod
    def from_counts(
        cls, keys: np.ndarray, counts: np.ndarray, base: int, history_count: int
    ) -> "NGramTable":
        """Discount the `counts` of the n-grams `keys`, whose histories number `history_count`."""
        history_indices = keys // base
        discounts = estimate_discounts(counts)[counts.clip(max=3)]
        totals = np.bincount(history_indices, counts, history_count)
        discount_totals = np.bincount(history_indices, discounts, history_count)
        back_off = np.divide(discount_totals, totals, out=np.ones(history_count), where=totals > 0)
        return cls(keys, (counts - discounts) / totals[history_indices], back_off)


def _insert_bos(token_ids: np.ndarray, bos_id: int) -> np.ndarray:
    """Return `token_ids` with `bos_id` before each sentence."""
    sentence_starts = [0, *(np.flatnonzero(token_ids[:-1] == EOS_ID) + 1)]
    return np.insert(token_ids.astype(np.int64), sentence_starts, bos_id)


def _extend_keys(ngram_indices: np.ndarray, text: np.ndarray, base: int) -> np.ndarray:
    """Return the key of the (n+1)-gram that ends at each position of `text`.

    `ngram_indices` are those of the n-grams that end there. A negative index or key means that
    there is no such n-gram, because it is unseen or would cross a sentence boundary.
    """
    return np.where(text == base - 1, -1, np.roll(ngram_indices, 1) * base + text)


class KneserNey(WordModel):
    """An unpruned n-gram language model. Each sentence is independent of the others."""

    settings: NGramSettings

    def __init__(self, settings: NGramSettings, vocab_size: int) -> None:
        super().__init__()
        self.settings = settings
        self.vocab_size = vocab_size
        self.tables: list[NGramTable] = []  # unigrams first

    @classmethod
    def fit(cls, token_ids: np.ndarray, vocab_size: int, order: int) -> Self:
        """Return the model of this `order` that is estimated from `token_ids` [N]."""
        model = cls(NGramSettings(order=order), vocab_size)
        model.estimate_parameters(token_ids)
        return model

    def estimate_parameters(self, token_ids: np.ndarray) -> None:
        bos_id = self.vocab_size
        base = self.vocab_size + 1
        text = _insert_bos(token_ids, bos_id)
        ngrams, ngram_indices, counts = np.unique(text, return_inverse=True, return_counts=True)
        counts[ngrams == bos_id] = 0  # BOS is never predicted
        history_count = 1
        self.tables = []
        for _ in range(1, self.settings.order):
            keys = _extend_keys(ngram_indices, text, base)
            positions = np.flatnonzero(keys >= 0)
            longer_ngrams, first_occurrences, inverse, longer_counts = np.unique(
                keys[positions], return_index=True, return_inverse=True, return_counts=True
            )
            # A lower order uses continuation counts: the number of distinct preceding words.
            # An n-gram that begins with BOS has none, and keeps its raw count.
            suffix_indices = ngram_indices[positions[first_occurrences]]
            continuation_counts = np.bincount(suffix_indices, minlength=len(ngrams))
            counts = np.where(continuation_counts > 0, continuation_counts, counts)
            self.tables.append(NGramTable.from_counts(ngrams, counts, base, history_count))
            history_count = len(ngrams)
            ngrams, counts = longer_ngrams, longer_counts
            ngram_indices = np.full(len(text), -1)
            ngram_indices[positions] = inverse
        self.tables.append(NGramTable.from_counts(ngrams, counts, base, history_count))

    def log_probs(self, token_ids: np.ndarray) -> np.ndarray:
        """Return the log-probability [N] of each of `token_ids`, given its sentence's prefix."""
        bos_id = self.vocab_size
        base = self.vocab_size + 1
        keys = text = _insert_bos(token_ids, bos_id)
        probs = np.full(len(text), 1 / self.vocab_size)
        for table in self.tables:
            if len(table.keys) == 0:  # every training sentence was shorter than this order
                break
            indices = table.keys.searchsorted(keys).clip(max=len(table.keys) - 1)
            is_seen = table.keys[indices] == keys
            back_off = np.where(keys >= 0, table.back_off[keys.clip(min=0) // base], 1)
            probs = np.where(is_seen, table.discounted_prob[indices], 0) + back_off * probs
            keys = _extend_keys(np.where(is_seen, indices, -1), text, base)
        return np.log(probs[text != bos_id])

    def score_text(self, token_ids: np.ndarray, device: torch.device) -> np.ndarray:
        return self.log_probs(token_ids)

    def count_parameters(self) -> int:
        """Return the number of n-grams of all orders."""
        return sum(len(table.keys) for table in self.tables)

    def export_tensors(self) -> dict[str, Tensor]:
        return {
            f"{name}.{index}": torch.from_numpy(array)
            for index, table in enumerate(self.tables)
            for name, array in table._asdict().items()
        }

    def import_tensors(self, tensors: Mapping[str, Tensor], version: int, path: Path) -> None:
        tensors = migrate_ngram_tables(tensors, version)
        table_names = [
            [f"{name}.{index}" for name in NGramTable._fields]
            for index in range(self.settings.order)
        ]
        validate_tensors(tensors, {name: None for names in table_names for name in names}, path)
        self.tables = [
            NGramTable(*(tensors[name].numpy() for name in names)) for names in table_names
        ]
