"""Files saved by release 0.2.0 (format version 1) must load and resume. Never regenerate them.

The models have width 8 and were trained on the toy grammar. Noise was then added to every
parameter in models/, so that a tensor that is skipped or misassigned changes the scores.
No expected value depends on the name of a tensor or of a checkpoint key.
"""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import nmt_core
from nmt_core import Translator, WordFolder, perplexity, system, train, train_lm, translate_file

FIXTURES = Path(__file__).parent / "release-0.2.0"
MODELS = FIXTURES / "models"


def read_json(name):
    return json.loads((FIXTURES / name).read_bytes())


EXPECTED = read_json("models.json")
SYSTEMS = read_json("systems.json")
UNFINISHED = read_json("unfinished.json")
TEXTS = {
    name: [row if isinstance(row, str) else tuple(row) for row in rows]
    for name, rows in read_json("texts.json").items()
}
SOURCES, TARGETS = zip(*TEXTS["test"], strict=True)
LANGUAGES = {"src_lang": "en", "tgt_lang": "de"}
# One update that is too small to change the initial weights.
NO_TRAINING = {"steps": 1, "learning_rate": 1e-12, "device": "cpu"}


def upgrade_options(options):
    """Apply the changelog's upgrade step to the options of a released command."""
    return {name.replace("max_tokens", "max_length"): value for name, value in options.items()}


def select_texts(names):
    return {option: TEXTS[name] for option, name in names.items()}


def load_tensors(model_directory):
    tensors = safetensors.torch.load_file(model_directory / "model.safetensors")
    return [tensor.double() for tensor in tensors.values()]


def assert_nbest_equal(model_directory, expected):
    translator = Translator.load(model_directory, "cpu", quiet=True)
    actual = translator.nbest(SOURCES, 2, beam=3, max_output_ratio=0.5)
    assert [[(entry.text, entry.score) for entry in entries] for entries in actual] == [
        [(text, pytest.approx(score, abs=1e-3)) for text, score in entries] for entries in expected
    ]


@pytest.mark.parametrize("name", EXPECTED["forced_scores"])
def test_autoregressive_model_gives_saved_log_probs(name):
    scores = Translator.load(MODELS / name, "cpu").score(SOURCES, TARGETS)
    log_probs = [score.log_prob for score in scores]
    assert log_probs == pytest.approx(EXPECTED["forced_scores"][name], abs=1e-3)


@pytest.mark.parametrize("name", EXPECTED["nbest"])
def test_parallel_model_gives_saved_nbest(name):
    assert_nbest_equal(MODELS / name, EXPECTED["nbest"][name])


@pytest.mark.parametrize("name", SYSTEMS["nbest"])
def test_system_or_export_gives_saved_nbest(name):
    if name == "export":
        pytest.importorskip("ctranslate2")
    assert_nbest_equal(FIXTURES / name, SYSTEMS["nbest"][name])


@pytest.mark.parametrize("name", EXPECTED["perplexity"])
def test_language_model_gives_saved_perplexity(name):
    """Dynamic evaluation also reads the mean squared gradients that are saved with the weights."""
    for options, expected in EXPECTED["perplexity"][name]:
        actual = perplexity(MODELS / name, TEXTS["valid_lines"], "cpu", **options)
        assert actual.perplexity == pytest.approx(expected, rel=1e-4), options


@pytest.mark.parametrize("name", EXPECTED["vectors"])
def test_word_vectors_equal_saved_vectors(name):
    vectors = WordFolder.load(MODELS / name)
    for word, expected in EXPECTED["vectors"][name].items():
        assert vectors.vector(word).tolist() == pytest.approx(expected)


def test_elmo_gives_saved_features_in_both_directions():
    features = WordFolder.load(MODELS / "elmo").model.features(torch.tensor([[2, 3, 4]]))
    assert features.flatten().tolist() == pytest.approx(EXPECTED["elmo_features"], abs=1e-4)


