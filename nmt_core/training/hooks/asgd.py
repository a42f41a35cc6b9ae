"""NT-ASGD: averaged SGD with a non-monotonic trigger (Merity et al. 2018, section 3)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nmt_core.training.hooks.validation import ValidationHook
from nmt_core.training.trainer import Trainer


def is_nonmonotonic(losses: Sequence[float], nonmono: int) -> bool:
    """Return whether the last of `losses` exceeds the best, ignoring the `nonmono` before it."""
    return len(losses) > nonmono + 1 and losses[-1] > min(losses[: -nonmono - 1])


class NTASGDHook(ValidationHook):
    """Once the validation loss is non-monotonic, validates the mean of all the weights since then.

    Training continues from the latest weights, not from the mean.

    Args:
        validation_arguments: The arguments of `ValidationHook`.
        nonmono: The number of latest validations that the trigger ignores.
        start_immediately: Average from the first update, and let the trigger stop training. This
            is the paper's fine-tuning.
    """

    state_keys = (
        *ValidationHook.state_keys,
        "is_averaging",
        "valid_losses",
        "averaged_weights",
        "averaged_step_count",
    )

    def __init__(self, *validation_arguments: Any, nonmono: int, start_immediately: bool) -> None:
        super().__init__(*validation_arguments)
        self.nonmono = nonmono
        self.start_immediately = start_immediately
        self.is_averaging = start_immediately
        self.valid_losses: list[float] = []
        self.averaged_weights: list[Tensor] = []  # empty until averaging starts
        self.averaged_step_count = 0

    def on_train_begin(self, trainer: Trainer) -> None:
        super().on_train_begin(trainer)
        self.averaged_weights = [weight.to(trainer.device) for weight in self.averaged_weights]

    def on_step_end(self, trainer: Trainer) -> None:
        if self.is_averaging:
            weights = [parameter.detach() for parameter in trainer.parameters]
            if not self.averaged_weights:
                self.averaged_weights = [weight.clone() for weight in weights]
            self.averaged_step_count += 1
            torch._foreach_lerp_(self.averaged_weights, weights, 1 / self.averaged_step_count)
        super().on_step_end(trainer)

    def run_validation(self, trainer: Trainer) -> None:
        """Validate the averaged weights, if there are any, and then test the trigger."""
        self._swap_weights(trainer)
        super().run_validation(trainer)
        self._swap_weights(trainer)
        metrics = trainer.last_metrics.extra_metrics
        metrics["averaged"] = self.is_averaging
        self.valid_losses.append(-metrics["valid"][self.metric_name])
        if is_nonmonotonic(self.valid_losses, self.nonmono):
            self.is_averaging = True
            if self.start_immediately:
                trainer.state.stopped = True

    @torch.no_grad()
    def _swap_weights(self, trainer: Trainer) -> None:
        """Exchange the model's weights with `averaged_weights`."""
        if not self.averaged_weights:
            return
        for parameter, average in zip(trainer.parameters, self.averaged_weights, strict=True):
            latest = parameter.clone()
            parameter.copy_(average)
            average.copy_(latest)
