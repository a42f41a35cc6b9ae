"""Ensembles: several autoregressive models that decode as one."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from nmt_core.models.base import TranslationModel
from nmt_core.search.autoregressive import decode_autoregressive
from nmt_core.search.base import IncrementalDecoder


class Ensemble(nn.Module, IncrementalDecoder):
    """Predicts the arithmetic mean of the probabilities of `members`, which share a vocabulary.

    Its state is the list of the members' states.
    """

    def __init__(self, members: Sequence[TranslationModel]) -> None:
        super().__init__()
        self.members: Any = nn.ModuleList(members)

    generate = decode_autoregressive  # as in `TranslationModel`

    def start(self, source: Tensor) -> list[Any]:
        """Return each member's initial state for the padded ids `source` [B, S]."""
        return [member.start(source) for member in self.members]

    def step(self, state: list[Any], tokens: Tensor) -> tuple[Tensor, list[Any]]:
        """Return the log of the mean probability [B, K, V] after `tokens` [B, K], and the state."""
        members = zip(self.members, state, strict=True)
        outputs = [member.step(member_state, tokens) for member, member_state in members]
        log_probs, states = zip(*outputs, strict=True)
        return reduce(torch.logaddexp, log_probs) - math.log(len(outputs)), list(states)

    def reorder(self, state: list[Any], batch_indices: Tensor, beam_indices: Tensor) -> list[Any]:
        """Return `state` with only the hypotheses at `batch_indices` and `beam_indices`."""
        return [
            member.reorder(member_state, batch_indices, beam_indices)
            for member, member_state in zip(self.members, state, strict=True)
        ]
