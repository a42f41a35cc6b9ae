"""Losses between a prediction and a label or another prediction, summed over N positions."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class Prediction(NamedTuple):
    """Logits with their log-softmax, which several losses share so that it is computed once."""

    logits: Tensor  # [..., V]
    log_probs: Tensor  # [..., V]
    logit_correction: Tensor | float  # the sampled softmax's term in `logits`, -log q

    @classmethod
    def from_logits(cls, logits: Tensor, logit_correction: Tensor | float = 0.0) -> "Prediction":
        """Return the prediction of `logits` [..., V], normalized in at least fp32."""
        dtype = torch.promote_types(logits.dtype, torch.float32)
        return cls(logits, logits.log_softmax(-1, dtype), logit_correction)

    def with_temperature(self, temperature: float) -> "Prediction":
        """Return the prediction with the model's uncorrected logits divided by `temperature`."""
        if temperature == 1:
            return self
        logits = (self.logits - self.logit_correction) / temperature + self.logit_correction
        return self.from_logits(logits)


def _sum_products(a: Tensor, b: Tensor) -> Tensor:
    return torch.dot(a.flatten(), b.flatten())


def label_smoothed_nll_loss(student: Prediction, labels: Tensor, label_smoothing: float) -> Tensor:
    """Return the cross-entropy of `student` [N, V] on `labels` [N], with `label_smoothing`."""
    log_probs = student.log_probs
    nll = nn.functional.nll_loss(log_probs, labels, reduction="sum")
    return (1 - label_smoothing) * nll - label_smoothing / log_probs.size(-1) * log_probs.sum()


def distillation_loss(student: Prediction, teacher: Prediction, temperature: float = 1.0) -> Tensor:
    """Return τ² KL(q ‖ p) for `teacher` q and `student` p at `temperature` τ (Hinton et al. 2015).

    Kim and Rush (2016) omit Σ q log q, which has no gradient.
    """
    log_p = student.with_temperature(temperature).log_probs
    log_q = teacher.with_temperature(temperature).log_probs.clamp(min=-50)  # 0 log 0 is 0
    q = log_q.exp()
    return temperature**2 * (_sum_products(q, log_q) - _sum_products(q, log_p))


def symmetric_kl_loss(first: Prediction, second: Prediction) -> Tensor:
    """Return R-Drop's ½ (KL(p₁ ‖ p₂) + KL(p₂ ‖ p₁)) of two predictions (Liang et al. 2021)."""
    log_p1, log_p2 = first.log_probs, second.log_probs
    return _sum_products(log_p1.exp() - log_p2.exp(), log_p1 - log_p2) / 2


def logit_mse_loss(first: Prediction, second: Prediction) -> Tensor:
    """Return fraternal dropout's mean squared difference of the logits (Żołna et al. 2018)."""
    return (first.logits - second.logits).square().mean(dim=-1).sum(dtype=first.log_probs.dtype)


def hidden_state_mse_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Return the mean squared difference of two layer-normalized hidden states, each [N, D]."""
    student = nn.functional.layer_norm(student, student.shape[1:])
    teacher = nn.functional.layer_norm(teacher, teacher.shape[1:])
    return (student - teacher).square().mean(dim=1).sum()


CONSISTENCY_LOSSES = {"probabilities": symmetric_kl_loss, "logits": logit_mse_loss}
