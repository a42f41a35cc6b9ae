import errno
import os
import shutil
import subprocess
import sys
import time
from itertools import count

import pytest
import torch
from filelock import FileLock

from nmt_core import Translator, UserError, load_corpus, score, train
from nmt_core.data.corpus import ParallelCorpus
from nmt_core.data.preprocessing import PreprocessedCorpus
from nmt_core.data.toy import corpus as toy
from nmt_core.training.hooks.reporting import ProgressBarHook
from nmt_core.training.run import Run

PAIRS = toy.pairs(30)
VALID = toy.pairs(2, "valid")
# An epoch is about four updates, and dropout is on.
TINY = {"src_lang": "en", "tgt_lang": "de", "width": 8, "feed_forward": 8, "encoder_layers": 1}
TINY |= {"decoder_layers": 1, "dropout": 0.2, "batch_tokens": 200, "device_tokens": 100}
TINY |= {"vocab_size": 600, "steps": 10, "valid_every": 5, "checkpoint_every": 4, "device": "cpu"}


def train_tiny(out, pairs=PAIRS, valid=VALID, **overrides):
    return train(pairs, valid, out=out, **TINY | overrides)


def load_run_state(directory):
    """Return the weights, log and model file of the run in `directory`, without timings."""
    run = Run(directory)
    state = torch.load(run.checkpoint, weights_only=True)
    log = [entry | {"seconds": 0} for entry in run.log()]
    weights = {name: tensor.tolist() for name, tensor in state["model"].items()}
    return weights, log, (directory / "model.safetensors").read_bytes()


def read_directory(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """An uninterrupted run with the settings `TINY`. Tests must not modify it."""
    return train_tiny(tmp_path_factory.mktemp("finished"))


@pytest.mark.parametrize("epochs", [1, 3])
def test_epochs_budget_trains_on_each_pair_that_many_times(tmp_path, epochs):
    run = train_tiny(tmp_path, steps=None, epochs=epochs, device_tokens=200)
    target_ids = run.translator().tokenizer.encode([de for _, de in PAIRS])
    target_token_count = sum(len(ids) + 1 for ids in target_ids)  # with EOS
    assert run.log()[-1]["tokens"] == epochs * target_token_count
    assert run.record["result"]["epochs"] == epochs
    assert run.record["settings"]["epochs"] is None  # so the settings can be given to train again


def test_fractional_epochs_with_gradient_accumulation_round_up_to_an_update(tmp_path):
    result = train_tiny(tmp_path, steps=None, epochs=2.5).record["result"]
    epochs_per_update = result["epochs"] / result["steps"]
    assert 2.5 <= result["epochs"] < 2.5 + epochs_per_update


def test_validation_bleu_matches_the_public_api(trained):
    sources, references = zip(*load_corpus("toy").valid, strict=True)
    expected = score(trained.translator().translate(sources, beam=1), references, "de")
    result = trained.record["result"]
    assert (result["bleu"], result["bleu_signature"]) == (expected.bleu, expected.bleu_signature)
    assert result["bleu"] == max(
        entry["valid"]["bleu"] for entry in trained.log() if "valid" in entry
    )


def test_model_loads_from_its_three_files_alone(trained, tmp_path):
    for name in ("config.json", "model.safetensors", "subwords.model"):
        shutil.copy(trained.directory / name, tmp_path)
    assert Translator.load(tmp_path)("A man sees a book.") == "Ein Mann sieht ein Buch."


def test_log_reports_leakage_dropped_pairs_and_settings(tmp_path, capsys):
    pairs = [*PAIRS, ("", "x"), ("a " * 300, "b " * 300), ("a", "b " * 20)]
    run = train_tiny(tmp_path, pairs, [*VALID, *PAIRS[:3]], steps=1, vocab_size=8000)
    vocab_size = len(run.translator().model.head.weight)
    log = capsys.readouterr().err
    assert "warning: 3 of 5 validation pairs also occur in the training data" in log
    assert "30 training pairs (dropped: 1 empty, 1 length ratio, 1 too long)" in log
    assert vocab_size < 8000
    assert f"{vocab_size:,} subwords" in log
    assert "width 8" in log


def test_held_out_pairs_are_excluded_from_training(tmp_path):
    pairs = toy.pairs(100) + toy.pairs(100, wording=1)
    data = PreprocessedCorpus.load(train_tiny(tmp_path, pairs, None, steps=1).state_directory)
    rows = data.source.pad_batch(torch.arange(len(data.source)).numpy()).tolist()
    trained_on = {data.tokenizer.decode(row) for row in rows}
    assert (len(data.valid), len(rows)) == (10, 190)
    assert trained_on == {en for en, _ in pairs} - {en for en, _ in data.valid}


def test_split_from_a_corpus_sample_has_no_leakage(tmp_path, monkeypatch, capsys):
    pairs = toy.pairs(300) + toy.pairs(300, wording=1)
    monkeypatch.setattr(ParallelCorpus, "sample_pairs", lambda self, *_: pairs[:100])
    data = PreprocessedCorpus.load(train_tiny(tmp_path, pairs, None, steps=1).state_directory)
    rows = data.source.pad_batch(torch.arange(len(data.source)).numpy()).tolist()
    trained_on = {data.tokenizer.decode(row) for row in rows}
    assert trained_on == {en for en, _ in pairs} - {en for en, _ in data.valid}
    assert f"{600 - 5 - len(rows)} like a held-out pair" in capsys.readouterr().err


def test_missing_bleu_tokenizer_fails_before_any_write(tmp_path, refused, monkeypatch):
    monkeypatch.setattr("sacrebleu.tokenizers.tokenizer_ja_mecab.MeCab", None)
    with refused("sacrebleu[ja]"):
        train_tiny(tmp_path / "out", tgt_lang="ja")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"pairs": PAIRS[1:]}, "the --train data differs"),
        ({"valid": None}, "the --valid data differs"),
        ({"vocab_size": 500}, "--vocab-size was 600, is now 500"),
        ({"seed": 2}, "--seed was not given, is now 2"),
        ({"steps": 20}, "--steps was 10"),
    ],
)
def test_directory_of_another_run_is_rejected_and_unchanged(
    tmp_path, refused, finished_run, overrides, message
):
    shutil.copytree(finished_run.directory, tmp_path, dirs_exist_ok=True)
    before = read_directory(tmp_path)
    with refused("holds another run", message):
        train_tiny(tmp_path, **overrides)
    train_tiny(tmp_path, checkpoint_every=3, seed=None)
    assert read_directory(tmp_path) == before


