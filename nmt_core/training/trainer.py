"""The training loop.

It knows nothing about translation. A technique supplies a model, an objective, a batch iterator
or a hook; it never adds a flag here.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor, nn

from nmt_core.data.checkpointable import Checkpointable
from nmt_core.devices import wrap_oom_error
from nmt_core.distributed import DistributedContext
from nmt_core.errors import reject_renamed_methods
from nmt_core.losses.cross_entropy import Objective
from nmt_core.settings.training import TrainingSettings
from nmt_core.training.amp import MAX_NONFINITE_STEPS, MixedPrecision
from nmt_core.training.budget import Budget
from nmt_core.training.lr_schedules import get_lr_multiplier
from nmt_core.training.optimizers import build_optimizers, step_optimizer

_RENAMED_HOOK_METHODS = {
    "before_training": "on_train_begin",
    "after_update": "on_step_end",
    "after_training": "on_train_end",
    "after_saving": "on_save",
}


class Batch(Protocol):
    """One micro-batch: the input of one forward and backward pass."""

    @property
    def tokens(self) -> int:
        """The number of predictions that the objective sums over."""

    def to(self, device: torch.device) -> Self:
        """Return this batch on `device`."""


class BatchIterator(Protocol):
    """An endless sequence of updates, whose position can be saved and restored."""

    @property
    def epochs(self) -> float:
        """The number of epochs so far, with the fraction of the current one."""

    def next_update(self, rank: int, world_size: int) -> Sequence[Batch]:
        """Return the micro-batches of `rank` for the next update. There may be none."""

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the data."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from the position `state`, which `state_dict` returned."""


class Hook(Checkpointable):
    """A training callback. Subclass it, and override the methods that you need.

    Hooks run in the order given, on every rank. To keep state when a run resumes, name its
    attributes in the class attribute `state_keys`, or override `state_dict` and `load_state_dict`.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        reject_renamed_methods(cls, _RENAMED_HOOK_METHODS)

    def on_train_begin(self, trainer: "Trainer") -> None:
        """Run before this process's first update, and after any checkpoint has been loaded.

        Args:
            trainer: The running loop. `trainer.state.step` is 0 unless the run is resuming.
        """

    def rate(self, trainer: "Trainer", rate: float) -> float:
        """Return the learning rate of the current update. By default it is `rate`.

        This runs after the gradients have been clipped, and before the optimizer step.

        Args:
            trainer: The running loop. `trainer.state.step` is the current update, from 1.
            rate: The schedule's learning rate, as adjusted by the hooks before this one.
        """
        return rate

    def on_step_end(self, trainer: "Trainer") -> None:
        """Run after each update.

        Args:
            trainer: The running loop. `trainer.last_metrics` has the update's `loss`, `lr` and
                `grad_norm`, and entries added to its `extra_metrics` go to log.jsonl. Setting
                `trainer.state.stopped` on every rank ends training.
        """

    def on_train_end(self, trainer: "Trainer") -> None:
        """Run after the last update. It is not called if training is interrupted.

        Args:
            trainer: The finished loop. After the validation hook, `trainer.model` holds the
                best weights.
        """

    def on_save(self) -> None:
        """Run on rank 0 once a checkpoint holds this hook's state, and again on resuming."""


@dataclass
class TrainerState:
    """The progress of a run."""

    step: int = 0
    progress: float = 0.0  # the fraction of the budget that has been used
    tokens: int = 0
    stopped: bool = False  # a hook sets this to end the run early


@dataclass
class StepMetrics:
    """The metrics of one update. Reading a tensor synchronizes with the GPU, so do it rarely."""

    loss: Tensor  # per token
    tokens: int
    lr: float
    grad_norm: Tensor  # before clipping
    extra_metrics: dict[str, Any] = field(default_factory=dict)  # added by hooks, for the log


