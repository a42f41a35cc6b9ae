"""Validation: keeping the best weights, and early stopping."""

import copy
import math
import time
from collections.abc import Callable

import torch

from nmt_core.training.trainer import Hook, Trainer

DEFAULT_VALIDATION_COUNT = 5


class ValidationHook(Hook):
    """Validates periodically and after the last update, then restores the best weights.

    Args:
        evaluate: Returns the model's validation metrics by name.
        metric_name: The metric that selects the best weights. Higher is better.
        on_best: Called whenever the model holds the best weights so far, as it does at the end.
        validation_count: The number of validations, unless `valid_every` is set. They may use a
            quarter of a budget in minutes; the default number may use a twentieth.
        final_validation_count: How many validations a budget in minutes must leave time for
            after the last update.
    """

    state_keys: tuple[str, ...] = (
        "best",
        "best_weights",
        "num_bad_validations",
        "interval_index",
        "last_progress",
        "last_duration_seconds",
    )

    def __init__(
        self,
        evaluate: Callable[[], dict[str, float]],
        metric_name: str,
        on_best: Callable[[], None] = lambda: None,
        validation_count: int | None = None,
        final_validation_count: int = 1,
    ) -> None:
        self.evaluate = evaluate
        self.metric_name = metric_name
        self.on_best = on_best
        self.validation_count = validation_count
        self.final_validation_count = final_validation_count
        self.best: dict[str, float] = {metric_name: -math.inf}
        self.best_weights: dict[str, torch.Tensor] = {}
        self.num_bad_validations = 0  # since the best one
        self.interval_index = 0  # the budget has one equal interval for each validation
        self.last_progress = 0.0  # of the run, at the last validation
        self.last_duration_seconds = 0.0

    def on_train_begin(self, trainer: Trainer) -> None:
        self._reserve_final_time(trainer)

    def on_step_end(self, trainer: Trainer) -> None:
        if trainer.done or (self._is_due(trainer) and trainer.last_step_finite):
            self.run_validation(trainer)

    def on_train_end(self, trainer: Trainer) -> None:
        trainer.model.load_state_dict(self.best_weights)
        self.on_best()

    def run_validation(self, trainer: Trainer) -> None:
        """Evaluate the model, add "valid" and "best" to the step's metrics, and stop if due."""
        start_time = time.monotonic()
        self.last_progress = trainer.state.progress
        trainer.model.eval()
        with torch.no_grad():
            scores = self.evaluate()
        trainer.model.train()
        # A tie counts as an improvement: while BLEU is still 0, the later model is the better one.
        improved = scores[self.metric_name] >= self.best[self.metric_name]
        if improved:
            self.num_bad_validations = 0
            self.record_best(trainer, scores)
        else:
            self.num_bad_validations += 1
        if trainer.settings.patience and self.num_bad_validations >= trainer.settings.patience:
            trainer.state.stopped = True
        trainer.last_metrics.extra_metrics |= {"valid": scores, "best": improved}
        duration_seconds = time.monotonic() - start_time
        self.last_duration_seconds = trainer.distributed.broadcast_object(duration_seconds)
        self._reserve_final_time(trainer)

    def record_best(self, trainer: Trainer, scores: dict[str, float]) -> None:
        """Record the model's current weights, with their `scores`, as the best."""
        self.best = scores | {"step": trainer.state.step}
        self.best_weights = copy.deepcopy(trainer.model.state_dict())
        self.on_best()

    def _reserve_final_time(self, trainer: Trainer) -> None:
        trainer.budget.reserved_seconds = self.final_validation_count * self.last_duration_seconds

    def _is_due(self, trainer: Trainer) -> bool:
        """Return whether to validate after this update, and update `interval_index`."""
        settings, state = trainer.settings, trainer.state
        if settings.valid_every:
            return state.step % settings.valid_every == 0
        previous_index = self.interval_index
        interval_count = self.validation_count or DEFAULT_VALIDATION_COUNT
        self.interval_index = int(state.progress * interval_count)
        if self.interval_index == previous_index:
            return False
        if not settings.minutes:
            return True
        max_seconds = trainer.budget.max_seconds
        if self.validation_count:
            seconds_since_last = (state.progress - self.last_progress) * max_seconds
            return self.last_duration_seconds <= seconds_since_last / 4
        return self.last_duration_seconds * DEFAULT_VALIDATION_COUNT <= max_seconds / 20
