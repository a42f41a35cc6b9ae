"""Training in stages, each with its own parameters, loss and schedule, within one run."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from nmt_core.log import log
from nmt_core.models.base import TrainingStage
from nmt_core.training.hooks.validation import ValidationHook
from nmt_core.training.lr_schedules import get_lr_multiplier
from nmt_core.training.trainer import Hook, Trainer


class StagesHook(Hook):
    """Both the objective and a hook, which must come after `validation`.

    Only the validations of the last stage compete for the best model.
    """

    state_keys = ("stage_index", "first_step")

    def __init__(self, stages: Sequence[TrainingStage], validation: ValidationHook) -> None:
        self.stages = stages
        self.validation = validation
        self.stage_index = 0
        self.first_step = 0  # the number of updates before the current stage

    def __call__(self, model: Any, batch: Any) -> Tensor:
        """Return the current stage's loss of `model` on `batch`."""
        return self.stages[self.stage_index].objective(model, batch)

    def get_stage_progress(self, trainer: Trainer) -> float:
        """Return the fraction of the current stage's budget that `trainer` has used."""
        fractions = [stage.budget_fraction for stage in self.stages]
        used = trainer.state.progress * sum(fractions) - sum(fractions[: self.stage_index])
        return used / fractions[self.stage_index]

    def rate(self, trainer: Trainer, rate: float) -> float:
        """Return the learning rate of a schedule that starts again in each stage."""
        settings, step = trainer.settings, trainer.state.step - self.first_step
        progress = self.get_stage_progress(trainer)
        multiplier = get_lr_multiplier(settings.schedule, step, settings.warmup, progress)
        return settings.learning_rate * self.stages[self.stage_index].lr_scale * multiplier

    def on_train_begin(self, trainer: Trainer) -> None:
        self._enter_stage(trainer)

    def on_step_end(self, trainer: Trainer) -> None:
        if self.stage_index + 1 == len(self.stages) or trainer.state.progress >= 1:
            return
        self.validation.best = {self.validation.metric_name: -math.inf}
        while self.get_stage_progress(trainer) >= 1 - 1e-9:
            self.stage_index += 1
            self.first_step = trainer.state.step
            self._enter_stage(trainer)

    def _enter_stage(self, trainer: Trainer) -> None:
        """Freeze all but the current stage's parameters, and begin it unless it is resuming."""
        stage = self.stages[self.stage_index]
        trainable_parameters = set(stage.parameters)
        for parameter in trainer.model.parameters():
            parameter.requires_grad_(parameter in trainable_parameters)
        if trainer.state.step == self.first_step:
            log.info(f"stage {self.stage_index + 1} of {len(self.stages)}: {stage.name}")
            if stage.on_begin:
                stage.on_begin()
