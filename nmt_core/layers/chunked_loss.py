"""Losses over the vocabulary that never hold the [N, V] logits of a whole batch in memory."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, label_smoothing: float
) -> Tensor:
    """Return the summed cross-entropy of softmax(W h + b), with `label_smoothing`.

    The shapes are `hidden` [N, D], `weight` [V, D], `bias` [V] and `targets` [N].
    """
    if hidden.device.type == "cpu" and not torch.is_autocast_enabled("cpu"):
        return _ChunkedCrossEntropy.apply(hidden, weight, bias, targets, label_smoothing)
    logits = nn.functional.linear(hidden, weight, bias)
    return nn.functional.cross_entropy(
        logits, targets, reduction="sum", label_smoothing=label_smoothing
    )


class _ChunkedCrossEntropy(torch.autograd.Function):
    """The output projection fused with its loss, in chunks whose logits fit in the CPU's cache.

    For the prediction p and the smoothed label q, the gradient with respect to the logits is
    p - q. So each chunk's gradients are known as soon as p is. The terms in q need no [N, V]
    array, and are added at the end.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, eps: float
    ) -> Tensor:
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight)
        grad_bias = torch.zeros_like(bias)
        log_normalizer = hidden.new_zeros(())
        chunk_size = max(128, 2**20 // len(weight))
        for h, grad_h in zip(hidden.split(chunk_size), grad_hidden.split(chunk_size), strict=True):
            logits = torch.addmm(bias, h, weight.T)
            max_logits = logits.amax(dim=1)
            p = torch.softmax(logits, dim=1, out=logits)
            log_normalizer += (max_logits - p.amax(dim=1).log()).sum()
            torch.mm(p, weight, out=grad_h)
            grad_weight.addmm_(p.T, h)
            if bias.requires_grad:
                grad_bias += p.sum(dim=0)

        expected_weight = (1 - eps) * weight[targets] + eps * weight.mean(dim=0)  # q W, [N, D]
        grad_hidden -= expected_weight
        grad_weight.index_add_(0, targets, hidden, alpha=eps - 1)
        grad_weight -= eps / len(weight) * hidden.sum(dim=0)
        grad_bias -= (1 - eps) * targets.bincount(minlength=len(bias)).to(bias.dtype)
        ctx.save_for_backward(grad_hidden, grad_weight, grad_bias - eps * len(hidden) / len(bias))
        expected_bias = (1 - eps) * bias[targets] + eps * bias.mean()  # q b, [N]
        return log_normalizer - (expected_weight * hidden).sum() - expected_bias.sum()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight, grad_bias = (grad_output * grad for grad in ctx.saved_tensors)
        return grad_hidden, grad_weight, grad_bias, None, None


def compute_chunked_loss(
    compute_chunk_loss: Callable[..., Tensor], weight: Tensor, *inputs: Tensor
) -> Tensor:
    """Return Σ compute_chunk_loss(rows, weight, *inputs) over slices `rows` of the N positions.

    Each chunk is backpropagated immediately, so its logits are freed before the next. A chunk is
    at most a quarter of the batch, and on a CPU its logits fit in the cache. `weight` is [V, D].
    `inputs[0]` is [N, D], or [N, K, D] for K softmaxes at each position.
    """
    if torch.compiler.is_compiling():  # as a decorator, this would add a second to every start
        return torch.compiler.disable(compute_chunked_loss)(compute_chunk_loss, weight, *inputs)
    position_count, softmax_count = len(inputs[0]), inputs[0].shape[1:-1].numel()
    max_logit_rows = max(64, (2**26 if weight.is_cuda else 2**20) // len(weight))
    chunk_size = min(math.ceil(position_count / 4), math.ceil(max_logit_rows / softmax_count))
    tensors = (weight, *inputs)
    leaves: Any = [tensor.detach().requires_grad_() for tensor in tensors]
    loss: Any = 0
    with torch.enable_grad():
        for start in range(0, position_count, chunk_size):
            chunk_loss = compute_chunk_loss(slice(start, start + chunk_size), *leaves)
            chunk_loss.backward()
            loss = loss + chunk_loss.detach()
    # Each surrogate has the value 0, and passes a leaf's accumulated gradient on to its tensor.
    surrogates = [
        ((tensor - tensor.detach()) * leaf.grad).sum()
        for tensor, leaf in zip(tensors, leaves, strict=True)
    ]
    return loss + sum(surrogates)
