import pytest
import torch

from nmt_core import Translator, export, plan_system, score, train, translate_file
from nmt_core.data.preprocessing import PreprocessedCorpus
from nmt_core.data.toy import corpus as toy
from nmt_core.settings.presets import PARALLEL_DECODING_PRESETS
from nmt_core.training.hooks.checkpoint import CheckpointHook

PAIRS, VALID = toy.pairs(1000), toy.pairs(40, "valid")
SOURCES = [source for source, _ in VALID]


@pytest.fixture(scope="module")
def student(trained, tmp_path_factory):
    directory = tmp_path_factory.mktemp("students")

    def train_student(preset):
        options = {"steps": 150, "valid_every": 150, "dropout": 0.0, "preset": preset}
        options |= {"segments": 3} if preset == "recoversat" else {}
        return train(PAIRS, VALID, teacher=trained.directory, out=directory / preset, **options)

    return train_student


@pytest.mark.parametrize("preset", PARALLEL_DECODING_PRESETS)
def test_a_student_learns_its_teachers_translations_in_fewer_steps(student, trained, preset):
    run, teacher = student(preset), trained.translator()
    assert PreprocessedCorpus.load(run.state_directory).distilled
    translator = Translator.load(run.directory)
    assert score(translator.translate(SOURCES), teacher.translate(SOURCES)).chrf > 50
    assert sum(translator.steps(SOURCES)) < 0.7 * sum(teacher.steps(SOURCES, beam=1))
    assert translator.translate(["", SOURCES[0], " "])[::2] == ["", ""]


def test_steps_are_counted(student, trained):
    line, teacher, recoversat = SOURCES[0], trained.translator(), student("recoversat").translator()
    (ids,) = teacher.tokenizer.encode([teacher(line, beam=1)])
    assert teacher.steps([line, "", f"{line} {line}"], beam=1) == [
        len(ids) + 1,
        0,
        2 * len(ids) + 2,
    ]
    assert student("nat").translator().steps([line]) == [1]
    assert student("cmlm").translator().steps([line], passes=7) == [7]
    assert recoversat.steps([line]) == [max(map(len, recoversat.segments(line)))]


def test_a_trained_model_deletes_a_forced_repetition(student):
    recoversat = student("recoversat").translator()
    cases = [recoversat.segments(line, {1: recoversat(line).split()[0]}) for line in SOURCES]
    assert sum(case[1][-1] == "<delete>" for case in cases) > 0.7 * len(cases)


@pytest.mark.parametrize("noisy", [False, True])
def test_rescoring_selects_the_candidate_with_highest_teacher_score(
    student, trained, file, tmp_path, noisy
):
    nat, teacher, search = student("nat"), trained.translator(), {"beam": 5, "noisy": noisy}
    expected = []
    for line, entries in zip(SOURCES, nat.translator().nbest(SOURCES, 5, **search), strict=True):
        texts = [entry.text for entry in entries]
        means = [log_prob / n for log_prob, n in teacher.score([line] * len(texts), texts)]
        expected.append(texts[means.index(max(means))])
    lines = file("in", "\n".join(SOURCES))
    out = translate_file(
        nat.directory, lines, tmp_path / "out", rescore=trained.directory, **search
    )
    assert out.read_text().splitlines() == expected != nat.translator().translate(SOURCES, **search)


@pytest.mark.parametrize(("inherit", "same"), [("all", 3), ("encoder", 2), ("off", 0)])
def test_inherit_selects_the_copied_weights(trained, tmp_path, inherit, same):
    shape = {"width": 64, "feed_forward": 128} if inherit == "off" else {}
    options = {"steps": 1, "learning_rate": 1e-12, "inherit": inherit, "distil": "off", **shape}
    run = train(
        VALID, VALID[:1], preset="recoversat", teacher=trained.directory, out=tmp_path, **options
    )
    student_weights, teacher_weights = (
        model_run.translator().model.state_dict() for model_run in (run, trained)
    )
    names = (
        "head.weight",
        "encoder.1.feed_forward.fc1.weight",
        "decoder.0.cross_attention.q_proj.weight",
    )
    assert [torch.allclose(student_weights[n], teacher_weights[n]) for n in names] == [
        n < same for n in range(3)
    ]
    assert not PreprocessedCorpus.load(run.state_directory).distilled


def test_student_with_separate_vocabulary_inherits_nothing(trained, tmp_path):
    options = {"preset": "nat", "vocab_size": 400, "width": 16, "steps": 1}
    run = train(VALID, VALID[:1], teacher=trained.directory, out=tmp_path, **options)
    assert run.record["settings"]["inherit"] == "off"


@pytest.mark.parametrize("preset", ["cmlm", "recoversat"])
def test_a_run_resumes_exactly(tmp_path, monkeypatch, preset):
    def train_weights(out):
        options = {"steps": 8, "width": 16, "checkpoint_every": 1, "valid_every": 8}
        train(VALID, VALID[:1], preset=preset, src_lang="en", tgt_lang="de", out=out, **options)
        return (out / "model.safetensors").read_bytes()

    def save_and_interrupt(self, trainer, on_step_end=CheckpointHook.on_step_end):
        on_step_end(self, trainer)
        if trainer.state.step == 5:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CheckpointHook, "on_step_end", save_and_interrupt)
        train_weights(tmp_path / "interrupted")
    assert train_weights(tmp_path / "interrupted") == train_weights(tmp_path / "uninterrupted")


def test_unsupported_features_are_refused(student, trained, tmp_path, refused):
    nat, sat, line, out = student("nat"), student("sat"), SOURCES[0], tmp_path / "out"
    student_options = {
        "train": VALID,
        "valid": VALID[:1],
        "steps": 1,
        "out": out,
        "teacher": trained.directory,
    }
    rescored = Translator.load(nat.directory, rescore=trained.directory)
    for message, call in {
        "scoring a given translation": lambda: nat.translator().score([line], [line]),
        "word alignment": lambda: sat.translator().attention(line),
        "sampling (--sample": lambda: sat.translator()(line, sample=True),
        "not go with sampling": lambda: rescored(line, sample=True),
        "ensembling requires": lambda: Translator.load([trained.directory, nat.directory]),
        "scoring candidates": lambda: Translator.load(trained.directory, rescore=nat.directory),
        "exporting to CTranslate2": lambda: export(sat.directory, out),
        "building a system": lambda: plan_system(
            train=VALID, src_lang="en", tgt_lang="de", preset="nat"
        ),
        "(--passes) requires": lambda: nat.translator()(line, passes=2),
        "(--noisy) requires": lambda: trained.translator()(line, noisy=True),
        "requires a RecoverSAT": lambda: sat.translator().segments(line),
        "from 0 to 2": lambda: student("recoversat").translator().segments(line, {3: "a"}),
        "--width must be 64, not 32": lambda: train(preset="nat", width=32, **student_options),
        "--distil word": lambda: train(preset="cmlm", distil="word", **student_options),
        "--inherit": lambda: train(inherit="encoder", **student_options),
        "at most 1": lambda: train(preset="recoversat", repeat_rate=1.5, **student_options),
        "has no --segments": lambda: train(preset="sat", segments=2, **student_options),
    }.items():
        with refused(message):
            call()
    assert not out.exists()
