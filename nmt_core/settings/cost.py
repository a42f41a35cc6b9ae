"""The specifications of GPUs, and the assumptions of a cost estimate."""

import re
from dataclasses import dataclass

from nmt_core.errors import UserError, make_unknown_name_error
from nmt_core.settings.base import Settings, setting


@dataclass(frozen=True)
class Gpu:
    """The peak throughput, memory, power and price of one GPU."""

    teraflops: float  # peak for 16-bit matrix products, without sparsity
    fp32_teraflops: float  # peak for fp32 matrix products, which decoding uses
    gigabytes: int  # memory of the largest variant; `devices.get_gpu_spec` queries the device
    watts: int  # maximum power consumption
    usd_per_hour: float  # our rounded estimate; the V100's is a sixteenth of a DGX-2's 60 USD


GPUS = {
    "t4": Gpu(65, 8.1, 16, 70, 0.5),
    "l4": Gpu(121, 30.3, 24, 72, 0.8),
    "v100": Gpu(125, 15.7, 32, 300, 3.75),
    "a100": Gpu(312, 19.5, 80, 400, 2.0),
    "h100": Gpu(989, 67, 80, 700, 3.0),
    "h200": Gpu(989, 67, 141, 700, 4.0),
}


def find_gpu_name(description: str) -> str | None:
    """Return the key of `GPUS` in a `description` such as "Tesla V100-SXM2-32GB", or None."""
    for word in re.findall(r"\w+", description.lower()):
        if word in GPUS:
            return word
    return None


@dataclass(frozen=True)
class CostSettings(Settings):
    """Cost estimation"""

    gpu: str | None = setting(None, f"{', '.join(GPUS)}; or here, this machine (default: h100)")
    gpus: int = setting(1, "number of data-parallel devices (world size)", minimum=1)
    models: int = setting(1, "number of such models to train", minimum=1)
    utilisation: float = setting(
        0.3, "model FLOPs utilization (MFU): the fraction of the GPU's peak", minimum=0.001
    )
    usd_per_gpu_hour: float | None = setting(None, "price of one device (default: by --gpu)")
    watts: float | None = setting(None, "power consumption of one device (default: by --gpu)")
    gpu_days: float | None = setting(None, "known training time of one model; no FLOPs are counted")
    calibrate: bool = setting(False, "measure the throughput on this machine, not assume it")
    pairs: int | None = setting(None, "number of training pairs, if no corpus is given", minimum=1)
    length: float | None = setting(
        None,
        "mean sentence length in tokens (default: estimated)",
        minimum=1,
        exclusive_maximum=4097,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gpu and self.gpu.lower() not in (*GPUS, "here"):
            raise make_unknown_name_error("GPU", self.gpu, (*GPUS, "here"))
        if self.utilisation > 1:
            raise UserError(f"--utilisation must be at most 1, not {self.utilisation}")
        if self.calibrate and self.gpu not in (None, "here"):
            raise UserError(f"--calibrate measures this machine; remove --gpu {self.gpu}")
        if self.calibrate and self.gpu_days is not None:
            raise UserError(f"--calibrate measures this machine; remove --gpu-days {self.gpu_days}")
