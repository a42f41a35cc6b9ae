import copy
import json
import math
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from nmt_core.data.batching import TranslationBatch, TranslationBatchIterator
from nmt_core.data.indexed_dataset import IndexedDataset
from nmt_core.losses.cross_entropy import CrossEntropy
from nmt_core.settings.training import TrainingSettings
from nmt_core.training import budget
from nmt_core.training.hooks.checkpoint import CheckpointHook
from nmt_core.training.hooks.reporting import JsonLogHook
from nmt_core.training.hooks.validation import ValidationHook
from nmt_core.training.trainer import Trainer


def test_gradient_accumulation_matches_one_large_batch(tiny_model):
    sentences = IndexedDataset.from_lists([[5, 3], [*range(4, 20), 6, 7, 8, 3]])  # 2 and 20 tokens

    def build_batch(*rows):
        return TranslationBatch.collate(*[sentences.pad_batch(np.array(rows))] * 2)

    model = tiny_model()
    full_batch = build_batch(0, 1)
    logits = model(full_batch.source, full_batch.decoder_input_ids) @ model.head.weight.T
    labels = torch.from_numpy(sentences.pad_batch(np.array([0, 1])))
    mean = nn.functional.cross_entropy(logits.mT, labels, ignore_index=0, label_smoothing=0.1)
    expected = torch.autograd.grad(mean, list(model.parameters()))

    trainer = Trainer(model, CrossEntropy(0.1), None, TrainingSettings(steps=1))
    for micro_batches in ([full_batch], [build_batch(0), build_batch(1)]):
        loss, tokens = trainer.accumulate_gradients(micro_batches)
        assert (loss.item(), tokens) == (pytest.approx(mean.item()), 22)
        torch.testing.assert_close(tuple(p.grad for p in model.parameters()), expected)


@dataclass
class RegressionData:
    """Both the batch and the batch iterator of a regression task, y = 2x."""

    epochs: float = 0
    tokens: int = 8

    def next_update(self, rank, world_size):
        return [self]

    def to(self, device):
        return torch.linspace(-1, 1, 8)[:, None]

    def state_dict(self):
        return {}

    def load_state_dict(self, state): ...


def squared_error(model, x):
    return (model(x) - 2 * x).square().sum()


def build_regression_trainer(objective=squared_error, hooks=None, **settings):
    torch.manual_seed(0)
    settings = {"optimiser": "adamw", "learning_rate": 0.1, "warmup": 0} | settings
    return Trainer(
        nn.Linear(1, 1), objective, RegressionData(), TrainingSettings(**settings), hooks
    )


def test_trainer_fits_any_model_to_teacher():
    teacher = nn.Linear(1, 1).requires_grad_(False)
    trainer = build_regression_trainer(
        lambda model, x: (model(x) - teacher(x)).square().sum(), steps=200
    )
    trainer.train()
    torch.testing.assert_close(trainer.model.state_dict(), teacher.state_dict(), atol=0.01, rtol=0)


@pytest.mark.parametrize("clip", [0.0, 0.01])
def test_gradient_norm_is_clipped(clip):
    trainer = build_regression_trainer(steps=1, clip=clip)
    trainer.train()
    norm = torch.cat([p.grad.flatten() for p in trainer.parameters]).norm()
    assert trainer.last_metrics.grad_norm > 1
    assert norm.item() == pytest.approx(clip or trainer.last_metrics.grad_norm.item(), rel=1e-4)


def test_early_stopping_restores_best_weights_and_tie_counts_as_best():
    scores = iter([1, 3, 2, 3, 2, 1, 9])
    weights = []

    def evaluate_model():
        assert not trainer.model.training
        weights.append(copy.deepcopy(trainer.model.state_dict()))
        return {"bleu": next(scores)}

    validation = ValidationHook(evaluate_model, "bleu")
    trainer = build_regression_trainer(
        hooks={"v": validation}, steps=100, valid_every=2, patience=2
    )
    trainer.train()
    assert (trainer.state.step, validation.best) == (12, {"bleu": 3, "step": 8})
    torch.testing.assert_close(trainer.model.state_dict(), weights[3])


def build_nan_objective(steps):
    calls = iter(range(1, 999))
    return lambda model, x: squared_error(model, x) * (math.nan if next(calls) in steps else 1)


def test_single_nonfinite_update_is_skipped(tmp_path):
    trainer = build_regression_trainer(
        build_nan_objective({20}), {"log": JsonLogHook(tmp_path / "log")}, steps=200
    )
    trainer.train()
    assert trainer.model.weight.item() == pytest.approx(2, abs=0.02)
    assert "NaN" not in (tmp_path / "log").read_text()


@pytest.mark.parametrize("steps", [8, 100])
def test_divergence_raises_and_keeps_last_finite_checkpoint(tmp_path, refused, steps):
    hooks = {"checkpoints": CheckpointHook(tmp_path / "c.pt")}
    with refused("diverged", "steps (5 to ", "precision=fp32", "--learning-rate below 0.1"):
        build_regression_trainer(
            build_nan_objective(range(5, 999)), hooks, steps=steps, checkpoint_every=1
        ).train()
    state = torch.load(tmp_path / "c.pt", weights_only=True)
    assert state["trainer_state"]["step"] == 4
    assert state["model"]["weight"].isfinite().all()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_gradient_under_autocast_matches_fp32(tiny_model, precision):
    sentences = IndexedDataset.from_lists([[5, 6, 7, 3], [8, 3]])

    def compute_gradient(precision):
        model = tiny_model().float()
        batches = TranslationBatchIterator(sentences, sentences, 9, 9, seed=1)
        settings = TrainingSettings(steps=1, clip=0, precision=precision)
        Trainer(model, CrossEntropy(0.1), batches, settings).train()
        return torch.cat([p.grad.flatten() for p in model.parameters()])

    assert (
        0
        < (compute_gradient(precision) - compute_gradient("fp32")).norm()
        < 0.1 * compute_gradient("fp32").norm()
    )


