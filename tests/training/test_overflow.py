"""An update with a non-finite loss or gradient must change neither weights nor optimizer state."""

import copy
import math

import pytest
import torch
from torch import nn

from nmt_core.data.batching import TranslationBatchIterator
from nmt_core.data.indexed_dataset import IndexedDataset
from nmt_core.losses.cross_entropy import CrossEntropy
from nmt_core.settings.training import TrainingSettings
from nmt_core.training.optimizers import SGD, step_optimizer
from nmt_core.training.trainer import Trainer


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_update_is_skipped_after_overflow(tiny_model, optimizer, precision):
    loss_factors = iter([1, 1, math.inf, 1])

    def compute_loss(model, batch):
        return CrossEntropy()(model, batch) * next(loss_factors)

    def copy_state():
        optimizer_states = [each.state_dict()["state"] for each in trainer.optimizers]
        return copy.deepcopy([trainer.model.state_dict(), optimizer_states])

    sentences = IndexedDataset.from_lists([[5, 6, 7, 3], [8, 3]])
    settings = TrainingSettings(
        steps=100, warmup=0, weight_decay=0.1, optimiser=optimizer, precision=precision
    )
    batches = TranslationBatchIterator(sentences, sentences, 9, 9, seed=1)
    trainer = Trainer(tiny_model().float(), compute_loss, batches, settings)
    trainer.train_step()
    trainer.train_step()
    expected = copy_state()
    trainer.train_step()
    torch.testing.assert_close(copy_state(), expected, atol=0, rtol=0)
    trainer.train_step()
    assert not any(p.equal(expected[0][name]) for name, p in trainer.model.named_parameters())


@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
def test_sgd_equals_torch_sgd_bit_for_bit(weight_decay):
    torch.manual_seed(0)
    actual = nn.Parameter(torch.randn(13, 7))
    expected = nn.Parameter(actual.detach().clone())
    optimizer = SGD([actual], 0.3, weight_decay=weight_decay)
    reference = torch.optim.SGD([expected], 0.3, weight_decay=weight_decay)
    for _ in range(3):
        actual.grad = expected.grad = torch.randn_like(actual)
        step_optimizer(optimizer, 0.3, found_inf=torch.tensor(0.0))
        reference.step()
    assert actual.equal(expected)