class Trainer:
    """Minimizes `objective(model, batch)` over `batches` until the budget in `settings` ends.

    A budget in minutes counts from `started`, a `time.monotonic`; by default, from now.
    """

    last_metrics: StepMetrics

    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        batches: BatchIterator,
        settings: TrainingSettings,
        hooks: Mapping[str, Hook] | None = None,
        started: float | None = None,
    ) -> None:
        self.model = model
        self.objective = torch.compile(objective, dynamic=True) if settings.compile else objective
        self.batches = batches
        self.settings = settings
        self.hooks = dict(hooks or {})
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self.device = self.parameters[0].device
        self.optimizers = build_optimizers(model, settings)
        self.distributed = DistributedContext.get_current()
        self.budget = Budget(settings, started, self.distributed.world_size)
        self.precision = MixedPrecision(settings.precision, self.device)
        self.state = TrainerState()

    @property
    def done(self) -> bool:
        """Whether the budget has been used, or a hook has stopped training."""
        return self.state.progress >= 1 or self.state.stopped

    @property
    def last_step_finite(self) -> bool:
        """Whether the last loss and gradient were finite. No checkpoint is saved otherwise."""
        return not self.precision.nonfinite_step_count

    def train(self) -> None:
        """Run updates, and the hooks after each, until training is `done`."""
        for hook in self.hooks.values():
            hook.on_train_begin(self)
        self.model.train()
        self.budget.start_clock()
        while not self.done:
            with wrap_oom_error("--device-tokens"):
                self.train_step()
            self._check_divergence()
            for hook in self.hooks.values():
                hook.on_step_end(self)
        for hook in self.hooks.values():
            hook.on_train_end(self)

    def train_step(self) -> None:
        """Make one update: compute the gradient, clip it, and step the optimizers."""
        settings, state = self.settings, self.state
        state.step += 1
        micro_batches = self.batches.next_update(self.distributed.rank, self.distributed.world_size)
        loss, token_count = self.accumulate_gradients(micro_batches)
        grad_norm = self.precision.unscale_and_clip_grad_norm(self.parameters, loss, settings.clip)

        lr = settings.learning_rate
        lr *= get_lr_multiplier(settings.schedule, state.step, settings.warmup, state.progress)
        for hook in self.hooks.values():
            lr = hook.rate(self, lr)
        for optimizer in self.optimizers:
            step_optimizer(optimizer, lr, self.precision.found_inf)

        state.tokens += token_count
        progress = self.budget.update_progress(state.step, state.progress)
        state.progress = self.distributed.broadcast_object(progress)  # the ranks' clocks differ
        self.last_metrics = StepMetrics(loss, token_count, lr, grad_norm)

    def accumulate_gradients(self, micro_batches: Sequence[Batch]) -> tuple[Tensor, int]:
        """Set the gradients to those of the update's mean loss. Return it and the token count.

        The mean is over the non-padding tokens of the `micro_batches` of all ranks, so it does
        not depend on how an update is divided among them.
        """
        distributed = self.distributed
        local_token_count = sum(batch.tokens for batch in micro_batches)
        token_count = sum(distributed.all_gather_object(local_token_count))
        total_loss = torch.zeros((), device=self.device)
        for parameter in self.parameters:
            parameter.grad = None
        for index, batch in enumerate(micro_batches):
            self._seed_micro_batch(index * distributed.world_size + distributed.rank)
            with self.precision.autocast():
                loss = self.objective(self.model, batch.to(self.device)) / max(token_count, 1)
            (loss * self.precision.loss_scale).backward()
            total_loss += loss.detach()
        distributed.all_reduce_grads([p for p in self.parameters if p.requires_grad])
        return distributed.all_reduce(total_loss), token_count

    def _seed_micro_batch(self, index: int) -> None:
        """Seed torch from the run's seed, the step and the micro-batch's `index` in the update.

        A checkpoint therefore needs no generator state, and neither hooks nor the world size can
        change the dropout masks.
        """
        entropy = np.random.SeedSequence([self.settings.seed, self.state.step, index])
        torch.manual_seed(int(entropy.generate_state(1, np.uint64)[0]))

    def _check_divergence(self) -> None:
        """Raise `UserError` if training has diverged. This synchronizes, so it is periodic."""
        if self.done or self.state.step % MAX_NONFINITE_STEPS == 0:
            max_steps = 1 if self.done else MAX_NONFINITE_STEPS
            self.precision.raise_if_diverged(
                self.state.step, max_steps, self.settings.learning_rate
            )

    def state_dict(self) -> dict[str, Any]:
        """Return all that resuming needs, as tensors and built-in types."""
        return {
            "model": self.model.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "batches": self.batches.state_dict(),
            "precision": self.precision.state_dict(),
            "trainer_state": asdict(self.state),
            "seconds": self.budget.seconds,
            "device_seconds": self.budget.device_seconds,
            "hooks": {name: hook.state_dict() for name, hook in self.hooks.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from `state`, which `state_dict` returned."""
        self.model.load_state_dict(state["model"])
        for optimizer, optimizer_state in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer_state)
        self.batches.load_state_dict(state["batches"])
        self.precision.load_state_dict(state["precision"])
        self.state = TrainerState(**state["trainer_state"])
        self.budget.resumed_seconds = state["seconds"]
        self.budget.resumed_device_seconds = state["device_seconds"]
        for name, hook in self.hooks.items():
            hook.load_state_dict(state["hooks"][name])
