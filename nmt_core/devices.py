"""Selecting and describing the device to run on."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import torch

from nmt_core.errors import UserError
from nmt_core.log import log
from nmt_core.settings.cost import GPUS, Gpu, find_gpu_name

# From the allocators of a GPU, of the CPU on Linux and macOS, and of the CPU on Windows.
OOM_MESSAGES = ("out of memory", "can't allocate memory", "not enough memory")


def select_device(name: str | torch.device | None = None) -> torch.device:
    """Return the device `name`, or else the best usable one: CUDA, Apple's MPS, then the CPU.

    Under torchrun, "cuda" means the GPU whose index is LOCAL_RANK.
    """
    if str(name) == "cpu":
        return torch.device("cpu")
    errors = _check_devices()
    usable = [device for device, error in errors.items() if error is None]
    if name is None or name == "auto":
        name = "cuda" if usable[0].startswith("cuda") else usable[0]
        if name != "cuda" and "cuda:0" in errors:
            _warn_once(f"using {name} instead of cuda:0: {errors['cuda:0']}")
    if str(name) == "cuda":
        usable_gpus = [device for device in usable if device.startswith("cuda")]
        if "LOCAL_RANK" in os.environ or not usable_gpus:
            name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
        else:
            name = usable_gpus[0]
    if str(name) not in usable:
        cause = errors.get(str(name)) or f"this machine has {', '.join(usable)}"
        raise UserError(f"--device {name} is not available; {cause}")
    return torch.device(name)


def _check_devices() -> dict[str, str | None]:
    """Map each installed device, best first, to the reason why it is unusable, or to None."""
    errors = {f"cuda:{index}": _check_gpu(index) for index in range(torch.cuda.device_count())}
    if torch.backends.mps.is_available():
        is_distributed = int(os.environ.get("WORLD_SIZE", 1)) > 1
        errors["mps"] = (
            "gloo cannot all-reduce MPS tensors across ranks" if is_distributed else None
        )
    return errors | {"cpu": None}


def _check_gpu(index: int) -> str | None:
    """Return the reason why this build of torch cannot run on GPU `index`, or None."""
    if not torch.cuda.is_available():  # device_count() also counts GPUs whose driver is too old
        return (
            f"torch cannot initialize CUDA {torch.version.cuda}; update the NVIDIA driver, "
            "or install a torch build for an older CUDA version"
        )
    architectures = torch.cuda.get_arch_list()
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures))
    if not targets:  # ROCm names its architectures differently
        return None
    capability = torch.cuda.get_device_capability(index)
    for kind, major, minor in targets:
        # Machine code (sm) runs within one major version; PTX (compute) on every later GPU.
        is_new_enough = capability >= (int(major), int(minor))
        if is_new_enough and (kind == "compute" or capability[0] == int(major)):
            return None
    return (
        f"{torch.cuda.get_device_name(index)} is sm_{capability[0]}{capability[1]}, but torch "
        f"was built for {', '.join(architectures)}; install a torch build that supports it"
    )


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


def get_gpu_spec(device: torch.device) -> Gpu | None:
    """Return the entry of `GPUS` for `device`, with the memory size that the device reports.

    The result is None for the CPU, for MPS and for a GPU that is not in the table.
    """
    name = find_gpu_name(describe_device(device))
    if name is None:
        return None
    total_bytes = torch.cuda.get_device_properties(device).total_memory
    return replace(GPUS[name], gigabytes=total_bytes // 10**9)


@contextmanager
def wrap_oom_error(setting: str) -> Iterator[None]:
    """Convert an out-of-memory error on any device into a `UserError` that names `setting`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError) or any(text in str(error) for text in OOM_MESSAGES):
            raise UserError(f"out of memory; lower {setting}") from error
        raise


def estimate_flops_per_second(device: torch.device) -> float:
    """Return a rough training throughput for the type of `device`. It only sizes the model."""
    if device.type == "cpu":
        return 5e10 * torch.get_num_threads() ** 0.8
    return 2e13 if device.type == "cuda" else 1e12


def get_peak_memory_gb(device: torch.device) -> float | None:
    """Return this process's peak tensor memory on `device`, or None unless it is CUDA."""
    return torch.cuda.max_memory_allocated(device) / 1e9 if device.type == "cuda" else None


def describe_device(device: torch.device) -> str:
    """Return the name of `device` for logs and records."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU with {torch.get_num_threads()} threads" if device.type == "cpu" else "Apple GPU"
