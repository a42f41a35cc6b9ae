"""Collective operations for data-parallel training. With one process, each is a no-op."""

import atexit
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nmt_core.errors import UserError
from nmt_core.log import log

LONG_TIMEOUT = timedelta(days=7)  # for waiting while the main process preprocesses a corpus


@dataclass(frozen=True)
class DistributedContext:
    """This process's `rank` among `world_size` processes.

    The methods that communicate are collective calls: every rank must make them, in the same order.
    """

    rank: int = 0
    world_size: int = 1

    @classmethod
    def init_distributed(cls, device: torch.device) -> Self:
        """Under torchrun, initialize the process group for `device`. Return the context.

        Ranks other than 0 then log only warnings and errors.
        """
        if dist.is_available() and dist.is_torchelastic_launched() and not dist.is_initialized():
            with _wrap_collective_errors():
                if device.type == "cuda":
                    torch.cuda.set_device(device)
                    dist.init_process_group("cpu:gloo,cuda:nccl")  # Python objects go through gloo
                else:
                    dist.init_process_group("gloo")
                _get_long_timeout_group(dist.group.WORLD)
            atexit.register(_destroy_process_groups, include_default_group=device.type != "cuda")
            if dist.get_rank() > 0:
                log.setLevel(logging.WARNING)
        return cls.get_current()

    @classmethod
    def get_current(cls) -> Self:
        """Return the context of the default process group, or of one process if there is none."""
        if dist.is_available() and dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size())
        return cls()

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, which alone logs and writes the run's files."""
        return self.rank == 0

    def all_gather_object[T](self, value: T, long_timeout: bool = False) -> list[T]:
        """Return every rank's `value`, in rank order, on every rank.

        With `long_timeout`, wait up to `LONG_TIMEOUT` instead of the backend's default.
        """
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            with _wrap_collective_errors():
                # Creating a group is itself collective, so do it at the first call of any kind.
                long_timeout_group = _get_long_timeout_group(dist.group.WORLD)
                dist.all_gather_object(values, value, long_timeout_group if long_timeout else None)
        return values

    def broadcast_object[T](self, value: T) -> T:
        """Return rank 0's `value` on every rank.

        Use it for decisions that depend on wall-clock time, which differs between ranks.
        """
        return self.all_gather_object(value)[0]

    def run_on_main_process[T](self, function: Callable[[], T]) -> T:
        """Wait for all ranks, call `function` on rank 0, and return its result on every rank.

        If `function` raises a `UserError`, every rank raises it.
        """
        if self.world_size == 1:
            return function()
        self.all_gather_object(None, long_timeout=True)  # a barrier
        outcome: Any = None
        if self.is_main_process:
            try:
                outcome = function()
            except UserError as error:
                outcome = error
        outcome = self.all_gather_object(outcome, long_timeout=True)[0]
        if isinstance(outcome, UserError):
            raise outcome
        return outcome

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over all ranks in place, and return it."""
        if self.world_size > 1:
            with _wrap_collective_errors():
                dist.all_reduce(tensor)
        return tensor

    def all_reduce_grads(self, parameters: Sequence[nn.Parameter]) -> None:
        """Sum the gradients of `parameters` over all ranks. A missing gradient counts as zeros."""
        if self.world_size == 1:
            return
        local_grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        flat_sum = self.all_reduce(torch.cat([grad.flatten() for grad in local_grads]))
        summed_grads = flat_sum.split([parameter.numel() for parameter in parameters])
        for parameter, grad in zip(parameters, summed_grads, strict=True):
            parameter.grad = grad.view_as(parameter)


@cache
def _get_long_timeout_group(default_group: Any) -> Any:
    """Return a gloo group of all ranks with `LONG_TIMEOUT`. `default_group` is the cache key."""
    return dist.new_group(backend="gloo", timeout=LONG_TIMEOUT)


def _destroy_process_groups(include_default_group: bool) -> None:
    """Stop gloo's threads before the interpreter exits; one that outlives it aborts the process.

    A default group that uses NCCL must be excluded: after a failure, destroying it can hang.
    """
    if dist.is_initialized():
        if include_default_group:
            dist.destroy_process_group()
        else:
            dist.destroy_process_group(_get_long_timeout_group(dist.group.WORLD))
    _get_long_timeout_group.cache_clear()  # a group's threads end with the last reference to it


@contextmanager
def _wrap_collective_errors() -> Iterator[None]:
    """Convert a backend's failure, such as the death of another rank, into a `UserError`."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        cause = " ".join(str(error).split())  # NCCL gives the cause in its last line
        raise UserError(
            f"communication between ranks failed; the same command resumes ({cause})"
        ) from error
