"""Saving checkpoints, periodically and on SIGTERM or SIGINT, and resuming from them."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import NoReturn

import torch

from nmt_core.files import atomic_write, wrap_load_errors
from nmt_core.log import log
from nmt_core.models.migrations import FORMAT_VERSION, migrate_checkpoint, validate_format_version
from nmt_core.training.trainer import Hook, Trainer

CHECKPOINT_INTERVAL_SECONDS = 20
MIN_INTERVAL_TO_SAVE_RATIO = 50  # a large model is saved less often, in at most 2% of the time


class CheckpointHook(Hook):
    """Keeps the trainer's latest state in the file `path`. It must be the last hook."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.next_save_time = time.monotonic() + CHECKPOINT_INTERVAL_SECONDS
        self.received_signal: int | None = None

    @contextmanager
    def save_on_signal(self) -> Iterator[None]:
        """Make all ranks finish the update, save and exit when any gets SIGTERM or SIGINT (Ctrl-C).

        SIGTERM ends in `SystemExit(143)` and SIGINT in `KeyboardInterrupt`. A second SIGINT raises
        that immediately.
        """
        if threading.current_thread() is not threading.main_thread():  # only it receives signals
            yield
            return
        previous_handlers = {
            number: signal.signal(number, self._record_signal)
            for number in (signal.SIGTERM, signal.SIGINT)
            if signal.getsignal(number) != signal.SIG_IGN  # as SIGINT is in a background job
        }
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)
        if self.received_signal:  # it arrived after the last update, which is already saved
            _exit_on_signal(self.received_signal)

    def _record_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            if self.received_signal:
                raise KeyboardInterrupt
            # The logger's buffered stream is not reentrant, so a signal handler cannot use it.
            os.write(2, b"\nsaving a checkpoint; press Ctrl-C again to exit without saving\n")
        self.received_signal = number

    def resume(self, trainer: Trainer) -> None:
        """Load the checkpoint into `trainer`, if there is one."""
        if not self.path.exists():
            return
        with wrap_load_errors(self.path):
            state = torch.load(self.path, map_location="cpu", weights_only=True)
            validate_format_version(state["format_version"], self.path)
            trainer.load_state_dict(migrate_checkpoint(state, trainer.model))
        if trainer.distributed.is_main_process:
            self._notify_saved(trainer)  # the process may have been killed just after saving
            log.info(f"resuming after step {trainer.state.step:,}")

    def on_step_end(self, trainer: Trainer) -> None:
        distributed = trainer.distributed
        signals = [n for n in distributed.all_gather_object(self.received_signal) if n is not None]
        should_save = bool(signals) or trainer.done or self._is_due(trainer)
        if not should_save or not trainer.last_step_finite:  # a signal waits for a finite update
            return
        if distributed.is_main_process:
            start_time = time.monotonic()
            self.save(trainer)
            min_interval = MIN_INTERVAL_TO_SAVE_RATIO * (time.monotonic() - start_time)
            self.next_save_time = start_time + max(CHECKPOINT_INTERVAL_SECONDS, min_interval)
        if signals:
            message = f"stopped after step {trainer.state.step:,}; the same command resumes"
            # This is also a barrier, so no rank exits while the main process is saving.
            distributed.run_on_main_process(lambda: log.info(message))
            _exit_on_signal(signals[0])

    def _is_due(self, trainer: Trainer) -> bool:
        if not trainer.distributed.is_main_process:
            return False
        if trainer.settings.checkpoint_every:
            return trainer.state.step % trainer.settings.checkpoint_every == 0
        return time.monotonic() >= self.next_save_time

    def save(self, trainer: Trainer) -> None:
        """Replace the checkpoint atomically with the state of `trainer`."""
        with atomic_write(self.path) as file:
            try:
                torch.save({"format_version": FORMAT_VERSION, **trainer.state_dict()}, file)
            except RuntimeError as error:  # torch wraps the OSError of a failed write
                raise error.__context__ or error from None
        self._notify_saved(trainer)

    def _notify_saved(self, trainer: Trainer) -> None:
        for hook in trainer.hooks.values():
            hook.on_save()


def _exit_on_signal(number: int) -> NoReturn:
    if number == signal.SIGINT:
        raise KeyboardInterrupt  # the command line turns it into exit status 130
    raise SystemExit(128 + number)
