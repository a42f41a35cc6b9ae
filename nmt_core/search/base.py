"""What a search requires of a model, and what it returns."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

Generators = Sequence[np.random.Generator]  # one for each sentence, if the search is random


class Hypothesis(NamedTuple):
    """One finished translation of one sentence."""

    tokens: list[int]  # without BOS and EOS
    score: float  # log-probability / length ** length_penalty, both counting EOS
    cut_off: bool  # whether it was truncated at its maximum length
    steps: int = 0  # sequential decoder passes; 0 means one for each token


HypothesisLists = list[list[Hypothesis]]  # for each sentence, its hypotheses, best first


class IncrementalDecoder(Protocol):
    """A model that decodes left to right, with K hypotheses for each of B sentences.

    The state is opaque: a search only passes it back to the model.
    """

    def start(self, source: Tensor) -> Any:
        """Encode the padded ids `source` [B, S], and return the initial state, with K = 1."""

    def step(self, state: Any, tokens: Tensor) -> tuple[Tensor, Any]:
        """Consume the last `tokens` [B, K]; return log-probabilities [B, K, V] and the new state.

        The caller may overwrite the log-probabilities.
        """

    def reorder(self, state: Any, batch_indices: Tensor, beam_indices: Tensor) -> Any:
        """Return `state` with only the hypotheses that continue.

        `batch_indices` [B'] selects sentences, in ascending order, and `beam_indices` [B', K']
        selects hypotheses of each.
        """
