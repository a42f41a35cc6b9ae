"""`train(objective=, hooks=)`, with the example of docs/extending.md."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

from nmt_core import Hook, train
from nmt_core.data.batching import TranslationBatch
from nmt_core.data.toy import corpus as toy

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/focal_loss.py"))
compute_focal_loss = EXAMPLE["compute_focal_loss"]
MaxGradNormHook = EXAMPLE["MaxGradNormHook"]

OPTIONS = {"train": toy.pairs(30), "valid": toy.pairs(2, "valid"), "vocab_size": 600}
OPTIONS |= {"src_lang": "en", "tgt_lang": "de", "width": 8, "batch_tokens": 200}
OPTIONS |= {"steps": 6, "valid_every": 3, "checkpoint_every": 1, "device": "cpu"}


class RecordingHook(Hook):
    def __init__(self, interrupt_at=None):
        self.interrupt_at = interrupt_at
        self.grad_norms = []

    def on_step_end(self, trainer):
        if trainer.state.step == self.interrupt_at:
            raise KeyboardInterrupt
        self.grad_norms.append(float(trainer.last_metrics.grad_norm))


def read_weights(run):
    return (run.directory / "model.safetensors").read_bytes()


def test_focal_loss_matches_its_formula(tiny_model):
    model = tiny_model()
    batch = TranslationBatch.collate(np.array([[5, 6, 3]]), np.array([[8, 9, 3]]))
    probs = model.head(model(batch.source, batch.decoder_input_ids))[0, range(3), [8, 9, 3]].exp()
    expected = -((1 - probs) ** 2 * probs.log()).sum()
    loss = compute_focal_loss(model, batch)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        torch.autograd.grad(loss, model.head.weight),
        torch.autograd.grad(expected, model.head.weight),
    )


def test_objective_replaces_the_loss(tmp_path):
    def compute_zero_loss(model, batch):
        return 0 * model.score_targets(batch).sum()

    run = train(out=tmp_path, objective=compute_zero_loss, **OPTIONS)
    assert {entry["loss"] for entry in run.log()} == {0}
    assert [entry["step"] for entry in run.log() if "valid" in entry] == [3, 6]


def test_hook_logs_and_resumes_with_its_state(tmp_path):
    def train_with_hooks(name, recorder):
        hooks = [MaxGradNormHook(), recorder]
        return train(out=tmp_path / name, objective=compute_focal_loss, hooks=hooks, **OPTIONS)

    recorder = RecordingHook()
    uninterrupted = train_with_hooks("uninterrupted", recorder)
    with pytest.raises(KeyboardInterrupt):
        train_with_hooks("resumed", RecordingHook(interrupt_at=6))
    resumed = train_with_hooks("resumed", RecordingHook())
    assert read_weights(resumed) == read_weights(uninterrupted)
    assert resumed.log()[-1]["max_grad_norm"] == max(recorder.grad_norms) > recorder.grad_norms[-1]


def test_resuming_without_the_objective_is_refused(tmp_path, refused):
    train(out=tmp_path, objective=compute_focal_loss, **OPTIONS)
    with refused("objective"):
        train(out=tmp_path, **OPTIONS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"objective": "focal"}, "objective must be a function"),
        ({"hooks": [print]}, "Hook"),
        ({"objective": compute_focal_loss, "consistency": 1.0}, "--consistency"),
    ],
)
def test_invalid_arguments_are_refused(tmp_path, refused, arguments, message):
    with refused(message):
        train(out=tmp_path / "run", **OPTIONS | arguments)
