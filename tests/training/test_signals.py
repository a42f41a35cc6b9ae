"""SIGINT (Ctrl-C) and SIGTERM during training."""

import math
import signal

import pytest
import torch

from nmt_core.cli.main import main
from nmt_core.data.batching import TranslationBatchIterator
from nmt_core.data.indexed_dataset import IndexedDataset
from nmt_core.data.toy import corpus as toy
from nmt_core.losses.cross_entropy import CrossEntropy
from nmt_core.settings.training import TrainingSettings
from nmt_core.training.hooks.checkpoint import CheckpointHook
from nmt_core.training.run import Run
from nmt_core.training.trainer import Trainer


@pytest.fixture(autouse=True)
def default_sigint_handler():
    """SIGINT is ignored if pytest runs as a background job."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.fixture
def run_training(tiny_model, tmp_path):
    """Train for 6 steps, resuming from tmp_path/`name`, and raise `signals` in step 3."""

    def train_with_signals(name, signals=(), overflow_step=None):
        def compute_loss(model, batch):
            step = trainer.state.step
            if step == 3:
                for number in signals:
                    signal.raise_signal(number)
            return CrossEntropy()(model, batch) * (math.inf if step == overflow_step else 1)

        sentences = IndexedDataset.from_lists([[5, 6, 7, 3], [8, 3]])
        batches = TranslationBatchIterator(sentences, sentences, 4, 4, seed=1)
        checkpoints = CheckpointHook(tmp_path / name)
        settings = TrainingSettings(steps=6)
        trainer = Trainer(tiny_model(), compute_loss, batches, settings, {"c": checkpoints})
        checkpoints.resume(trainer)
        with checkpoints.save_on_signal():
            trainer.train()
        return trainer.model.state_dict()

    return train_with_signals


def read_step(path):
    return torch.load(path, weights_only=True)["trainer_state"]["step"]


@pytest.mark.parametrize(
    ("number", "exception"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_signal_saves_checkpoint_that_resumes_exactly(run_training, tmp_path, number, exception):
    with pytest.raises(exception):
        run_training("interrupted", [number])
    assert read_step(tmp_path / "interrupted") == 3
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    torch.testing.assert_close(
        run_training("interrupted"), run_training("uninterrupted"), atol=0, rtol=0
    )


def test_second_sigint_exits_without_saving(run_training, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_training("checkpoint", [signal.SIGINT, signal.SIGINT])
    assert not (tmp_path / "checkpoint").exists()


def test_sigint_during_overflow_saves_next_finite_update(run_training, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_training("checkpoint", [signal.SIGINT], overflow_step=3)
    assert read_step(tmp_path / "checkpoint") == 4


def test_sigint_after_last_update_is_raised(tmp_path):
    with pytest.raises(KeyboardInterrupt), CheckpointHook(tmp_path / "c").save_on_signal():
        signal.raise_signal(signal.SIGINT)


def test_ignored_sigint_stays_ignored(run_training, tmp_path):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    run_training("checkpoint", [signal.SIGINT])
    assert read_step(tmp_path / "checkpoint") == 6


def test_train_command_saves_and_returns_130_on_sigint(file, tmp_path, monkeypatch):
    train_step = Trainer.train_step

    def train_step_with_sigint(trainer):
        if trainer.state.step == 1:
            signal.raise_signal(signal.SIGINT)
        train_step(trainer)

    monkeypatch.setattr(Trainer, "train_step", train_step_with_sigint)
    corpus = file("train.tsv", "".join(f"{en}\t{de}\n" for en, de in toy.pairs(60)))
    options = ["--steps", "50", "--width", "8", "--device", "cpu", "--subword-type", "bpe"]
    options += ["--src-lang", "en", "--tgt-lang", "de"]
    assert main(["train", "--train", str(corpus), "--out", str(tmp_path / "run"), *options]) == 130
    assert read_step(Run(tmp_path / "run").checkpoint) == 2
