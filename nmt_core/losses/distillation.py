"""Word-level knowledge distillation and consistency training, added to the cross-entropy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import linear

from nmt_core.data.batching import TranslationBatch
from nmt_core.layers.chunked_loss import compute_chunked_loss
from nmt_core.layers.output import CandidateSet
from nmt_core.layers.recurrent import flatten_rnn_parameters
from nmt_core.losses.cross_entropy import CrossEntropy, run_teacher_forcing
from nmt_core.losses.divergences import (
    Prediction,
    distillation_loss,
    hidden_state_mse_loss,
    label_smoothed_nll_loss,
    symmetric_kl_loss,
)


@dataclass
class Teacher:
    """A frozen `SequenceModel` with the student's vocabulary, and the weights of its losses."""

    model: Any
    weight: float  # of the KL divergence
    temperature: float = 1.0
    active: bool = True
    state_weight: float = 0.0  # of the squared error between the two models' hidden states
    student_proj: nn.Module | None = None  # maps the student's hidden states to the teacher's

    def __post_init__(self) -> None:
        self.model.eval().requires_grad_(False)
        flatten_rnn_parameters(self.model)  # it may be a deep copy of the student

    def build_predictor(
        self, hidden: Tensor, candidates: CandidateSet
    ) -> Callable[[slice], Prediction]:
        """Return a function from a slice of `hidden` [N, D] to the prediction over `candidates`."""
        weight, bias = candidates.select_parameters(self.model.head)

        def predict_rows(rows: slice) -> Prediction:
            logits = linear(hidden[rows], weight, bias)
            return Prediction.from_logits(logits, candidates.logit_correction)

        return predict_rows


@dataclass(frozen=True)
class DistillationLoss:
    """A criterion: `nll_weight` times `criterion`, plus each active teacher's KL divergence.

    With a `consistency_weight` the model makes two passes with different dropout masks. Their
    `consistency_loss` is added with that weight, and the other terms are means over both passes.
    """

    criterion: CrossEntropy
    nll_weight: float = 1.0
    teachers: Sequence[Teacher] = ()
    consistency_weight: float = 0.0
    consistency_loss: Callable[[Prediction, Prediction], Tensor] = symmetric_kl_loss

    def __call__(self, model: Any, batch: TranslationBatch) -> Tensor:
        """Return the loss of the student `model`, summed over the tokens of `batch`."""
        teachers = [teacher for teacher in self.teachers if teacher.active]
        if not teachers and not self.consistency_weight:
            return self.nll_weight * self.criterion(model, batch)
        candidates = self.criterion.select_candidates(model, batch)
        weight, bias = candidates.select_parameters(model.head)
        teacher_states = [teacher.model.compute_target_states(batch) for teacher in teachers]
        predictors = [
            teacher.build_predictor(hidden, candidates)
            for teacher, hidden in zip(teachers, teacher_states, strict=True)
        ]
        pass_count = 2 if self.consistency_weight else 1
        student_states = [run_teacher_forcing(model, batch) for _ in range(pass_count)]

        def compute_chunk_loss(rows: slice, weight: Tensor, *states: Tensor) -> Tensor:
            logits = [linear(hidden[rows], weight, bias) for hidden in states]
            students = [Prediction.from_logits(z, candidates.logit_correction) for z in logits]
            labels, smoothing = candidates.labels[rows], self.criterion.label_smoothing
            nll = sum(label_smoothed_nll_loss(p, labels, smoothing) for p in students)
            loss: Any = self.nll_weight * nll
            for teacher, predict_rows in zip(teachers, predictors, strict=True):
                q = predict_rows(rows)
                divergence = sum(distillation_loss(p, q, teacher.temperature) for p in students)
                loss = loss + teacher.weight * divergence
            if self.consistency_weight:
                loss = loss / 2 + self.consistency_weight * self.consistency_loss(*students)
            return loss

        loss = compute_chunked_loss(compute_chunk_loss, weight, *student_states)
        for teacher, hidden in zip(teachers, teacher_states, strict=True):
            if teacher.state_weight and teacher.student_proj:
                projected = teacher.student_proj(student_states[0])
                loss = loss + teacher.state_weight * hidden_state_mse_loss(projected, hidden)
        return loss
