"""The CTranslate2 engine's choice of device, with CUDA mocked."""

from unittest.mock import Mock

import pytest
import torch

from nmt_core import export
from nmt_core.inference import ctranslate2_engine
from nmt_core.inference.engines import SourceSentence
from nmt_core.models.serialization import ModelBundle, TextConfig
from nmt_core.settings.search import SearchSettings

ctranslate2 = pytest.importorskip("ctranslate2")
CUBLAS_ERROR = "Library libcublas.so.12 is not found or cannot be loaded"


@pytest.fixture
def load_engine(tmp_path, tiny_model, subwords):
    text = TextConfig(subwords, "en", "de", 9)
    ModelBundle(tiny_model(len(subwords)).float(), text).save(tmp_path / "model")
    directory = export(tmp_path / "model", tmp_path / "exported", "float32")
    return lambda device: ctranslate2_engine.CTranslate2Engine(
        directory, text, torch.device(device)
    )


def mock_cuda_translator(monkeypatch, constructor):
    cpu_constructor = ctranslate2.Translator

    def build_translator(path, device="cpu", **options):
        return (constructor if device == "cuda" else cpu_constructor)(path, **options)

    monkeypatch.setattr(ctranslate2, "Translator", build_translator)


@pytest.mark.parametrize("failing_call", ["constructor", "translate_batch"])
def test_cuda_error_is_reported_and_cpu_is_used(load_engine, monkeypatch, failing_call):
    constructor = Mock()
    warnings = []
    failing = constructor if failing_call == "constructor" else constructor().translate_batch
    failing.side_effect = RuntimeError(CUBLAS_ERROR)
    mock_cuda_translator(monkeypatch, constructor)
    monkeypatch.setattr(ctranslate2_engine.log, "warning", warnings.append)
    request = [SourceSentence([300, 301])], SearchSettings()
    assert load_engine("cuda:0").translate_batch(*request) == load_engine("cpu").translate_batch(
        *request
    )
    assert len(warnings) == 1 and CUBLAS_ERROR in warnings[0]


def test_working_gpu_is_used(load_engine, monkeypatch):
    constructor = Mock()
    mock_cuda_translator(monkeypatch, constructor)
    assert load_engine("cuda:1").translator is constructor.return_value
    assert constructor.call_args.kwargs == {"device_index": 1}


def test_damaged_model_is_named_on_cuda(load_engine, monkeypatch, tmp_path, refused):
    mock_cuda_translator(monkeypatch, Mock(side_effect=RuntimeError("cannot read the model")))
    (tmp_path / "exported" / "model.bin").write_bytes(b"\x06\x00")
    with refused("model.bin", "damaged"):
        load_engine("cuda:0")
