"""SGD, AdamW (Loshchilov and Hutter 2019), and Muon (Jordan et al. 2024) for the matrices."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from nmt_core.settings.training import TrainingSettings
from nmt_core.training.amp import get_default_precision


def orthogonalize_matrices(x: Tensor, steps: int = 4) -> Tensor:
    """Return the matrices `x` [N, rows, columns] with their singular values moved towards 1.

    Each of the `steps` is a Newton-Schulz iteration, x ← a x + b (x xᵀ) x + c (x xᵀ)² x, with
    Jordan et al.'s coefficients, which trade exactness for speed.
    """
    if x.size(1) > x.size(2):  # transpose, so that x xᵀ is the smaller Gram matrix
        return orthogonalize_matrices(x.mT, steps).mT
    if x.is_cuda and get_default_precision(x.device) == "bf16":
        x = x.bfloat16()
    a, b, c = 3.4445, -4.7750, 2.0315
    x = x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-7)
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class SGD(torch.optim.SGD):
    """θ ← θ - lr (gradient + weight_decay θ), unless `found_inf` is 1 (see `step_optimizer`)."""

    found_inf = torch.tensor(0.0)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            parameters = [p for p in group["params"] if p.grad is not None]
            if not parameters:
                continue
            gradients = [p.grad for p in parameters]
            updates = torch._foreach_add(gradients, parameters, alpha=group["weight_decay"])
            torch._foreach_mul_(updates, 1 - self.found_inf)
            torch._foreach_add_(parameters, updates, alpha=-group["lr"])


class Muon(torch.optim.Optimizer):
    """Nesterov momentum whose update is orthogonalized, so that no direction dominates it.

    The update is scaled by 0.2 √max(rows, columns), about the size of AdamW's (Liu et al. 2025),
    so that one learning rate serves both. Unlike `torch.optim.Muon` this avoids bf16 on hardware
    that lacks it, and batches all matrices of one shape.

    A step changes nothing while `found_inf` is 1 (see `step_optimizer`).
    """

    found_inf = torch.tensor(0.0)

    def __init__(
        self, matrices: Iterable[Tensor], lr: float, weight_decay: float, momentum: float = 0.9
    ) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            matrices_by_shape = defaultdict(list)
            for matrix in group["params"]:
                if matrix.grad is not None:
                    matrices_by_shape[matrix.shape].append(matrix)
            for shape, matrices in matrices_by_shape.items():
                enabled = (1 - self.found_inf).to(matrices[0])  # 0 if the step is skipped, else 1
                gradient_weight = enabled * (1 - group["momentum"])
                decay = enabled * (1 - group["lr"] * group["weight_decay"]) + (1 - enabled)
                directions = [
                    self._apply_momentum(matrix, group["momentum"], gradient_weight)
                    for matrix in matrices
                ]
                updates = orthogonalize_matrices(torch.stack(directions)).mul_(enabled)
                scaled_lr = group["lr"] * 0.2 * math.sqrt(max(shape))
                for matrix, update in zip(matrices, updates, strict=True):
                    matrix.mul_(decay).sub_(update, alpha=scaled_lr)

    def _apply_momentum(self, matrix: Any, momentum: float, gradient_weight: Tensor) -> Tensor:
        """Update the momentum buffer of `matrix`, and return its Nesterov direction."""
        state = self.state[matrix]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(matrix)
        state["momentum_buffer"].lerp_(matrix.grad, gradient_weight)
        return matrix.grad.lerp(state["momentum_buffer"], momentum)


def step_optimizer(optimizer: Any, learning_rate: float, found_inf: Tensor) -> None:
    """Take one step at `learning_rate`, or leave weights and state unchanged if `found_inf` is 1.

    Zeroing a non-finite gradient is not enough: momentum and weight decay would still move the
    weights. `found_inf` is the attribute through which `GradScaler` tells a fused optimizer to
    skip a step. It stays on the GPU, so the CPU does not wait for its value.
    """
    if found_inf.is_mps and found_inf.item():  # do not rely on MPS kernels to read the attribute
        return
    for group in optimizer.param_groups:
        group["lr"] = learning_rate
    optimizer.found_inf = found_inf
    optimizer.step()


def build_optimizers(model: nn.Module, settings: TrainingSettings) -> list[torch.optim.Optimizer]:
    """Return optimizers that together cover each trainable parameter of `model` once."""
    lr, weight_decay = settings.learning_rate, settings.weight_decay
    parameters = [p for p in model.parameters() if p.requires_grad]
    if settings.optimiser == "sgd":
        return [SGD(parameters, lr, weight_decay=weight_decay)]
    muon_matrices = _find_hidden_matrices(model) if settings.optimiser == "muon" else set()
    muon_parameters = [p for p in parameters if p in muon_matrices]
    adamw_parameters = [p for p in parameters if p not in muon_matrices]
    groups = [  # biases and norms have no weight decay
        {"params": [p for p in adamw_parameters if p.dim() > 1], "weight_decay": weight_decay},
        {"params": [p for p in adamw_parameters if p.dim() <= 1], "weight_decay": 0.0},
    ]
    adamw = torch.optim.AdamW(groups, lr=lr, betas=(0.9, 0.98), fused=True)
    if not muon_parameters:
        return [adamw]
    return [adamw, Muon(muon_parameters, lr, weight_decay)]


def _find_hidden_matrices(model: nn.Module) -> set[Tensor]:
    """Return the weight matrices of linear and recurrent layers, except tied embeddings."""
    matrices: set[Tensor] = set()
    embeddings: set[Tensor] = set()
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.RNNBase | nn.RNNCellBase):
            matrices.update(p for p in module.parameters(recurse=False) if p.dim() == 2)
        elif isinstance(module, nn.Embedding):
            embeddings.add(module.weight)
    return matrices - embeddings