def test_unrelated_and_locked_directories_are_rejected(tmp_path, refused, file):
    notes = file("notes.txt", "unrelated")
    for out in (tmp_path, notes):
        with refused("not a run"):
            train_tiny(out)
    assert read_directory(tmp_path) == {notes: b"unrelated"}
    with FileLock(tmp_path / "busy" / "run.lock"), refused("another process"):
        train_tiny(tmp_path / "busy")


def test_unrelated_run_json_is_rejected_and_unchanged(tmp_path, refused, file):
    file("run.json", '{"unrelated": 1}')
    with refused("not a run"):
        train_tiny(tmp_path)
    assert list(read_directory(tmp_path).values()) == [b'{"unrelated": 1}']


def test_corrected_command_may_reuse_a_directory_without_a_checkpoint(tmp_path, refused):
    with refused("--vocab-size 10 is too small"):
        train_tiny(tmp_path, vocab_size=10)
    with refused("no training pairs are left", "too long"):
        train_tiny(tmp_path, max_length=3)
    assert train_tiny(tmp_path).record["result"]["steps"] == 10


def fill_disk_at(monkeypatch, write_number):
    """Make atomic write `write_number`, counting from 1, fail with ENOSPC."""
    calls = count(1)

    def fsync_or_fail(descriptor):
        if next(calls) == write_number:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync_or_fail)


def test_run_resumes_exactly_after_a_full_disk_at_any_write(tmp_path, monkeypatch, finished_run):
    expected = load_run_state(finished_run.directory)
    for write_number in count(1):
        out = tmp_path / str(write_number)
        fill_disk_at(monkeypatch, write_number)
        try:
            train_tiny(out)
        except UserError as error:
            assert f"cannot write {out}" in str(error) and "No space left" in str(error)
        else:
            break
        assert not list(out.rglob("*.partial"))
        assert load_run_state(train_tiny(out).directory) == expected
    assert write_number > 15


