"""The cross-entropy criterion. Every loss here is summed over the batch's tokens."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nmt_core.data.batching import TranslationBatch
from nmt_core.layers.output import CandidateSet

Objective = Callable[[Any, Any], Tensor]  # (model, batch) -> loss summed over the batch's tokens


def run_teacher_forcing(model: nn.Module, batch: TranslationBatch) -> Tensor:
    """Return the hidden state [N, D] from which `model` predicts each label of `batch`.

    Each is conditioned on the reference tokens before it, not on the model's own predictions.
    """
    hidden = model(batch.source, batch.decoder_input_ids)  # [B, T, D]
    return hidden.flatten(0, 1).index_select(0, batch.label_indices)


class CrossEntropy:
    """The criterion -Σ log p(y_t | y_<t, x), with `label_smoothing`."""

    def __init__(self, label_smoothing: float = 0.0) -> None:
        self.label_smoothing = label_smoothing

    def __call__(self, model: Any, batch: TranslationBatch) -> Tensor:
        """Return the loss of `model` on `batch`, under teacher forcing."""
        candidates = self.select_candidates(model, batch)
        hidden = run_teacher_forcing(model, batch)
        return model.head.compute_candidate_loss(candidates, hidden, self.label_smoothing)

    def select_candidates(self, model: Any, batch: Any) -> CandidateSet:
        """Return the tokens in the softmax for `batch.labels`: all that `model.head` allows."""
        head = model.head
        return CandidateSet(head.active_token_ids, head.token_id_to_index[batch.labels])


class SampledCrossEntropy(CrossEntropy):
    """Cross-entropy with a sampled softmax (Jean et al. 2015).

    In a small model the output layer is half the computation, mostly for rare tokens that are not
    in the batch. So each of those is included only with the probability q that it occurs among
    `sample_size` tokens of the corpus, and is then weighted by 1 / q. That makes the softmax's
    denominator unbiased. Label smoothing is spread over the included tokens.
    """

    def __init__(self, label_smoothing: float, token_counts: Tensor, sample_size: int) -> None:
        """`token_counts` [V] are the frequencies of the tokens in the training targets."""
        super().__init__(label_smoothing)
        self.inclusion_prob = -torch.expm1(-sample_size * (token_counts / token_counts.sum()))

    def select_candidates(self, model: Any, batch: Any) -> CandidateSet:
        """Return a new sample of the vocabulary that includes all of `batch.labels`."""
        inclusion_prob = self.inclusion_prob.index_fill(0, batch.labels, 1)
        is_included = torch.rand_like(inclusion_prob) < inclusion_prob
        token_ids = is_included.nonzero().flatten()
        labels = (is_included.cumsum(0) - 1)[batch.labels]
        return CandidateSet(token_ids, labels, -inclusion_prob[token_ids].log())
