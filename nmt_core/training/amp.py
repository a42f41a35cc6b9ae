"""Mixed precision (Micikevicius et al. 2018): loss scaling, clipping and overflow detection.

All state stays on the device, because reading a value would synchronize the CPU with the GPU.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nmt_core.errors import UserError

MAX_NONFINITE_STEPS = 10  # consecutive updates with a NaN or infinite loss or gradient
INITIAL_LOSS_SCALE = 1024.0
LOSS_SCALE_DOUBLING_STEPS = 1000
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def get_default_precision(device: torch.device) -> str:
    """Return "bf16" if `device` is a GPU that supports it, "fp16" on older ones, else "fp32"."""
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"


class MixedPrecision:
    """Runs the forward pass in the precision `name`, while the weights stay in fp32.

    Small gradients underflow in fp16, so there the loss is multiplied by `loss_scale`. It halves
    whenever the gradient overflows, and otherwise doubles over 1,000 updates.
    """

    def __init__(self, name: str, device: torch.device) -> None:
        self.name = name if name in DTYPES else get_default_precision(device)
        self.device = device
        self.dtype = DTYPES[self.name]
        loss_scale = INITIAL_LOSS_SCALE if self.dtype == torch.float16 else 1.0
        self.loss_scale = torch.tensor(loss_scale, device=device)
        self.nonfinite_step_count = torch.tensor(0, device=device)  # consecutive updates

    @property
    def found_inf(self) -> Tensor:
        """1.0 if the last loss or gradient was NaN or infinite, else 0.0, as in `GradScaler`."""
        return (self.nonfinite_step_count > 0).float()

    def autocast(self) -> torch.autocast:
        """Return the context manager for the forward pass."""
        enabled = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if enabled else None, enabled)

    def unscale_and_clip_grad_norm(
        self, parameters: Sequence[nn.Parameter], loss: Tensor, max_norm: float
    ) -> Tensor:
        """Unscale the gradients of `parameters` and clip their norm to `max_norm`, unless it is 0.

        If the norm or `loss` is not finite, zero the gradients. Return the norm before clipping.
        """
        grads = [p.grad for p in parameters if p.grad is not None]
        grad_norm = nn.utils.get_total_norm(grads) / self.loss_scale
        is_finite = (loss + grad_norm).isfinite()
        clip_factor = ((max_norm or torch.inf) / (grad_norm + 1e-6)).clamp(max=1)
        torch._foreach_mul_(grads, (clip_factor / self.loss_scale).where(is_finite, 0))
        for grad in grads:
            grad.nan_to_num_(0)
        self.nonfinite_step_count = (self.nonfinite_step_count + 1).where(~is_finite, 0)
        if self.dtype == torch.float16:
            growth_factor = 2 ** (1 / LOSS_SCALE_DOUBLING_STEPS)
            self.loss_scale = self.loss_scale * torch.where(is_finite, growth_factor, 0.5)
        return grad_norm

    def raise_if_diverged(self, step: int, max_steps: int, learning_rate: float) -> None:
        """Raise `UserError` if over `max_steps` consecutive updates up to `step` were not finite.

        `learning_rate` is the run's setting, for the message.
        """
        step_count = int(self.nonfinite_step_count)
        if step_count > max_steps:
            raise UserError(
                f"training diverged: loss or grad_norm was NaN or infinite for {step_count} "
                f"consecutive steps ({step - step_count + 1} to {step}, precision={self.name}). "
                "The last finite checkpoint is unchanged. "
                f"Rerun with --learning-rate below {learning_rate:g} and a new --out directory"
            )

    def state_dict(self) -> dict[str, Any]:
        """Return the loss scale, and the dtype that it applies to."""
        return {"dtype": str(self.dtype), "loss_scale": self.loss_scale}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the loss scale, unless the run has moved to a device with another dtype."""
        if state["dtype"] == str(self.dtype):
            self.loss_scale = state["loss_scale"].to(self.device)
