"""Dropout (Srivastava et al. 2014) and its variants, with masks that a CPU samples quickly."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


class Dropout(nn.Module):
    """In training, zero each value with probability `p` and scale the others by 1 / (1 - p)."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p

    @property
    def active(self) -> bool:
        """Whether `forward` changes its input."""
        return self.training and self.p > 0

    def forward(self, x: Tensor) -> Tensor:
        """Return `x`, of any shape, with a new mask applied."""
        if not self.active:
            return x
        if x.device.type == "cpu":
            return x * sample_cpu_dropout_mask(x.shape, self.p).to(x.dtype)
        return nn.functional.dropout(x, self.p)


class LockedDropout(Dropout):
    """Variational dropout: one mask for all time steps (Gal and Ghahramani 2016)."""

    def forward(self, x: Tensor) -> Tensor:
        """Return `x` [B, T, D] times a new mask [B, 1, D]."""
        if not self.active:
            return x
        return x * super().forward(torch.ones_like(x[:, :1]))


class DropConnect(Dropout):
    """Dropout on the hidden-to-hidden weights of RNNs (Wan et al. 2013; Merity et al. 2018).

    One mask serves a whole call, so the recurrence is an ordinary one, and torch's fused kernel
    can run it.
    """

    def call_with_dropped_weights(self, module: nn.Module, *inputs: Any) -> Any:
        """Return `module(*inputs)`, computed with masked copies of its recurrent weights."""
        if not self.active:
            return module(*inputs)
        recurrent_weights = {w for layer in module.modules() for w in get_recurrent_weights(layer)}
        masked_weights = {
            name: self(weight)
            for name, weight in module.named_parameters()
            if weight in recurrent_weights
        }
        return torch.func.functional_call(module, masked_weights, inputs)


def get_recurrent_weights(module: nn.Module) -> list[Tensor]:
    """Return the hidden-to-hidden matrices of `module` itself; none if it is not recurrent.

    A cell that is not torch's lists them in its attribute `recurrent_weights`.
    """
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        parameters = module.named_parameters(recurse=False)
        return [weight for name, weight in parameters if name.startswith("weight_hh")]
    return getattr(module, "recurrent_weights", [])


def sample_cpu_dropout_mask(shape: torch.Size, p: float) -> Tensor:
    """Return independent samples of `shape`: 0 with probability `p`, otherwise 1 / (1 - p).

    torch's CPU generator makes one value at a time. Splitting each of NumPy's random 64-bit words
    into four is several times faster, and rounds `p` to a multiple of 1/65,536. The seed comes
    from torch, so `torch.manual_seed` determines the mask.
    """
    size = shape.numel()
    random_words = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(size // 4 + 1)
    is_kept = random_words.view(np.uint16)[:size] >= min(round(p * 2**16), 2**16 - 1)
    return torch.from_numpy(is_kept.astype(np.float32)).view(shape).mul_(1 / (1 - p))
