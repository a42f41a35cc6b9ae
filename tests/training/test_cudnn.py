"""cuDNN's handling of RNN weights, mocked on the CPU."""

import copy

import pytest
import torch
from torch import nn

from nmt_core.data.batching import TranslationBatchIterator
from nmt_core.data.indexed_dataset import IndexedDataset
from nmt_core.inference.lm_evaluation import compute_log_probs
from nmt_core.losses.cross_entropy import CrossEntropy
from nmt_core.losses.distillation import Teacher
from nmt_core.models.word_model import WordLanguageModel
from nmt_core.settings.training import TrainingSettings
from nmt_core.settings.word_lm import EvaluationSettings, WordLMSettings
from nmt_core.training.hooks.averaging import EMAHook
from nmt_core.training.trainer import Trainer


@pytest.fixture
def flattened_modules(monkeypatch):
    """Make `flatten_parameters` move the weights as on a GPU. Return the list of its calls."""
    modules = []

    @torch.no_grad()
    def flatten_parameters(module):
        modules.append(module)
        for weight in module._flat_weights:
            if weight.is_leaf:
                weight.data = weight.clone()

    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", flatten_parameters)
    return modules


def test_moving_average_follows_weights_that_cudnn_moves(tiny_model, flattened_modules):
    model = tiny_model(family="luong", weight_dropout=0.3)
    ema = EMAHook(model, decay=0.75)
    expected = copy.deepcopy(model.state_dict())
    sentences = IndexedDataset.from_lists([[5, 6, 7, 3], [8, 3]])
    batches = TranslationBatchIterator(sentences, sentences, 9, 9, seed=1)
    trainer = Trainer(model.train(), CrossEntropy(), batches, TrainingSettings(steps=9, warmup=0))
    flattened_modules.clear()
    for _ in range(3):
        trainer.train_step()
        ema.on_step_end(trainer)
        expected = {k: 0.75 * expected[k] + 0.25 * v for k, v in model.state_dict().items()}
    assert flattened_modules
    torch.testing.assert_close(ema.weights, expected)


def test_teacher_flattens_copied_rnns(tiny_model, flattened_modules):
    model = copy.deepcopy(tiny_model(family="luong"))
    flattened_modules.clear()
    Teacher(model, weight=1.0)
    expected = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
    assert expected and flattened_modules == expected


@pytest.mark.parametrize("options", [{"dynamic": True}, {"samples": 2}], ids=str)
def test_log_probs_flattens_copied_rnns(flattened_modules, options):
    model = WordLanguageModel(WordLMSettings(width=8), 10).eval()
    grad_mean_squares = {name: torch.ones_like(p) for name, p in model.named_parameters()}
    flattened_modules.clear()
    compute_log_probs(
        model, grad_mean_squares, torch.arange(10)[None], EvaluationSettings(**options)
    )
    assert len(flattened_modules) == sum(isinstance(m, nn.RNNBase) for m in model.modules()) > 0
