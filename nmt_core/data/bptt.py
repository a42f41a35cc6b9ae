"""Batches for truncated backpropagation through time (BPTT) over one continuous text."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from nmt_core.data.checkpointable import Checkpointable
from nmt_core.errors import UserError
from nmt_core.settings.word_lm import BPTTSettings

# The distribution of variable BPTT lengths (Merity et al. 2018, section 4.1).
FULL_LENGTH_PROBABILITY = 0.95
BPTT_LENGTH_STD = 5
MIN_BPTT_LENGTH = 5


@dataclass(frozen=True)
class BPTTBatch:
    """The next T tokens of each of B parallel streams."""

    text: Tensor  # token ids [B, T + 1]; the last one is the first of the next batch
    starts_epoch: bool = False  # if so, no hidden state is carried into this batch

    @property
    def inputs(self) -> Tensor:
        """The input ids [B, T]."""
        return self.text[:, :-1]

    @property
    def labels(self) -> Tensor:
        """The id [B·T] that follows each input."""
        return self.text[:, 1:].flatten()

    @property
    def tokens(self) -> int:
        """The number of labels, B·T."""
        return self.inputs.numel()

    def to(self, device: torch.device) -> "BPTTBatch":
        """Return this batch on `device`."""
        return replace(self, text=self.text.to(device))


def batchify(ids: np.ndarray, batch_size: int) -> np.ndarray:
    """Split `ids` [N] into contiguous streams [B, N // B], dropping the remainder."""
    stream_length = len(ids) // batch_size
    return ids[: stream_length * batch_size].reshape(batch_size, -1)


class BPTTIterator(Checkpointable):
    """An endless sequence of updates, in text order. The streams are sharded among the ranks."""

    state_keys = ("epoch", "offset")

    def __init__(self, ids: np.ndarray, settings: BPTTSettings, seed: int) -> None:
        if len(ids) < 2 * settings.columns:
            raise UserError(
                f"{len(ids):,} words are too few for --columns {settings.columns}; "
                f"expected at least {2 * settings.columns:,}"
            )
        self.streams = batchify(ids, settings.columns)
        self.labels_per_stream = self.streams.shape[1] - 1
        self.settings = settings
        self.seed = seed
        self.epoch = 0
        self.offset = 0  # the index in each stream at which the next batch starts
        self.bptt_length = 0  # T of the last batch

    def sample_bptt_length(self) -> int:
        """Return the length of the next batch, which is random if `variable_window` is set.

        With a fixed length, the same tokens would start a batch in every epoch, and their loss
        would never be backpropagated to earlier time steps.
        """
        mean: float = self.settings.window
        if not self.settings.variable_window:
            return self.settings.window
        generator = np.random.default_rng([self.seed, self.epoch, self.offset])
        if generator.random() >= FULL_LENGTH_PROBABILITY:
            mean /= 2
        return max(MIN_BPTT_LENGTH, int(generator.normal(mean, BPTT_LENGTH_STD)))

    def next_update(self, rank: int = 0, world_size: int = 1) -> list[BPTTBatch]:
        """Return the batch of `rank` for the next update, or none if `rank` has no stream."""
        if self.offset == self.labels_per_stream:
            self.epoch += 1
            self.offset = 0
        start = self.offset
        self.bptt_length = min(self.sample_bptt_length(), self.labels_per_stream - start)
        self.offset += self.bptt_length
        ids = torch.from_numpy(self.streams[rank::world_size, start : self.offset + 1]).long()
        if len(ids) == 0:
            return []
        return [BPTTBatch(ids, starts_epoch=start == 0)]

    @property
    def epochs(self) -> float:
        """The number of epochs so far, with the fraction of the current one."""
        return self.epoch + self.offset / self.labels_per_stream
