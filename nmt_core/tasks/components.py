"""The model, criterion and batches of a subword model, built from its settings and its data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nmt_core.data.batching import TranslationBatch, TranslationBatchIterator
from nmt_core.data.indexed_dataset import IndexedDataset
from nmt_core.devices import wrap_oom_error
from nmt_core.losses.cross_entropy import CrossEntropy, Objective, SampledCrossEntropy
from nmt_core.models.base import SequenceModel
from nmt_core.models.registry import build_model
from nmt_core.settings.training import RunSettings
from nmt_core.training.memory import enable_activation_checkpointing


@dataclass(frozen=True)
class ModelLoss:
    """The default objective: the model's own `compute_loss`, given the run's `criterion`."""

    criterion: Objective

    def __call__(self, model: SequenceModel, batch: TranslationBatch) -> Tensor:
        """Return the loss of `model`, summed over the tokens of `batch`."""
        return model.compute_loss(batch, self.criterion)


def build_training_components(
    settings: RunSettings,
    source: IndexedDataset,
    target: IndexedDataset,
    vocab_size: int,
    device: torch.device,
    init: SequenceModel | None = None,
    teacher_weights: Mapping[str, Tensor] | None = None,
) -> tuple[Any, CrossEntropy, TranslationBatchIterator]:
    """Return a run's model, criterion and batches. Every rank gets the same initial weights.

    Args:
        settings: The run's settings.
        source: The training sources.
        target: The training targets. Tokens that occur in none are masked in the output layer.
        vocab_size: The size of the tokenizer's vocabulary.
        device: Where the model is placed.
        init: A model to fine-tune. The new one may have more modules, such as an adapter.
        teacher_weights: Weights to start from, wherever the model has a tensor of the same name.
    """
    training = settings.training
    torch.manual_seed(training.seed)
    with wrap_oom_error("--width, --feed-forward or the number of layers"):
        model = build_model(settings.model, vocab_size).to(device)
    if training.checkpoint_activations:
        enable_activation_checkpointing(model)

    token_counts = torch.from_numpy(target.count_tokens(vocab_size)).to(device)
    target_vocab_mask = token_counts > 0
    if init:
        model.load_state_dict(model.state_dict() | init.state_dict())
        target_vocab_mask[model.head.active_token_ids] = True
    if teacher_weights:
        weights = model.state_dict()
        model.load_state_dict({name: teacher_weights.get(name, weights[name]) for name in weights})
    for token_id in model.extra_output_token_ids:
        target_vocab_mask[token_id] = True
    model.head.restrict_vocabulary(target_vocab_mask)

    criterion = CrossEntropy(training.label_smoothing)
    if training.softmax_sample:
        token_counts = token_counts.maximum(target_vocab_mask)  # every active token can be sampled
        criterion = SampledCrossEntropy(
            training.label_smoothing, token_counts, training.softmax_sample
        )
    batches = TranslationBatchIterator(
        source, target, training.batch_tokens, training.device_tokens, training.seed, model.collate
    )
    return model, criterion, batches
