"""Token ids in flat arrays, which stay on disk until a batch needs them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from nmt_core.data.tokenizer import PAD
from nmt_core.files import atomic_write, wrap_load_errors

SENTENCES_PER_BLOCK = 256  # the unit of reading from disk


def get_id_dtype(vocab_size: int) -> type[np.integer]:
    """Return the dtype in which the ids of `vocab_size` tokens are stored."""
    return np.uint16 if vocab_size <= 2**16 else np.uint32


@dataclass(frozen=True)
class IndexedDataset:
    """Sentence i is ids[starts[i] : starts[i] + lengths[i]]."""

    ids: np.ndarray
    lengths: np.ndarray

    def __post_init__(self) -> None:
        if len(self.ids) != self.lengths.sum():
            raise ValueError(
                f"it has {len(self.ids):,} ids, expected {self.lengths.sum():,} from the lengths"
            )

    @classmethod
    def from_lists(cls, sentences: Sequence[Sequence[int]]) -> Self:
        """Return an in-memory dataset of `sentences`, each a list of token ids."""
        return cls(*_flatten_sentences(sentences, np.int64))

    @classmethod
    def load(cls, stem: Path, vocab_size: int) -> Self:
        """Memory-map the files that `open_dataset_writer` wrote for `stem` and `vocab_size`."""
        with wrap_load_errors(stem.with_suffix(".ids")):
            ids = np.memmap(stem.with_suffix(".ids"), get_id_dtype(vocab_size), mode="r")
            return cls(ids, np.fromfile(stem.with_suffix(".lengths"), np.uint16))

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[list[int]]:
        for block_index in range(len(self._block_starts) - 1):
            block = self.read_blocks(np.array([block_index]))
            yield from (ids.tolist() for ids in np.split(block.ids, block.starts[1:]))

    @cached_property
    def starts(self) -> np.ndarray:
        """The offset of each sentence in `ids`."""
        return np.cumsum(self.lengths, dtype=np.int64) - self.lengths

    def count_tokens(self, vocab_size: int) -> np.ndarray:
        """Return the frequency of each token id, as an array [`vocab_size`]."""
        counts = np.zeros(vocab_size, np.int64)
        for start in range(0, len(self.ids), 2**20):
            counts += np.bincount(self._read_ids(start, start + 2**20), minlength=vocab_size)
        return counts

    def read_blocks(self, block_indices: np.ndarray) -> "IndexedDataset":
        """Return an in-memory dataset of the blocks `block_indices`, in that order."""
        ids = [self._read_ids(*self._block_starts[index : index + 2]) for index in block_indices]
        lengths = [
            self.lengths[index * SENTENCES_PER_BLOCK : (index + 1) * SENTENCES_PER_BLOCK]
            for index in block_indices
        ]
        return IndexedDataset(np.concatenate(ids), np.concatenate(lengths))

    @cached_property
    def _block_starts(self) -> np.ndarray:
        sizes = [
            int(self.lengths[row : row + SENTENCES_PER_BLOCK].sum())
            for row in range(0, len(self), SENTENCES_PER_BLOCK)
        ]
        return np.cumsum([0, *sizes])

    def _read_ids(self, start: int, stop: int) -> np.ndarray:
        """Return `ids[start:stop]`, bypassing the memory map, whose pages would stay resident."""
        if isinstance(self.ids, np.memmap):
            path, dtype = str(self.ids.filename), self.ids.dtype
            return np.fromfile(path, dtype, stop - start, offset=start * dtype.itemsize)
        return self.ids[start:stop]

    def pad_batch(self, rows: np.ndarray) -> np.ndarray:
        """Return the sentences at the indices `rows` [B] as an array [B, T], right-padded."""
        lengths = self.lengths[rows]
        positions = np.arange(lengths.max())
        token_mask = positions < lengths[:, None]
        padded = np.full(token_mask.shape, PAD, dtype=np.int64)
        padded[token_mask] = self.ids[(self.starts[rows, None] + positions)[token_mask]]
        return padded


@dataclass(frozen=True)
class IndexedDatasetWriter:
    """The open files of an `IndexedDataset`."""

    ids: BinaryIO
    lengths: BinaryIO
    vocab_size: int

    def write_sentences(self, sentences: Sequence[Sequence[int]]) -> None:
        """Append `sentences`, each a list of token ids."""
        ids, lengths = _flatten_sentences(sentences, get_id_dtype(self.vocab_size))
        self.ids.write(ids.tobytes())
        self.lengths.write(lengths.tobytes())


@contextmanager
def open_dataset_writer(stem: Path, vocab_size: int) -> Iterator[IndexedDatasetWriter]:
    """Yield a writer to `stem`.ids and `stem`.lengths, which appear atomically on success."""
    with (
        atomic_write(stem.with_suffix(".lengths")) as lengths,
        atomic_write(stem.with_suffix(".ids")) as ids,
    ):
        yield IndexedDatasetWriter(ids, lengths, vocab_size)


def _flatten_sentences(
    sentences: Sequence[Sequence[int]], dtype: type
) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.fromiter(map(len, sentences), np.uint16)
    return np.fromiter(chain.from_iterable(sentences), dtype), lengths
