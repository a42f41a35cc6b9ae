"""Averaging and online distillation, through whole runs whose validation scores are scripted."""

import pytest
import torch
from torch.testing import assert_close

from nmt_core import Translator, average, checkpoints, train
from nmt_core.data.toy import corpus as toy
from nmt_core.models.averaging import average_state_dicts
from nmt_core.models.serialization import ModelBundle
from nmt_core.training.hooks.odc import OnlineDistillationHook
from nmt_core.training.trainer import Trainer

PAIRS, VALID = toy.pairs(30), toy.pairs(2, "valid")
TINY = {"src_lang": "en", "tgt_lang": "de", "width": 8, "encoder_layers": 1, "decoder_layers": 1}
TINY |= {"dropout": 0.2, "batch_tokens": 200, "vocab_size": 600, "device": "cpu", "warmup": 1}
SCORES = [10, 12, 11, 11.5, 12, 9]


def assert_identical(a, b):
    assert_close(a, b, atol=0, rtol=0)


def load_weights(directory):
    return ModelBundle.load(directory).model.state_dict()


def clone_weights(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def average_weights(models):
    return {name: torch.stack([model[name] for model in models]).mean(0) for name in models[0]}


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """Trains, with one of `scores` after every two updates. It may be stopped before an update.

    `history` holds the weights before the first update and after each; `teachers`, ODC's.
    """
    train_step, on_step_end = Trainer.train_step, OnlineDistillationHook.on_step_end

    def train_scripted(name="run", scores=SCORES, stop_at=None, average_bleu=99, **settings):
        train_scripted.history, train_scripted.teachers, last_step, validated_steps = (
            [],
            [],
            [0],
            set(),
        )

        def record_step(trainer):
            if trainer.state.step + 1 == stop_at:
                raise KeyboardInterrupt
            train_scripted.history = train_scripted.history or [clone_weights(trainer.model)]
            train_step(trainer)
            train_scripted.history.append(clone_weights(trainer.model))
            last_step[0] = trainer.state.step

        def record_teacher(hook, trainer):
            on_step_end(hook, trainer)
            train_scripted.teachers.append(clone_weights(hook.teacher.model))

        def get_scripted_scores(*_):
            if last_step[0] in validated_steps:  # the average is validated after the last update
                return {"bleu": average_bleu, "chrf": 0.0}
            validated_steps.add(last_step[0])
            return {"bleu": scores[last_step[0] // 2 - 1], "chrf": 0.0}

        monkeypatch.setattr(Trainer, "train_step", record_step)
        monkeypatch.setattr(OnlineDistillationHook, "on_step_end", record_teacher)
        monkeypatch.setattr("nmt_core.tasks.translation.validate_translator", get_scripted_scores)
        settings = TINY | {"steps": 2 * len(scores), "valid_every": 2} | settings
        return train(PAIRS, VALID, out=tmp_path / name, **settings)

    return train_scripted


@pytest.mark.parametrize(
    ("patience", "warmup", "expected"), [(1, 0, "FFTTFT"), (2, 0, "FFFTFF"), (1, 99, "FFFFFF")]
)
def test_odc_activation_and_teacher_selection(scripted, patience, warmup, expected):
    run = scripted(odc="plain", odc_patience=patience, odc_warmup=warmup)
    assert "".join("FT"[e["distilling"]] for e in run.log()) == expected
    assert run.record["result"]["odc_share"] == expected[:-1].count("T") / 6
    for step, source in enumerate([1, 1, 2, 2, 2, 2, 2, 2, 5, 5, 5], start=2):
        assert_identical(scripted.teachers[step - 1], scripted.history[2 * source])


@pytest.mark.parametrize("family", ["transformer", "rnn-fixed", "bahdanau", "luong", "deeplau"])
def test_odc_changes_nothing_until_a_score_falls(scripted, family):
    scripted("plain", [1, 2, 3, 2, 1], preset=family)
    baseline = scripted.history
    scripted("odc", [1, 2, 3, 2, 1], preset=family, odc="ema", odc_warmup=0)
    assert_identical(scripted.history[:9], baseline[:9])
    assert not scripted.history[9]["head.weight"].equal(baseline[9]["head.weight"])


def test_ema_matches_its_closed_form_as_teacher_and_final_model(scripted):
    run = scripted(odc="ema", odc_warmup=0, average="ema", ema_decay=0.8, device_tokens=50)

    def compute_ema(n):
        coefficients = [0.8**n] + [0.2 * 0.8 ** (n - i) for i in range(1, n + 1)]
        terms = list(zip(coefficients, scripted.history, strict=False))
        return {name: sum(s * w[name] for s, w in terms) for name in scripted.history[0]}

    assert_close(
        scripted.teachers[8], compute_ema(4)
    )  # frozen since the best, not the live average
    assert_close(scripted.teachers[9], compute_ema(10))
    assert_close(load_weights(run.directory), compute_ema(12))


def test_the_best_k_teacher_waits_for_k_checkpoints(scripted):
    scripted(odc="best-k", keep=3)
    assert_identical(scripted.teachers[3], scripted.history[4])
    assert_close(
        scripted.teachers[9], average_weights([scripted.history[step] for step in (4, 8, 10)])
    )


@pytest.mark.parametrize(("which", "steps"), [("last", (10, 12)), ("best", (4, 10))])
def test_averaging_during_training_equals_averaging_afterwards(scripted, tmp_path, which, steps):
    run = scripted(average=which, keep=2)
    assert_close(
        load_weights(run.directory), average_weights([scripted.history[step] for step in steps])
    )
    assert_identical(
        load_weights(average(run.directory, tmp_path / "mean", **{which: 2})),
        load_weights(run.directory),
    )
    saved = [path.name for path in sorted(run.directory.glob("checkpoints/step*"))]
    assert saved == ["step-000004", "step-000010", "step-000012"]
    assert checkpoints(run.directory, best=1) == [run.directory / "checkpoints/step-000010"]
    model = ModelBundle.load(tmp_path / "mean").model
    assert model.head.weight is model.source_embedding.embed_tokens.weight


@pytest.mark.parametrize("kind", ["ema", "last", "best"])
def test_train_keeps_best_checkpoint_if_average_is_worse(scripted, capsys, kind):
    run = scripted(average=kind, average_bleu=11.9)
    assert_identical(load_weights(run.directory), scripted.history[10])
    expected = {"bleu": 12, "step": 10, "average_bleu": 11.9, "final_weights": "best_single"}
    assert expected.items() <= run.record["result"].items()
    assert "kept the best single checkpoint (BLEU of the average 11.90" in capsys.readouterr().err


def test_train_keeps_average_if_scores_are_equal(scripted, capsys):
    run = scripted(average="last", keep=2, average_bleu=12)
    assert_close(
        load_weights(run.directory), average_weights([scripted.history[10], scripted.history[12]])
    )
    assert run.record["result"]["final_weights"] == "average"
    assert "kept the average" in capsys.readouterr().err


@pytest.mark.parametrize("odc", ["plain", "ema", "best-k"])
def test_a_run_stopped_anywhere_resumes_exactly(scripted, odc):
    options = {"odc": odc, "odc_warmup": 0, "keep": 1 + (odc == "best-k"), "average": "best"}
    options |= {"scores": [10, 12, 11, 11.5, 13, 14, 9, 8], "ema_decay": 0.7, "checkpoint_every": 7}
    uninterrupted, last = scripted("uninterrupted", **options), scripted.history[-1]
    for step in (5, 8, 13, 16):  # by 13, the best checkpoint of step 7 has been beaten twice
        with pytest.raises(KeyboardInterrupt):
            scripted("interrupted", stop_at=step, **options)
    run = scripted("interrupted", **options)
    assert_identical(scripted.history[-1], last)
    assert_identical(load_weights(run.directory), load_weights(uninterrupted.directory))
    assert [e | {"seconds": 0} for e in run.log()] == [
        e | {"seconds": 0} for e in uninterrupted.log()
    ]
    assert (
        run.record["result"]["odc_share"] == uninterrupted.record["result"]["odc_share"] == 6 / 16
    )


def test_averaging_fp16_weights_does_not_overflow():
    models = [{"w": torch.tensor([x, 60_000], dtype=torch.float16)} for x in (1, 3)]
    assert_identical(
        average_state_dicts(models), {"w": torch.tensor([2, 60_000], dtype=torch.float16)}
    )


def test_the_mean_of_copies_is_the_model(trained, tmp_path):
    assert_identical(
        load_weights(average(3 * [trained.directory], tmp_path / "mean")),
        load_weights(trained.directory),
    )


def test_what_cannot_be_averaged_is_refused_and_leaves_nothing(scripted, tmp_path, refused):
    run, out = scripted(scores=[1, 2, 3], keep=2).directory, tmp_path / "mean"
    wide = scripted("wide", [1], width=16).directory
    for models, options, message in [
        ([run, wide], {}, (run, wide, "--width")),
        ([run, "en-de"], {}, (run, "vocabularies differ")),
        ([run, wide], {"last": 1}, ["one run"]),
        (wide, {"best": 1}, ["--keep"]),
        (run, {"best": 3}, ["from 1 to 2"]),
        (run, {"last": 0}, ["from 1 to 2"]),
        (run, {"last": 1, "best": 1}, ["either"]),
    ]:
        with refused(*message):
            average(models, out, **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run", "wide"]
    with refused("exists"):
        average(run, wide)


def test_a_model_is_averaged_with_its_fine_tuned_copy_but_not_with_a_sibling(tmp_path, refused):
    def fine_tune(name, target):
        pairs = [("A man.", target)]
        return train(pairs, pairs, init=parent, out=tmp_path / name, steps=1).directory

    def get_active_tokens(directory):
        return set(Translator.load(directory).model.head.active_token_ids.tolist())

    parent = train(PAIRS, VALID, out=tmp_path / "parent", steps=1, **TINY).directory
    one, other = fine_tune("one", "Ein Mann ☃"), fine_tune("other", "Ein Mann ж")
    assert (
        get_active_tokens(parent)
        < get_active_tokens(one)
        == get_active_tokens(average([parent, one], tmp_path / "mean"))
    )
    with refused("targets differed"):
        average([one, other], tmp_path / "siblings")


def test_average_and_translate_commands_use_best_checkpoints(nmt, tmp_path):
    run = train(PAIRS, VALID, out=tmp_path / "run", steps=40, keep=3, **TINY)
    assert sum("valid" in entry for entry in run.log()) == 20
    assert nmt("average", run.directory, "--best", 3, "--out", tmp_path / "mean").returncode == 0
    best = checkpoints(run.directory, best=3)
    assert_close(load_weights(tmp_path / "mean"), average_weights([*map(load_weights, best)]))
    (entry,) = Translator.load(best).nbest(["A man."], 1)[0]
    output = nmt("translate", run.directory, "--best", 3, "--nbest", 1, stdin=b"A man.").stdout
    assert output.decode() == f"0\t{entry.score:.4f}\t{entry.text}\n"


@pytest.mark.parametrize(
    ("options", "missing"),
    [
        ({"odc_patience": 2}, "--odc"),
        ({"consistency_of": "logits"}, "--consistency"),
        ({"teacher_share": 1.0}, "--distil word"),
        ({"distil": "word"}, "--teacher"),
    ],
)
def test_setting_without_its_prerequisite_is_refused(tmp_path, refused, options, missing):
    with refused(f"without {missing}"):
        train(PAIRS, VALID, out=tmp_path / "run", steps=1, **TINY | options)
    assert not list(tmp_path.iterdir())
