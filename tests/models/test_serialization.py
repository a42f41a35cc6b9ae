import json

import pytest
import torch

from nmt_core.data.tokenizer import SentencePieceTokenizer
from nmt_core.data.vocabulary import Vocabulary
from nmt_core.models.registry import FAMILIES, build_model
from nmt_core.models.serialization import (
    CONFIG_FILE,
    TOKENIZER_FILE,
    WEIGHTS_FILE,
    ModelBundle,
    TextConfig,
)
from nmt_core.models.weights_file import load_weights
from nmt_core.models.word_bundle import WordFolder
from nmt_core.settings.features import Feature


@pytest.fixture
def model_directory(tiny_model, subwords, tmp_path):
    ModelBundle(tiny_model(len(subwords)).float(), TextConfig(subwords, "en", "de", 9)).save(
        tmp_path
    )
    return tmp_path


def update_config(directory, **entries):
    config = json.loads((directory / CONFIG_FILE).read_text())
    config["settings"] |= entries.pop("settings", {})
    (directory / CONFIG_FILE).write_text(json.dumps(config | entries))


@pytest.mark.parametrize("name", [CONFIG_FILE, TOKENIZER_FILE, WEIGHTS_FILE])
@pytest.mark.parametrize("byte_count", [0, 100, None])
def test_load_names_truncated_or_missing_file(model_directory, refused, name, byte_count):
    content = (model_directory / name).read_bytes()
    (model_directory / name).unlink()
    if byte_count is not None:
        (model_directory / name).write_bytes(content[:byte_count])
    with refused(name):
        ModelBundle.load(model_directory)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"format_version": 99}, "newer"),
        ({"settings": {"decoder_layers": 9}}, "does not match config.json: decoder."),
    ],
)
def test_load_rejects_incompatible_config(model_directory, refused, entries, message):
    update_config(model_directory, **entries)
    with refused(message):
        ModelBundle.load(model_directory)


def test_load_rejects_tokenizer_of_another_model(model_directory, refused):
    tokenizer = SentencePieceTokenizer.train(["other text"], 300)
    (model_directory / TOKENIZER_FILE).write_bytes(tokenizer.model)
    with refused(TOKENIZER_FILE, "not the one"):
        ModelBundle.load(model_directory)


def test_load_weights_reports_mismatched_missing_and_unexpected_tensors(tmp_path, refused):
    weights = {"weight": torch.ones(5, 2), "scale": torch.ones(1), "shift": torch.ones(1)}
    with refused(
        "weight has shape [5, 2], expected [3, 2]",
        "(1 mismatched tensors, 1 missing, 2 unexpected)",
    ):
        load_weights(torch.nn.Linear(2, 3), weights, tmp_path / WEIGHTS_FILE)


@pytest.mark.parametrize("family", ["word-model", "skip-gram", "cbow", "kneser-ney"])
def test_word_family_round_trips_through_registry(tmp_path, family):
    vocabulary, token_ids = Vocabulary.from_words(["ä", "b", "ä", "b", "<eos>"], 10)
    model = build_model(FAMILIES[family].settings_class(), len(vocabulary))
    if not model.settings.supports_feature(Feature.WORD_GRADIENT_TRAINING):
        model.estimate_parameters(token_ids)
    WordFolder(model, vocabulary).save(tmp_path / "model")
    loaded = WordFolder.load(tmp_path / "model")
    assert type(loaded.model) is type(model)
    assert loaded.model.settings == model.settings
    assert loaded.vocabulary == vocabulary
    torch.testing.assert_close(loaded.model.export_tensors(), model.export_tensors())
