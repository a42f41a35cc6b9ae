"""The output layer: from a decoder's hidden state to a distribution over the vocabulary."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nmt_core.layers.chunked_loss import linear_cross_entropy

MASKED_LOGIT = -30.0  # finite, so that any sentence still has a score


class CandidateSet(NamedTuple):
    """The C tokens over which one batch's softmax is normalized."""

    token_ids: Tensor  # [C]
    labels: Tensor  # [N], the index of each target token in `token_ids`
    logit_correction: Tensor | float = 0.0  # [C], added to the logits by a sampled softmax

    def select_parameters(self, head: "SoftmaxHead") -> tuple[Tensor, Tensor]:
        """Return the weight [C, D] and bias [C] of `head` that give the candidates' logits."""
        weight = head.weight.index_select(0, self.token_ids)
        return weight, head.bias[self.token_ids] + self.logit_correction


class SoftmaxHead(nn.Module):
    """p = softmax(W h + b), where W [V, D] may be the embedding matrix (Press and Wolf 2017).

    Without `learned_bias`, b is 0, except on the tokens that `restrict_vocabulary` has masked.
    """

    bias: Tensor
    active_token_ids: Tensor  # the ids that are not masked
    token_id_to_index: Tensor  # [V], the index of each id in `active_token_ids`

    def __init__(self, vocab_size: int, width: int, learned_bias: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(vocab_size, width) * 0.5 / math.sqrt(width))
        self.register_buffer("active_token_ids", torch.arange(vocab_size), persistent=False)
        self.register_buffer("token_id_to_index", torch.arange(vocab_size), persistent=False)
        if learned_bias:
            self.bias = nn.Parameter(torch.zeros(vocab_size))
        else:
            self.register_buffer("bias", torch.zeros(vocab_size))
            self.register_load_state_dict_post_hook(SoftmaxHead._restore_restriction)

    def restrict_vocabulary(self, target_vocab_mask: Tensor) -> None:
        """Mask the tokens on which `target_vocab_mask` [V] is False: those in no training target.

        Half of a joint vocabulary belongs to the source language. Training would only learn,
        slowly, never to generate those tokens. Masking them halves the cost of the output layer.
        """
        is_active = target_vocab_mask.to(self.bias.device)
        self.bias.copy_(torch.where(is_active, 0.0, MASKED_LOGIT))
        self.active_token_ids = is_active.nonzero().flatten()
        out_of_range = len(is_active)  # so a masked label raises an index error
        self.token_id_to_index = torch.where(is_active, is_active.cumsum(0) - 1, out_of_range)

    def select_input(self, last_output: Tensor, penultimate_output: Tensor) -> Tensor:
        """Return this layer's input `hidden`, given the outputs of a model's last two layers."""
        return last_output

    def forward(self, hidden: Tensor) -> Tensor:
        """Return the log-probabilities [..., V] for `hidden` [..., D]."""
        return nn.functional.linear(hidden, self.weight, self.bias).log_softmax(dim=-1)

    def log_prob(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Return the log-probabilities [N] of `targets` [N], given `hidden` [N, D].

        Masked tokens add nothing to the softmax's denominator.
        """
        weight = self.weight.index_select(0, self.active_token_ids)
        bias = self.bias[self.active_token_ids]
        log_normalizers = [torch.addmm(bias, h, weight.T).logsumexp(1) for h in hidden.split(256)]
        target_logits = (hidden * self.weight[targets]).sum(dim=1) + self.bias[targets]
        return target_logits - torch.cat(log_normalizers)

    def loss(self, hidden: Tensor, targets: Tensor, label_smoothing: float) -> Tensor:
        """Return -Σ q log p, summed over `hidden` [N, D] and `targets` [N] (Szegedy et al. 2016).

        q gives 1 - `label_smoothing` to the target, and spreads the rest over the active tokens.
        """
        candidates = CandidateSet(self.active_token_ids, self.token_id_to_index[targets])
        return self.compute_candidate_loss(candidates, hidden, label_smoothing)

    def compute_candidate_loss(
        self, candidates: CandidateSet, hidden: Tensor, label_smoothing: float
    ) -> Tensor:
        """Return `loss` for `hidden` [N, D], with the softmax over `candidates` only."""
        weight, bias = candidates.select_parameters(self)
        return linear_cross_entropy(hidden, weight, bias, candidates.labels, label_smoothing)

    def build_shortlist_head(self) -> Callable[[Tensor], Tensor]:
        """Return a faster `forward`, valid until the weights change."""
        return ShortlistHead(self)

    def _restore_restriction(self, incompatible_keys: Any) -> None:
        self.restrict_vocabulary(self.bias == 0)


class ShortlistHead:
    """A `SoftmaxHead` for one search, which computes logits for its C active tokens only."""

    def __init__(self, head: SoftmaxHead) -> None:
        self.token_ids = head.active_token_ids
        self.vocab_size = len(head.bias)
        self.weight = head.weight.index_select(0, self.token_ids)

    def __call__(self, hidden: Tensor) -> Tensor:
        """Return log-probabilities [..., V] for `hidden` [..., D]; MASKED_LOGIT where masked."""
        shortlist_log_probs = self.compute_shortlist_log_probs(hidden)
        log_probs = shortlist_log_probs.new_full(
            (*hidden.shape[:-1], self.vocab_size), MASKED_LOGIT
        )
        indices = self.token_ids.expand_as(shortlist_log_probs)
        return log_probs.scatter_(-1, indices, shortlist_log_probs)

    def compute_shortlist_log_probs(self, hidden: Tensor) -> Tensor:
        """Return the log-probabilities [..., C] of `token_ids`, for `hidden` [..., D]."""
        return nn.functional.linear(hidden, self.weight).log_softmax(dim=-1)

    def select_argmax(self, hidden: Tensor, logit_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-probability and the id of the best token for `hidden` [..., D].

        `logit_mask` broadcasts to [..., C], and is -inf on suppressed tokens and 0 elsewhere.
        """
        log_probs = self.compute_shortlist_log_probs(hidden).add_(logit_mask)
        if log_probs.device.type == "cpu":  # where NumPy's argmax is many times faster
            indices = torch.from_numpy(np.argmax(log_probs.numpy(), axis=-1, keepdims=True))
        else:
            indices = log_probs.argmax(dim=-1, keepdim=True)
        return log_probs.gather(-1, indices).squeeze(-1), self.token_ids.take(indices.squeeze(-1))
