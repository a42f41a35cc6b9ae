"""Estimating the memory that training needs, and reducing it by activation checkpointing."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nmt_core.data.batching import TranslationBatch
from nmt_core.data.tokenizer import EOS
from nmt_core.layers.recurrent import RNNEncoderLayer
from nmt_core.layers.transformer import DecoderLayer, EncoderLayer
from nmt_core.losses.cross_entropy import run_teacher_forcing
from nmt_core.models.base import SequenceModel
from nmt_core.settings.training import TrainingSettings

FP32_BYTES = 4


def enable_activation_checkpointing(model: nn.Module) -> None:
    """Make each layer of `model` save only its input, and recompute the rest (Chen et al. 2016)."""
    for layer in model.modules():
        if isinstance(layer, EncoderLayer | DecoderLayer | RNNEncoderLayer):
            layer.forward = partial(_checkpointed_forward, layer)  # type: ignore[method-assign]


def _checkpointed_forward(layer: nn.Module, *inputs: Any) -> Any:
    forward = partial(type(layer).forward, layer)
    return checkpoint(forward, *inputs, use_reentrant=False) if layer.training else forward(*inputs)


def measure_activation_bytes(model: SequenceModel, length: int) -> float:
    """Return the bytes per token that `model` saves for backward, on pairs of `length` tokens."""
    saved_tensors: dict[int, Tensor] = {}  # by storage, so that views count once

    def record_tensor(tensor: Tensor) -> Tensor:
        saved_tensors[id(tensor.untyped_storage())] = tensor
        return tensor

    ids = np.full((2, length), EOS)
    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        run_teacher_forcing(model, TranslationBatch.collate(ids, ids).to(model.head.weight.device))
    parameter_storage_ids = {id(p.untyped_storage()) for p in model.parameters()}
    activation_bytes = sum(
        tensor.untyped_storage().nbytes()
        for storage_id, tensor in saved_tensors.items()
        if storage_id not in parameter_storage_ids
    )
    return activation_bytes / ids.size


def estimate_training_bytes(
    model: SequenceModel,
    settings: TrainingSettings,
    length: int,
    world_size: int,
    passes: int = 1,
    frozen: Sequence[nn.Module] = (),
) -> dict[str, float]:
    """Return the bytes needed on each device, by purpose, counting everything as fp32.

    Args:
        model: The model to train.
        settings: The run's settings, for the batch size.
        length: The tokens in a sentence.
        world_size: The number of devices.
        passes: The forward passes of `model` on each batch.
        frozen: Models that are held but not trained: teachers and moving averages.
    """
    weight_bytes = _count_parameter_bytes(model)
    frozen_bytes = sum(map(_count_parameter_bytes, frozen))
    token_count = min(settings.device_tokens, settings.batch_tokens / world_size)
    return {
        "weights": 2 * weight_bytes + frozen_bytes,  # the current ones and the best so far
        "gradients": weight_bytes * (2 if world_size > 1 else 1),  # all-reduce needs a flat copy
        "optimiser": 2 * weight_bytes,  # Adam's two moments; or Muon's one, and its workspace
        "activations": passes * token_count * measure_activation_bytes(model, length),
        # The logits, their softmax and its gradient.
        "logits": token_count * 3 * FP32_BYTES * len(model.head.weight),
    }


def _count_parameter_bytes(model: nn.Module) -> int:
    return FP32_BYTES * sum(parameter.numel() for parameter in model.parameters())
