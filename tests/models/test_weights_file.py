from pathlib import Path
from random import Random

import pytest
import safetensors.torch
import torch

from nmt_core.models.serialization import WEIGHTS_FILE, ModelBundle, TextConfig
from nmt_core.models.weights_file import read_weights, serialize_weights
from nmt_core.models.word_bundle import WordFolder

WORD_MODELS = Path(__file__).parent.parent / "formats" / "words-1"


@pytest.fixture
def bundle(tiny_model, subwords):
    return ModelBundle(tiny_model(len(subwords)).float(), TextConfig(subwords, "en", "de", 9))


@pytest.mark.parametrize("kind", ["subwords", "run", "counts"])
def test_load_rejects_flipped_bit(bundle, tmp_path, refused, kind):
    original = bundle if kind == "subwords" else WordFolder.load(WORD_MODELS / kind)
    original.save(tmp_path)
    content, random = (tmp_path / WEIGHTS_FILE).read_bytes(), Random(0)
    type(original).load(tmp_path)
    data_offset = 8 + int.from_bytes(content[:8], "little")
    for _ in range(10):
        damaged = bytearray(content)
        damaged[random.randrange(data_offset, len(content))] ^= 1 << random.randrange(8)
        (tmp_path / WEIGHTS_FILE).write_bytes(damaged)
        with refused(WEIGHTS_FILE, "checksum"):
            type(original).load(tmp_path)


def test_serialize_weights_is_deterministic_and_round_trips(tmp_path):
    tensors = {"b": torch.tensor(3), "a": torch.ones(2, 3).bfloat16(), "c": torch.ones(0, 2)}
    path = tmp_path / WEIGHTS_FILE
    path.write_bytes(serialize_weights(tensors, path))
    assert path.read_bytes() == serialize_weights(dict(reversed(tensors.items())), path)
    torch.testing.assert_close(read_weights(path)[0], tensors)
    torch.testing.assert_close(safetensors.torch.load_file(path), tensors)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_non_finite_weights_are_neither_saved_nor_loaded(bundle, tmp_path, refused, value):
    bundle.save(tmp_path)
    content = (tmp_path / WEIGHTS_FILE).read_bytes()
    bundle.model.head.weight.data[9, 0] = value
    with refused("cannot save", "NaN or infinite"):
        bundle.save(tmp_path)
    assert (tmp_path / WEIGHTS_FILE).read_bytes() == content
    safetensors.torch.save_file({"weight": torch.tensor([value])}, tmp_path / WEIGHTS_FILE)
    with refused("cannot load", "NaN or infinite"):
        ModelBundle.load(tmp_path)
