"""Runs that use another model: distillation from --teacher, and fine-tuning from --init."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from sacrebleu import sentence_bleu

from nmt_core import Translator, cost, export, train
from nmt_core.data.preprocessing import PreprocessedCorpus
from nmt_core.data.toy import corpus as toy
from nmt_core.models.serialization import ModelBundle
from nmt_core.tasks import sequence_distillation
from nmt_core.tasks.sequence_distillation import generate_teacher_targets

# The teacher prefers wording 0, so its translations differ from these references.
PAIRS = toy.pairs(40, "test", wording=1)
VALID = toy.pairs(2, "valid")
SOURCES = [source for source, _ in PAIRS]
TINY = {"width": 16, "encoder_layers": 1, "decoder_layers": 1, "steps": 2, "valid_every": 999}


@pytest.fixture
def train_student(trained, tmp_path):
    def run_training(name="student", pairs=PAIRS, valid=VALID, **options):
        options = TINY | {"teacher": trained.directory} | options
        return train(pairs, valid, out=tmp_path / name, device="cpu", **options)

    return run_training


def load_training_data(run):
    return PreprocessedCorpus.load(run.state_directory)


@pytest.mark.parametrize("options", [{}, {"vocab_size": 500, "preset": "luong"}])
def test_student_trains_on_teacher_outputs_and_validates_on_references(
    train_student, trained, options
):
    data = load_training_data(train_student(**options))
    teacher = trained.translator()
    expected = list(zip(SOURCES, teacher.translate(SOURCES, beam=5), strict=True))
    assert list(data.iter_pairs()) == expected != PAIRS
    assert data.valid == VALID
    shares_tokenizer = data.tokenizer.digest == teacher.tokenizer.digest
    assert shares_tokenizer == ("vocab_size" not in options)


def test_held_out_split_keeps_its_references(train_student):
    data = load_training_data(train_student(valid=None))
    assert len(data.valid) == 2
    assert set(data.valid) < set(PAIRS)
    valid_sources = {source for source, _ in data.valid}
    assert {source for source, _ in data.iter_pairs()} == set(SOURCES) - valid_sources


def test_interpolation_selects_highest_sentence_bleu(train_student, trained):
    data = load_training_data(train_student(distil="interpolation", teacher_beam=8))
    nbest_lists = trained.translator().nbest(SOURCES, 8)
    changed_count = 0
    for (_, target), (_, reference), nbest in zip(
        data.iter_pairs(), PAIRS, nbest_lists, strict=True
    ):
        scores = [sentence_bleu(hypothesis.text, [reference]).score for hypothesis in nbest]
        assert target == nbest[scores.index(max(scores))].text
        if target != nbest[0].text:
            changed_count += 1
    assert changed_count > 3


def test_interrupted_distillation_keeps_its_shards(train_student, monkeypatch):
    first_pairs = []

    def interrupt_third_shard(teacher, pairs, *arguments):
        first_pairs.append(pairs[0])
        if len(first_pairs) == 3:
            raise KeyboardInterrupt
        return generate_teacher_targets(teacher, pairs, *arguments)

    expected_weights = (train_student("uninterrupted").directory / "model.safetensors").read_bytes()
    monkeypatch.setattr("nmt_core.inference.shards.LINES_PER_SHARD", 10)
    monkeypatch.setattr(sequence_distillation, "generate_teacher_targets", interrupt_third_shard)
    with pytest.raises(KeyboardInterrupt):
        train_student()
    resumed = train_student()
    assert first_pairs == [PAIRS[index] for index in (0, 10, 20, 20, 30)]
    assert (resumed.directory / "model.safetensors").read_bytes() == expected_weights


def test_run_stops_if_teacher_exhausts_time_budget(train_student, monkeypatch, refused):
    clock = SimpleNamespace(seconds=0.0, monotonic=lambda: clock.seconds)

    def generate_slowly(*arguments):
        clock.seconds += 3
        return generate_teacher_targets(*arguments)

    monkeypatch.setattr(sequence_distillation, "time", clock)
    monkeypatch.setattr(sequence_distillation, "generate_teacher_targets", generate_slowly)
    with refused("--minutes 0.02", "run the command again"):
        train_student(steps=None, minutes=0.02)
    assert train_student(steps=None, minutes=0.02).record["result"]["steps"] >= 1
    assert clock.seconds == 3


def test_teacher_can_be_an_ensemble_or_exported(train_student, trained, tmp_path):
    pytest.importorskip("ctranslate2")
    exported = export(trained.directory, tmp_path / "exported")
    teachers = {"from-ensemble": 2 * [trained.directory], "from-exported": exported}
    for name, teacher in teachers.items():
        data = load_training_data(train_student(name, teacher=teacher))
        targets = [target for _, target in data.iter_pairs()]
        assert targets == Translator.load(teacher).translate(SOURCES)


def test_word_level_student_follows_teacher_instead_of_references(train_student, trained):
    teacher_outputs = trained.translator().translate(SOURCES)
    reversed_outputs = [" ".join(line.split()[::-1]) for line in teacher_outputs]
    pairs = list(zip(SOURCES, reversed_outputs, strict=True))

    def count_first_word_matches(teacher_share):
        options = {"steps": 30, "width": 32, "distil": "word", "warmup": 1}
        run = train_student(str(teacher_share), pairs, teacher_share=teacher_share, **options)
        hypotheses = run.translator().translate(SOURCES, beam=1, max_output_ratio=0.0)
        return sum(
            hypothesis.split()[0] == expected.split()[0]
            for hypothesis, expected in zip(hypotheses, teacher_outputs, strict=True)
        )

    assert count_first_word_matches(teacher_share=0.0) < 3
    assert count_first_word_matches(teacher_share=1.0) > 10


def test_incompatible_teachers_are_refused(train_student, trained, tmp_path, refused):
    with refused(trained.directory, "another vocabulary", "--distil sequence"):
        train_student(distil="word", vocab_size=500)
    with refused("en-de", "another vocabulary"):
        train_student(distil="word", teacher=[trained.directory, "en-de"])
    with refused("translates from en, not from de"):
        train_student(src_lang="de", tgt_lang="en")
    with refused("nowhere is not a model"):
        train_student(teacher="nowhere")
    train_student(distil="word")  # the refused runs left the output directory usable
    train_student(distil="word", teacher=shutil.copytree(trained.directory, tmp_path / "moved"))
    with refused("the --teacher model differs"):
        train_student(distil="word", teacher="en-de")


def test_fine_tuning_keeps_weights_and_extends_output_vocabulary(trained, tmp_path):
    pairs = [("A man.", "Ein Mann 😀.")]
    run = train(pairs, VALID, out=tmp_path, init=trained.directory, steps=1, learning_rate=1e-9)
    base = ModelBundle.load(trained.directory)
    fine_tuned = ModelBundle.load(run.directory)
    torch.testing.assert_close(list(fine_tuned.model.parameters()), list(base.model.parameters()))
    base_token_ids = set(base.model.head.active_token_ids.tolist())
    assert set(fine_tuned.model.head.active_token_ids.tolist()) > base_token_ids
    assert fine_tuned.text.max_source_length == base.text.max_source_length
    assert run.translator().translate(SOURCES) == trained.translator().translate(SOURCES)


@pytest.mark.parametrize(
    ("name", "value"), [("width", 32), ("vocab_size", 512), ("preset", "luong")]
)
def test_fine_tuning_cannot_change_architecture(trained, tmp_path, refused, name, value):
    with refused("--init", "--" + name.replace("_", "-")):
        train(PAIRS, VALID, out=tmp_path / "run", init=trained.directory, **{name: value})
    assert not list(tmp_path.iterdir())


def test_cost_counts_extra_forward_passes(trained):
    def estimate_flops(**options):
        budget = {"steps": 100, "batch_tokens": 1000, "pairs": 50, "length": 10}
        return cost(init=trained.directory, **budget | options).flops

    teacher = trained.directory
    base_flops = estimate_flops()
    assert estimate_flops(consistency=1.0) == pytest.approx(2 * base_flops)
    assert estimate_flops(odc="ema") == pytest.approx(4 / 3 * base_flops)
    assert estimate_flops(teacher=teacher, distil="word") == pytest.approx(4 / 3 * base_flops)
    search_fraction = 5 * 500 / 3 / 100_000  # beam size * corpus tokens / 3 / training tokens
    assert estimate_flops(teacher=teacher) == pytest.approx(base_flops * (1 + search_fraction))
