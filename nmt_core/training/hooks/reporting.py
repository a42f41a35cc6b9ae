"""Hooks that report progress: log.jsonl, and a progress bar."""

import json
from collections import deque
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from nmt_core.files import wrap_write_errors
from nmt_core.log import log
from nmt_core.training.trainer import Hook, Trainer

LOG_INTERVAL_STEPS = 20
REDRAW_INTERVAL_SECONDS = 0.5


class JsonLogHook(Hook):
    """Appends a JSON line to `path` periodically, and after each update with `extra_metrics`."""

    state_keys = ("byte_offset", "losses")

    def __init__(self, path: Path) -> None:
        self.path = path
        self.byte_offset = 0  # the end of the last line; a resumed run truncates the file there
        self.losses: list[Tensor] = []  # of the updates since the last line

    def on_step_end(self, trainer: Trainer) -> None:
        if not trainer.distributed.is_main_process:
            return
        state, metrics = trainer.state, trainer.last_metrics
        self.losses.append(metrics.loss)
        if not (metrics.extra_metrics or trainer.done or state.step % LOG_INTERVAL_STEPS == 0):
            return
        mean_loss = torch.tensor([loss.item() for loss in self.losses]).nanmean()
        entry = {
            "step": state.step,
            "epoch": trainer.batches.epochs,
            "tokens": state.tokens,
            "seconds": round(trainer.budget.seconds, 2),
            "loss": _to_json_number(mean_loss),
            "rate": metrics.lr,
            "gradient_norm": _to_json_number(metrics.grad_norm),
        }
        line = json.dumps(entry | metrics.extra_metrics).encode() + b"\n"
        with wrap_write_errors(self.path), self.path.open("ab") as file:
            file.truncate(min(self.byte_offset, file.tell()))
            self.byte_offset += file.write(line)
        self.losses = []


def _to_json_number(value: Tensor) -> float | None:
    return value.item() if value.isfinite() else None  # JSON has no NaN


class ProgressBarHook(Hook):
    """Shows a progress bar if stderr is a terminal, and logs a line for each validation."""

    def on_train_begin(self, trainer: Trainer) -> None:
        self.initial_seconds = trainer.budget.seconds
        self.initial_progress = trainer.state.progress
        self.next_redraw_seconds = 0.0
        self.recent_losses: deque[Tensor] = deque(maxlen=LOG_INTERVAL_STEPS)
        self.bar = tqdm(
            total=1.0,
            initial=trainer.state.progress,
            bar_format="{percentage:3.0f}%|{bar}| {desc}",
            disable=None if trainer.distributed.is_main_process else True,
            leave=False,
        )

    def on_step_end(self, trainer: Trainer) -> None:
        state = trainer.state
        valid_scores = trainer.last_metrics.extra_metrics.get("valid")
        self.recent_losses.append(trainer.last_metrics.loss)
        if trainer.budget.seconds < self.next_redraw_seconds and valid_scores is None:
            return
        self.next_redraw_seconds = trainer.budget.seconds + REDRAW_INTERVAL_SECONDS
        time_left = tqdm.format_interval(self._estimate_remaining_seconds(trainer))
        loss = torch.stack(list(self.recent_losses)).nanmean()
        status = f"step {state.step:,}, epoch {trainer.batches.epochs:.1f}, loss {loss:.2f}"
        self.bar.set_description_str(f"{status}, {time_left} left", refresh=False)
        self.bar.update(state.progress - self.bar.n)
        if trainer.distributed.is_main_process and valid_scores is not None:
            scores = ", ".join(f"{name} {value:.2f}" for name, value in valid_scores.items())
            log.info(f"{status}; validation {scores}; {time_left} left")

    def on_train_end(self, trainer: Trainer) -> None:
        self.bar.close()

    def _estimate_remaining_seconds(self, trainer: Trainer) -> float:
        elapsed_seconds = trainer.budget.seconds - self.initial_seconds
        progress_made = trainer.state.progress - self.initial_progress
        return elapsed_seconds * (1 - trainer.state.progress) / max(progress_made, 1e-9)
