"""The training budget, in updates or in wall-clock time."""

import time

from nmt_core.settings.training import TrainingSettings

SHUTDOWN_SECONDS = 1.5  # to save the result and exit


class Budget:
    """Tracks the fraction of `settings.steps` or `settings.minutes` that has been used.

    Minutes count from `started`, the `time.monotonic` at which the command began, and include the
    earlier processes of a resumed run.
    """

    def __init__(self, settings: TrainingSettings, started: float | None, world_size: int) -> None:
        if not settings.steps and not settings.minutes:
            raise ValueError(
                "training needs a positive budget, "
                f"but steps={settings.steps} and minutes={settings.minutes}"
            )
        self.max_steps = settings.steps
        self.max_seconds = 60 * (settings.minutes or 0)
        self.started = time.monotonic() if started is None else started
        self.world_size = world_size
        self.resumed_seconds = 0.0  # used before the checkpoint that this process resumed from
        self.resumed_device_seconds = 0.0
        self.reserved_seconds = 0.0  # that hooks will need after the last update
        self._last_step_seconds = self.seconds

    @property
    def seconds(self) -> float:
        """The wall-clock time that the run has used."""
        return self.resumed_seconds + time.monotonic() - self.started

    @property
    def device_seconds(self) -> float:
        """The time summed over devices. The world size may have changed on resuming."""
        return self.resumed_device_seconds + self.world_size * (self.seconds - self.resumed_seconds)

    def start_clock(self) -> None:
        """Mark the start of the first update. Preparation uses time, but is not progress."""
        self._last_step_seconds = self.seconds

    def update_progress(self, step: int, progress: float) -> float:
        """Return the fraction of the budget used after update `step`, given `progress` before."""
        if self.max_steps:
            return step / self.max_steps
        now = self.seconds
        deadline = self.max_seconds - self.reserved_seconds - SHUTDOWN_SECONDS
        step_seconds = now - self._last_step_seconds
        available_seconds = deadline - self._last_step_seconds
        self._last_step_seconds = now
        if step_seconds >= available_seconds:
            return 1.0
        return progress + (1 - progress) * step_seconds / available_seconds
