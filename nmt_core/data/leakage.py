"""Keeping held-out sentences out of the training data."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from nmt_core.data.formats import Pair
from nmt_core.data.normalization import normalize_unicode
from nmt_core.errors import UserError

_NON_ALPHANUMERIC = re.compile(r"[\W_]+")
_ASCII_NON_ALPHANUMERIC = bytes(code for code in range(128) if not chr(code).isalnum())


def hash_sentence(sentence: str) -> bytes:
    """Return 8 bytes that ignore the case, spaces, punctuation and Unicode form of `sentence`."""
    sentence = normalize_unicode(sentence)
    letters = _extract_alphanumeric(sentence.casefold()) or sentence
    return hashlib.blake2b(letters.encode(), digest_size=8).digest()


def _extract_alphanumeric(text: str) -> str:
    """Return the letters and digits of `text`. Deleting bytes usually avoids the slower regex."""
    text = text.encode().translate(None, _ASCII_NON_ALPHANUMERIC).decode()
    return text if text.isalnum() else _NON_ALPHANUMERIC.sub("", text)


def hash_pairs(pairs: Iterable[Pair]) -> np.ndarray:
    """Return the 64-bit hashes [N, 2] of the source and target of each of `pairs`."""
    keys = bytearray()
    for source, target in pairs:
        keys += hash_sentence(source) + hash_sentence(target)
    return np.frombuffer(keys, np.uint64).reshape(-1, 2)


class HeldOutIndex:
    """The sentence hashes of held-out `pairs`, for detecting them in a streamed corpus."""

    def __init__(self, pairs: Iterable[Pair]) -> None:
        self.keys = [(hash_sentence(source), hash_sentence(target)) for source, target in pairs]
        self.sources = {source for source, _ in self.keys}
        self.targets = {target for _, target in self.keys}
        self.matched_keys: set[tuple[bytes, bytes]] = set()

    def shares_sentence(self, pair: Pair) -> bool:
        """Return whether `pair` has a held-out source or a held-out target."""
        return hash_sentence(pair[0]) in self.sources or hash_sentence(pair[1]) in self.targets

    def track_overlap(self, pairs: Iterable[Pair]) -> Iterator[Pair]:
        """Yield `pairs` unchanged, and record the held-out ones for `overlap`."""
        for pair in pairs:
            if (source := hash_sentence(pair[0])) in self.sources:
                self.matched_keys.add((source, hash_sentence(pair[1])))
            yield pair

    @property
    def overlap(self) -> int:
        """The number of held-out pairs that `track_overlap` has encountered."""
        return sum(key in self.matched_keys for key in self.keys)


def find_connected_groups(keys: np.ndarray) -> np.ndarray:
    """Return the connected component [N] of each pair, given the sentence hashes `keys` [N, 2].

    Pairs that share a sentence are connected. A component's label is its lowest pair index.
    """
    labels = np.arange(len(keys))
    sides = [np.unique(side, return_inverse=True)[1] for side in keys.T]
    while True:
        previous_labels = labels.copy()
        for sentence_ids in sides:
            min_labels = np.full(len(keys), len(keys))
            np.minimum.at(min_labels, sentence_ids, labels)
            np.minimum.at(labels, labels.copy(), min_labels[sentence_ids])  # merge whole groups
            labels = labels[labels]
        if np.array_equal(labels, previous_labels):
            return labels


def split_by_group(keys: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    """Return the split index [N] of each pair: 0 for training, then splits of about `sizes` pairs.

    `keys` [N, 2] are the sentence hashes. Pairs that share a source or a target get the same
    split. The result depends only on the corpus, so runs with different seeds are comparable.
    """
    _, first_indices, groups, group_sizes = np.unique(
        find_connected_groups(keys), return_index=True, return_inverse=True, return_counts=True
    )
    if len(group_sizes) <= len(sizes):
        raise UserError(
            f"too few different sentences to hold some out: {len(group_sizes)} group(s) of pairs, "
            f"expected at least {len(sizes) + 1}; give --valid"
        )
    # The keys are hashes, so this order is random. Groups too large for a split come last.
    order = np.lexsort((keys[first_indices, 0], group_sizes > max(1, min(sizes) // 10)))[:-1]
    group_splits = np.zeros(len(group_sizes), np.int8)
    for split_index, size in enumerate(sizes, start=1):
        group_count = max(1, np.searchsorted(np.cumsum(group_sizes[order]), size, side="right"))
        group_splits[order[:group_count]] = split_index
        order = order[group_count:]
    return group_splits[groups]