@pytest.mark.parametrize("name", UNFINISHED)
def test_unfinished_run_resumes_to_saved_weights(name, tmp_path, capsys):
    expected = UNFINISHED[name]
    output_directory = shutil.copytree(FIXTURES / "unfinished" / name, tmp_path / "run")
    options = select_texts(expected["texts"]) | upgrade_options(expected["options"])
    options |= {option: FIXTURES / path for option, path in expected["models"].items()}
    run = getattr(nmt_core, expected["function"])(out=output_directory, **options)

    assert f"resuming after step {expected['stopped_after']}" in capsys.readouterr().err
    assert [(entry["step"], entry["loss"]) for entry in run.log()] == [
        (step, pytest.approx(loss, abs=1e-3)) for step, loss in expected["log"]
    ]
    result = {key: run.record["result"][key] for key in expected["result"]}
    assert result == pytest.approx(expected["result"])
    checkpoint_names = sorted(path.name for path in output_directory.glob("checkpoints/step-*"))
    assert checkpoint_names == expected["kept"]
    tensors = load_tensors(output_directory)
    norms = sorted(float(tensor.norm()) for tensor in tensors)
    sums = sorted(float(tensor.sum()) for tensor in tensors)
    assert norms == pytest.approx(expected["norms"], rel=1e-4, abs=2e-3)
    assert sums == pytest.approx(expected["sums"], rel=1e-4, abs=1e-2)


def test_finished_system_recomputes_no_stage(tmp_path):
    output_directory = shutil.copytree(FIXTURES / "system", tmp_path / "system")

    def read_stage_records():
        return {path: path.read_bytes() for path in output_directory.glob("stages/*/done.json")}

    records_before = read_stage_records()
    request = SYSTEMS["system"]
    system(
        out=output_directory,
        **select_texts(request["texts"]),
        **upgrade_options(request["options"]),
    )
    assert records_before and read_stage_records() == records_before
    assert_nbest_equal(output_directory, SYSTEMS["nbest"]["system"])


def test_unfinished_translation_reuses_its_shard(tmp_path):
    directory = shutil.copytree(FIXTURES / "translation", tmp_path / "translation")
    (shard,) = directory.glob("output.txt.shards/*.shard")
    shard.write_bytes(b"from\nthe\nshard\n")
    paths = directory / "input.txt", directory / "output.txt"
    translate_file(MODELS / "transformer", *paths, "cpu", beam=2, max_output_ratio=0.5)
    assert paths[1].read_bytes() == b"from\nthe\nshard\n"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("recoversat", {"random_cuts": 0.5, "anneal_cuts": False, "repeat_rate": 0.1}),
        ("transformer-mixture", {"balance": 0.1, "component_dropout": 0.1}),
        ("b-refnet", {"guess_weight": 0.5, "base_share": 0.5}),
        ("apt", {"word_weight": 0.1, "state_weight": 0.1}),
    ],
)
def test_init_loads_every_tensor_and_accepts_new_training_settings(name, options, tmp_path):
    train(TEXTS["train"], TEXTS["valid"], out=tmp_path, init=MODELS / name, **NO_TRAINING | options)
    actual, expected = (
        sorted(float(tensor.norm()) for tensor in load_tensors(directory))
        for directory in (tmp_path, MODELS / name)
    )
    assert actual == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("option", ["source_lm", "target_lm"])
def test_pretrained_language_model_initializes_every_layer(option, tmp_path):
    options = LANGUAGES | NO_TRAINING | {option: MODELS / "transformer-lm"}
    train(TEXTS["train"], TEXTS["valid"], out=tmp_path, **options)
    vocab_size = len(Translator.load(tmp_path, "cpu").tokenizer)
    tensors = load_tensors(tmp_path)
    for expected in load_tensors(MODELS / "transformer-lm"):
        if len(expected) != vocab_size:  # embeddings are copied only for the tokens seen
            candidates = [tensor for tensor in tensors if tensor.shape == expected.shape]
            assert any(torch.allclose(tensor, expected, atol=1e-6) for tensor in candidates)


def test_word_model_init_loads_every_tensor(tmp_path):
    lines = TEXTS["valid_lines"]
    train_lm(TEXTS["train_lines"], lines, out=tmp_path, init=MODELS / "gated", **NO_TRAINING)
    (_, expected), *_ = EXPECTED["perplexity"]["gated"]
    assert perplexity(tmp_path, lines, "cpu").perplexity == pytest.approx(expected, rel=1e-4)
