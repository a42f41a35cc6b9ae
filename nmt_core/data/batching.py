"""Batches of sentences of similar length, in a seeded order that can be resumed."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nmt_core.data.indexed_dataset import SENTENCES_PER_BLOCK, IndexedDataset
from nmt_core.data.tokenizer import BOS, PAD

SHUFFLE_BUFFER_SIZE = 2**20  # pairs in memory at one time


@dataclass(frozen=True)
class TranslationBatch:
    """Padded token ids, with N labels to predict. Sources and targets end in EOS."""

    source: Tensor  # [B, S]
    decoder_input_ids: Tensor  # [B, T], BOS and then the target, shifted right by one position
    label_indices: Tensor  # [N], the positions in the flattened [B·T] that have a label
    labels: Tensor  # [N], the target token at each of those positions

    @classmethod
    def collate(cls, source: np.ndarray, target: np.ndarray) -> "TranslationBatch":
        """Return the batch for teacher forcing, from padded `source` [B, S] and `target` [B, T]."""
        decoder_input_ids = np.concatenate([np.full((len(target), 1), BOS), target[:, :-1]], axis=1)
        return cls.from_arrays(source, decoder_input_ids, target)

    @classmethod
    def from_arrays(
        cls, source: np.ndarray, decoder_input_ids: np.ndarray, labels: np.ndarray
    ) -> "TranslationBatch":
        """Return the batch with these inputs and `labels` [B, T], in which PAD means no loss."""
        label_indices = np.flatnonzero(labels != PAD)
        arrays = source, decoder_input_ids, label_indices, labels.ravel()[label_indices]
        return cls(*(torch.from_numpy(array) for array in arrays))

    @property
    def tokens(self) -> int:
        """N, the number of labels that the loss sums over."""
        return len(self.labels)

    def pad_labels(self, labels: Tensor) -> Tensor:
        """Return `labels` [N] at their positions in a padded tensor [B, T]."""
        return torch.full_like(self.decoder_input_ids, PAD).put(self.label_indices, labels)

    def to(self, device: torch.device) -> "TranslationBatch":
        """Return the batch on `device`."""
        tensors = vars(self).values()
        if device.type == "cuda":  # from pinned memory, a copy need not wait for the GPU
            return type(self)(*(t.pin_memory().to(device, non_blocking=True) for t in tensors))
        return type(self)(*(tensor.to(device) for tensor in tensors))


class CollateContext(NamedTuple):
    """Where a batch is in its run. A random `collate` seeds itself from this, to resume exactly."""

    seed: int = 0
    epoch: int = 0
    pairs_seen: int = 0  # in this epoch
    progress: float = 0.0  # the fraction of the training budget that has been used


Collate = Callable[[np.ndarray, np.ndarray, CollateContext], TranslationBatch]
BatchRows = tuple[IndexedDataset, IndexedDataset, np.ndarray]  # sources, targets and row indices


def batch_by_size(indices: np.ndarray, lengths: np.ndarray, max_tokens: int) -> list[np.ndarray]:
    """Split `indices`, sorted by descending `lengths`, into batches of at most `max_tokens`.

    Padding counts: a batch's size is its rows times its longest row. A sentence that is longer
    than `max_tokens` gets a batch of its own.
    """
    batches, start = [], 0
    while start < len(indices):
        row_count = max(1, max_tokens // int(lengths[indices[start]]))
        batches.append(indices[start : start + row_count])
        start += row_count
    return batches


def shard_micro_batches[T](
    micro_batches: list[T], rank: int, world_size: int
) -> list[tuple[T, slice]]:
    """Return the `micro_batches` of one update that `rank` processes, each with its rows.

    They are assigned round-robin. The remainder are split by rows, so that no rank is idle.
    """
    remainder = len(micro_batches) % world_size
    assigned_count = len(micro_batches) - remainder
    shards = [(batch, slice(None)) for batch in micro_batches[rank:assigned_count:world_size]]
    if remainder:
        shard_index, batch_index = divmod(rank, remainder)
        shard_count = len(range(batch_index, world_size, remainder))
        rows = slice(shard_index, None, shard_count)
        shards.append((micro_batches[assigned_count + batch_index], rows))
    return shards


class TranslationBatchIterator:
    """An endless sequence of updates over a parallel corpus, shuffled again for each epoch.

    An update of `batch_tokens` comes as several micro-batches if a device holds only
    `device_tokens`. That is gradient accumulation (Ott et al. 2018). The content of an update does
    not depend on the world size. `collate` is a model's; by default, it is teacher forcing.

    A large corpus is loaded one shuffle buffer at a time, each of blocks from all over it.
    """

    def __init__(
        self,
        source: IndexedDataset,
        target: IndexedDataset,
        batch_tokens: int,
        device_tokens: int,
        seed: int,
        collate: Collate | None = None,
    ) -> None:
        self.source = source
        self.target = target
        self.seed = seed
        self.collate = collate
        self.grad_accum_steps = math.ceil(batch_tokens / device_tokens)
        self.micro_batch_tokens = batch_tokens // self.grad_accum_steps
        self.progress = 0.0  # for `collate`; `BatchProgressHook` updates it
        self._start_epoch(0)

    def iter_epoch_batches(self, epoch: int) -> Iterator[BatchRows]:
        """Yield the rows of each micro-batch of `epoch`. They depend on it and the seed alone."""
        generator = np.random.default_rng([self.seed, epoch])
        blocks = np.arange(math.ceil(len(self.source) / SENTENCES_PER_BLOCK))
        buffer_count = math.ceil(len(self.source) / SHUFFLE_BUFFER_SIZE)
        if buffer_count > 1:
            blocks = generator.permutation(blocks)
        for buffer_blocks in np.array_split(blocks, buffer_count):
            source = self.source.read_blocks(buffer_blocks)
            target = self.target.read_blocks(buffer_blocks)
            lengths = np.maximum(source.lengths, target.lengths)
            order = generator.permutation(len(lengths))  # breaks ties differently in each epoch
            sort_keys = source.lengths[order], target.lengths[order], lengths[order]
            longest_first = order[np.lexsort(sort_keys)[::-1]]
            batches = batch_by_size(longest_first, lengths, self.micro_batch_tokens)
            for index in generator.permutation(len(batches)):
                yield source, target, batches[index]

    def next_update(self, rank: int = 0, world_size: int = 1) -> list[TranslationBatch]:
        """Return the micro-batches of `rank` for the next update. There may be none."""
        micro_batches = [self._next_rows() for _ in range(self.grad_accum_steps)]
        context = CollateContext(self.seed, self.epoch, self.pairs_seen, self.progress)
        batches = []
        for (source, target, rows), shard in shard_micro_batches(micro_batches, rank, world_size):
            if len(rows[shard]) == 0:
                continue
            source_ids, target_ids = source.pad_batch(rows[shard]), target.pad_batch(rows[shard])
            if self.collate:
                batches.append(self.collate(source_ids, target_ids, context))
            else:
                batches.append(TranslationBatch.collate(source_ids, target_ids))
        return batches

    @property
    def epochs(self) -> float:
        """The number of epochs so far, with the fraction of the current one."""
        return self.epoch + self.pairs_seen / len(self.source)

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the data."""
        return {"epoch": self.epoch, "pairs_seen": self.pairs_seen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from the position `state`, which `state_dict` returned."""
        self._start_epoch(state["epoch"])
        while self.pairs_seen < state["pairs_seen"]:
            self._next_rows()

    def _start_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        self.pairs_seen = 0
        self._remaining_batches = self.iter_epoch_batches(epoch)

    def _next_rows(self) -> BatchRows:
        if self.pairs_seen == len(self.source):
            self._start_epoch(self.epoch + 1)
        source, target, rows = next(self._remaining_batches)
        self.pairs_seen += len(rows)
        return source, target, rows
