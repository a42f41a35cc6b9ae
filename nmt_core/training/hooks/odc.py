"""Online distillation from checkpoints (ODC; Wei et al. 2019)."""

from collections.abc import Callable
from typing import Any

from nmt_core.losses.distillation import Teacher
from nmt_core.models.averaging import StateDict
from nmt_core.training.trainer import Hook, Trainer


class OnlineDistillationHook(Hook):
    """Distils from the best checkpoint while validation stays below it.

    It must come after the `ValidationHook`.

    Args:
        teacher: The loss's teacher, whose weights and `active` flag this hook sets.
        get_teacher_weights: Returns the teacher's weights, after each new best validation.
        patience: The number of validations below the best that activate the teacher.
        warmup_epochs: The epochs during which such validations are not counted.
    """

    state_keys = ("num_bad_validations", "distilled_step_count")

    def __init__(
        self,
        teacher: Teacher,
        get_teacher_weights: Callable[[], StateDict],
        patience: int,
        warmup_epochs: float,
    ) -> None:
        self.teacher = teacher
        self.get_teacher_weights = get_teacher_weights
        self.patience = patience
        self.warmup_epochs = warmup_epochs
        self.num_bad_validations = 0
        self.distilled_step_count = 0  # updates in which the teacher was active
        teacher.active = False

    def on_step_end(self, trainer: Trainer) -> None:
        if self.teacher.active:
            self.distilled_step_count += 1
        metrics = trainer.last_metrics.extra_metrics
        if "valid" not in metrics:
            return
        if metrics["best"]:
            self.teacher.model.load_state_dict(self.get_teacher_weights())  # a frozen copy
            self.num_bad_validations = 0
        elif trainer.batches.epochs >= self.warmup_epochs:
            self.num_bad_validations += 1
        self.teacher.active = self.num_bad_validations >= self.patience
        metrics["distilling"] = self.teacher.active

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"teacher": self.teacher.model.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = dict(state)
        self.teacher.model.load_state_dict(state.pop("teacher"))
        super().load_state_dict(state)
        self.teacher.active = self.num_bad_validations >= self.patience
