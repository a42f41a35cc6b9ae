"""The lifecycle that every training run shares, whatever its task.

`run_training` alone locks the directory, records the run, resumes it, orders the hooks and
handles signals. A `Task` supplies what differs between translation models and language models.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import nn

from nmt_core.distributed import DistributedContext
from nmt_core.errors import UserError
from nmt_core.log import log
from nmt_core.losses.cross_entropy import Objective
from nmt_core.settings.training import TrainingSettings
from nmt_core.training.hooks.checkpoint import CheckpointHook
from nmt_core.training.hooks.reporting import JsonLogHook, ProgressBarHook
from nmt_core.training.hooks.validation import ValidationHook
from nmt_core.training.run import Run
from nmt_core.training.trainer import BatchIterator, Hook, Trainer

UserHooks = Sequence[Hook] | Mapping[str, Hook]


@dataclass
class TrainingComponents:
    """What a task gives the `Trainer`. A hook's name is its key in checkpoints."""

    model: nn.Module
    objective: Objective
    batches: BatchIterator
    settings: TrainingSettings
    validation: ValidationHook
    hooks_before_validation: dict[str, Hook] = field(default_factory=dict)
    hooks_after_validation: dict[str, Hook] = field(default_factory=dict)
    # The setting that needs `objective`, if one does. A user's objective cannot then replace it.
    objective_required_by: str | None = None
    validate_at_start: bool = False  # so that the result is never worse than the initial model


RunTrainer = Callable[[TrainingComponents], Trainer]


class Task(Protocol):
    """One kind of training run, with the user's inputs. Its methods are called in this order."""

    def build_request(self) -> dict[str, Any]:
        """Read and validate the inputs, and return what identifies the run. Write nothing.

        Only the main process calls this. A run resumes only if its request is unchanged.
        """

    def log_inputs(self) -> None:
        """Log what was read. Only the main process calls this, unless the run has finished."""

    def prepare_data(self, run: Run) -> dict[str, Any]:
        """Write any preprocessed data into `run`, and return the settings to record.

        Only the main process calls this, and not when the run resumes.
        """

    def train(self, run: Run, record: Mapping[str, Any], run_trainer: RunTrainer) -> dict[str, Any]:
        """Train and save the model, and return the result to record. Every rank calls this.

        `record` holds the "request" and the "settings". `run_trainer` runs or resumes the loop.
        """

    def describe_result(self, result: Mapping[str, Any]) -> str:
        """Return the summary of `result` that is logged at the end."""


def run_training(
    task: Task,
    run: Run,
    device: torch.device,
    started: float,
    objective: Objective | None = None,
    hooks: UserHooks | None = None,
) -> Run:
    """Train `task` in the directory of `run`, or resume it there; return `run`.

    Args:
        task: What to train.
        run: The output directory.
        device: This process's device. Under torchrun, every rank makes this call.
        started: The `time.monotonic` from which a budget in minutes counts.
        objective: The user's replacement for the task's loss.
        hooks: The user's hooks. They run after the task's, and before logging and checkpointing.
    """
    if objective is not None and not callable(objective):
        raise UserError(f"objective must be a function of (model, batch), not {objective!r}")
    user_hooks = _name_user_hooks(hooks or {})
    distributed = DistributedContext.init_distributed(device)

    def open_run() -> dict[str, Any]:
        request = task.build_request()
        if objective:
            request["objective"] = getattr(objective, "__qualname__", type(objective).__qualname__)
        if user_hooks:
            request["hooks"] = list(user_hooks)
        lock.enter_context(run.lock_directory(request))
        if "result" not in run.record:
            task.log_inputs()
        if "settings" not in run.record:  # a resumed run keeps its settings, even on other hardware
            run.update_record(settings=task.prepare_data(run))
        return run.record

    def run_trainer(components: TrainingComponents) -> Trainer:
        return _run_trainer(components, run, started, objective, user_hooks)

    with ExitStack() as lock:
        record = distributed.run_on_main_process(open_run)
        if "result" in record:
            log.info(f"{run.directory} is already trained")
            return run
        result = task.train(run, record, run_trainer)
        distributed.run_on_main_process(lambda: run.update_record(result=result))
    log.info(f"saved {run.directory}: {task.describe_result(result)}")
    return run


def _run_trainer(
    components: TrainingComponents,
    run: Run,
    started: float,
    objective: Objective | None,
    user_hooks: Mapping[str, Hook],
) -> Trainer:
    """Train `components` to the end of their budget, from the checkpoint of `run` if it has one."""
    if objective and components.objective_required_by:
        raise UserError(
            f"objective= would replace the loss that {components.objective_required_by} needs; "
            "give only one of them"
        )
    checkpoint_hook = CheckpointHook(run.checkpoint)
    hooks = {
        **components.hooks_before_validation,
        "validation": components.validation,
        **components.hooks_after_validation,
        **{f"user.{name}": hook for name, hook in user_hooks.items()},
        "log": JsonLogHook(run.log_path),
        "progress": ProgressBarHook(),
        "checkpoints": checkpoint_hook,  # last, so that it saves what all others did in the step
    }
    trainer = Trainer(
        components.model,
        objective or components.objective,
        components.batches,
        components.settings,
        hooks,
        started,
    )
    checkpoint_hook.resume(trainer)
    if components.validate_at_start and trainer.state.step == 0:
        components.model.eval()
        components.validation.record_best(trainer, components.validation.evaluate())
    with checkpoint_hook.save_on_signal():
        trainer.train()
    return trainer


def _name_user_hooks(hooks: UserHooks) -> dict[str, Hook]:
    """Return `hooks` by name. In a sequence, a hook is named by its index and its class."""
    if isinstance(hooks, Mapping):
        named_hooks = dict(hooks)
    elif isinstance(hooks, Sequence):
        named_hooks = {f"{i}.{type(hook).__name__}": hook for i, hook in enumerate(hooks)}
    else:
        raise UserError(f"hooks must be a list or a dict of Hook objects, not {hooks!r}")
    for hook in named_hooks.values():
        if not isinstance(hook, Hook):
            raise UserError(f"hooks must be instances of nmt_core.Hook, not {hook!r}")
    return named_hooks