def test_fp16_loss_scale_falls_until_gradients_fit_and_is_saved():
    def compute_scaled_loss(model, x):
        return 300 * squared_error(model, x)

    trainer = build_regression_trainer(compute_scaled_loss, steps=200, precision="fp16")
    resumed = build_regression_trainer(compute_scaled_loss, steps=200, precision="fp16")
    trainer.train()
    resumed.load_state_dict(trainer.state_dict())
    assert trainer.model.weight.item() == pytest.approx(2, abs=0.02)
    assert resumed.precision.loss_scale == trainer.precision.loss_scale < 512


def test_train_step_never_synchronizes_with_device(tiny_model):
    """On a GPU, reading the value of a tensor blocks the CPU."""

    class ForbidSynchronization(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert not any(name in str(function) for name in ("_local_scalar", "nonzero"))
            return function(*args, **kwargs or {})

    sentences = IndexedDataset.from_lists([[5, 6, 7, 3], [8, 3]])
    batches = TranslationBatchIterator(sentences, sentences, 9, 4, 1)
    settings = TrainingSettings(steps=2)
    trainer = Trainer(tiny_model(), CrossEntropy(), batches, settings)
    with ForbidSynchronization():
        trainer.train_step()
    assert trainer.last_metrics.grad_norm > 0


def test_oom_error_names_setting(refused):
    def raise_oom(model, x):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with refused("--device-tokens"):
        build_regression_trainer(raise_oom, steps=1).train()


def test_minutes_include_preparation_validation_and_resumed_time(monkeypatch, tmp_path):
    now = [0.0]
    monkeypatch.setattr(budget.time, "monotonic", lambda: now[0])

    def add_duration(seconds, function):
        def call_with_delay(*arguments):
            now[0] += seconds
            return function(*arguments)

        return call_with_delay

    def start_process():
        hooks = {
            "v": ValidationHook(add_duration(4, lambda: {"x": 0}), "x"),
            "c": CheckpointHook(tmp_path / "c"),
        }
        trainer = build_regression_trainer(add_duration(1, squared_error), hooks, minutes=5)
        now[0] += 10
        hooks["c"].resume(trainer)
        return trainer

    def crash_after_100_seconds(model, x):
        if now[0] >= 100:
            raise InterruptedError
        return add_duration(1, squared_error)(model, x)

    first = start_process()
    first.objective = crash_after_100_seconds
    with pytest.raises(InterruptedError):
        first.train()
    saved_seconds = torch.load(tmp_path / "c")["seconds"]
    assert 100 - 20 <= saved_seconds <= 100  # by default a kill costs at most 20 seconds

    now[0] = 5000
    second = start_process()
    second.train()
    assert 298 <= saved_seconds + now[0] - 5000 <= 300
    assert second.last_metrics.lr < 0.02 * 0.1


@pytest.mark.parametrize(("duration", "expected_count"), [(1, 20), (10, 8)])
def test_frequent_validations_use_at_most_quarter_of_minutes(monkeypatch, duration, expected_count):
    now = [0.0]
    durations = []
    monkeypatch.setattr(budget.time, "monotonic", lambda: now[0])

    def compute_loss(model, x):
        now[0] += 1
        return squared_error(model, x)

    def evaluate_model():
        now[0] += duration
        durations.append(duration)
        return {"x": 0}

    build_regression_trainer(
        compute_loss,
        {"v": ValidationHook(evaluate_model, "x", validation_count=20, final_validation_count=2)},
        minutes=5,
    ).train()
    assert len(durations) == expected_count
    assert sum(durations[:-1]) <= 300 / 4  # the last is at the end, and is never left out
    assert 298 <= now[0] + duration <= 300


def test_random_state_differs_between_steps_and_micro_batches(tiny_model):
    sentences = IndexedDataset.from_lists([[5, 6, 3]] * 4)
    random_values = []

    def compute_loss(model, batch):
        random_values.append(torch.rand(()).item())
        return CrossEntropy()(model, batch)

    batches = TranslationBatchIterator(sentences, sentences, 6, 3, seed=1)
    Trainer(tiny_model(), compute_loss, batches, TrainingSettings(steps=3)).train()
    assert len(set(random_values)) == 6


def test_two_ranks_match_one_process(tmp_path, trained):
    """See distributed_worker.py for what each rank does."""
    command = [
        sys.executable,
        Path(__file__).with_name("distributed_worker.py"),
        tmp_path,
        trained.directory,
    ]
    processes = [subprocess.Popen([*command, str(rank)]) for rank in range(2)]
    try:
        assert [process.wait(timeout=120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    for rank in range(2):
        result = json.loads((tmp_path / f"{rank}.json").read_text())
        assert result["max_weight_error"] < 1e-9
        assert result["scores"] == result["expected_scores"]