@pytest.fixture(scope="module")
def interrupted_directory(tmp_path_factory):
    """The directory of a run that was interrupted at step 7, with a checkpoint from step 4."""

    def interrupt_at_step_7(self, trainer):
        if trainer.state.step == 7:
            raise KeyboardInterrupt

    directory = tmp_path_factory.mktemp("interrupted")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ProgressBarHook, "on_step_end", interrupt_at_step_7)
        train_tiny(directory)
    return directory


@pytest.fixture
def interrupted(interrupted_directory, tmp_path):
    """A copy of the interrupted run, which a test may modify."""
    return Run(shutil.copytree(interrupted_directory, tmp_path / "run"))


@pytest.mark.parametrize("name", ["checkpoint.pt", "source.ids", "subwords.model"])
def test_a_truncated_file_is_named_on_resuming(interrupted, refused, name):
    os.truncate(interrupted.state_directory / name, 100)
    with refused(name):
        train_tiny(interrupted.directory)


def test_changed_tokenizer_is_rejected_on_resuming(interrupted, refused, subwords):
    (interrupted.state_directory / "subwords.model").write_bytes(subwords.model)
    with refused("subwords.model has changed"):
        train_tiny(interrupted.directory)


def test_memory_settings_may_change_on_resuming(interrupted, capsys):
    assert train_tiny(interrupted.directory, device_tokens=70).record["result"]["steps"] == 10
    assert "resuming after step 4" in capsys.readouterr().err


def build_command_line(file, out, **overrides):
    train_file = file("train.tsv", "".join(f"{en}\t{de}\n" for en, de in PAIRS))
    valid_file = file("valid.tsv", "".join(f"{en}\t{de}\n" for en, de in VALID))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (TINY | overrides).items()]
    return ["train", "--train", train_file, "--valid", valid_file, "--out", out, *flags]


def test_run_is_bit_identical_after_repeated_sigkill(tmp_path, file, nmt):
    overrides = {"steps": 150, "valid_every": 30, "checkpoint_every": 1}
    arguments = build_command_line(file, tmp_path / "killed", **overrides)
    run = Run(tmp_path / "killed")
    steps = []
    # Kill during preprocessing, then at times that fall anywhere in an update or a save.
    kill_points = [(run.directory / "run.json", 0)]
    kill_points += [(run.checkpoint, delay) for delay in (0, 0.07, 0.3)]
    for watched_file, delay in kill_points:
        last_mtime = watched_file.exists() and watched_file.stat().st_mtime_ns
        with subprocess.Popen([sys.executable, "-m", "nmt_core", *arguments]) as process:
            while not watched_file.exists() or watched_file.stat().st_mtime_ns == last_mtime:
                assert process.poll() is None
                time.sleep(0.002)
            time.sleep(delay)
            process.kill()
        if run.checkpoint.exists():
            steps.append(torch.load(run.checkpoint, weights_only=True)["trainer_state"]["step"])
    assert steps == sorted(set(steps))
    assert f"resuming after step {steps[-1]}" in nmt(*arguments).stderr.decode()
    assert load_run_state(run.directory) == load_run_state(
        train_tiny(tmp_path / "uninterrupted", **overrides).directory
    )


def test_file_size_limit_keeps_the_last_checkpoint(interrupted, file, nmt, finished_run):
    resource = pytest.importorskip("resource")
    before = interrupted.checkpoint.read_bytes()

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) - 999,) * 2)

    arguments = build_command_line(file, interrupted.directory)
    failed = nmt(*arguments, preexec_fn=limit_file_size)
    assert failed.returncode == 1
    assert f"error: cannot write {interrupted.checkpoint}" in failed.stderr.decode()
    assert interrupted.checkpoint.read_bytes() == before
    assert nmt(*arguments).returncode == 0  # six more steps, in a new process
    assert load_run_state(interrupted.directory) == load_run_state(finished_run.directory)


@pytest.mark.parametrize("preset", ["transformer", "luong", "recoversat"])
def test_recorded_settings_reproduce_the_run(tmp_path, preset):
    arguments = {"train": toy.pairs(20), "valid": toy.pairs(1, "valid"), "preset": preset}
    arguments |= {"src_lang": "en", "tgt_lang": "de"}
    first = train(out=tmp_path / "first", steps=2, width=8, **arguments)
    second = train(out=tmp_path / "second", **arguments | first.record["settings"])
    expected = (first.directory / "model.safetensors").read_bytes()
    assert (second.directory / "model.safetensors").read_bytes() == expected
