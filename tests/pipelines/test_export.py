import sys

import pytest
import torch

from nmt_core import Translator, export, load_corpus, score
from nmt_core.models.serialization import ModelBundle, TextConfig

ctranslate2 = pytest.importorskip("ctranslate2")


@pytest.fixture(autouse=True)
def restore_thread_count():
    """Using CTranslate2 directly changes torch's thread count, and with it torch's rounding."""
    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="module")
def toy_test_set():
    return list(zip(*load_corpus("toy").test[:150], strict=True))


@pytest.mark.parametrize(
    "variant",
    [
        {"position_scale": 2},
        {"norm_position": "post", "tie_embeddings": False},
        {"positions": "learnt", "activation": "gelu"},
        {"positions": "relative", "norm": "rms"},
        {"positions": "rotary", "activation": "swiglu"},
    ],
    ids=str,
)
def test_exported_log_probs_match_torch(tmp_path, tiny_model, subwords, variant):
    model = tiny_model(len(subwords), **variant).float()
    model.head.restrict_vocabulary(torch.arange(len(subwords)) != 401)
    ModelBundle(model, TextConfig(subwords, "en", "de", 9)).save(tmp_path)
    translator = ctranslate2.Translator(str(export(tmp_path, tmp_path / "out", "float32")))
    source = [*range(300, 325), 3]
    target = [400, 401, 402]
    (result,) = translator.score_batch(
        [subwords.convert_ids_to_tokens(source)], [subwords.convert_ids_to_tokens(target)]
    )
    log_probs = model.head(model(torch.tensor([source]), torch.tensor([[2, *target]])))[0]
    log_probs = log_probs.index_fill(
        1, torch.tensor(subwords.suppressed_token_ids), -1e4
    ).log_softmax(1)
    assert result.log_probs == pytest.approx(log_probs[range(4), [*target, 3]].tolist(), abs=1e-3)


def test_exported_model_translates_like_the_original(trained, tmp_path, toy_test_set):
    sources, references = toy_test_set
    original = trained.translator()
    float32_export = Translator.load(export(trained.directory, tmp_path / "exact", "float32"))
    assert float32_export.translate(sources, beam=1) == original.translate(sources, beam=1)
    lines = ["A man sees a book. A woman sees a lamp.", ""]
    for expected, actual in zip(
        original.nbest(lines, 2), float32_export.nbest(lines, 2), strict=True
    ):
        assert (expected[0].text, expected[0].score) == (
            actual[0].text,
            pytest.approx(actual[0].score, abs=0.01),
        )
    assert float32_export.translate([""]) == [""]

    int8_export = Translator.load(export(trained.directory, tmp_path / "int8"))
    bleu = [
        score(model.translate(sources), references, "de").bleu for model in (original, int8_export)
    ]
    assert bleu[1] == pytest.approx(bleu[0], abs=2)


def test_exported_model_output_is_truncated_at_max_length(tmp_path, tiny_model, subwords):
    model = tiny_model(len(subwords)).float()
    model.head.restrict_vocabulary(torch.arange(len(subwords)) == 300)
    ModelBundle(model, TextConfig(subwords, "en", "de", 9)).save(tmp_path)
    translator = Translator.load(export(tmp_path, tmp_path / "out"))
    (short,), (long,) = translator.nbest(["a", "a " * 64], 1, beam=1, max_output_ratio=50)
    assert short.cut_off and long.cut_off
    assert len(short.text) < len(long.text)
    (direct,) = ctranslate2.Translator(str(tmp_path / "out")).translate_batch(
        [["a"] * 2000], beam_size=1
    )
    assert len(direct.hypotheses[0]) == 256  # its own default limits work too


def test_loading_export_keeps_torch_thread_count(trained, tmp_path):
    torch.set_num_threads(2)
    Translator.load(export(trained.directory, tmp_path / "out"))("A man sees a book.")
    assert torch.get_num_threads() == 2


def test_export_rejects_unsupported_requests(trained, tmp_path, refused, monkeypatch):
    with refused("exists"):
        export(trained.directory, tmp_path)
    with refused("quantisation 'int3'"):
        export(trained.directory, tmp_path / "out", "int3")
    with refused("--attention", tmp_path / "out", "is exported"):
        Translator.load(export(trained.directory, tmp_path / "out")).attention("A man sees a book.")
    with refused("--sample", tmp_path / "out", "is exported"):
        Translator.load(tmp_path / "out")("A man sees a book.", top_k=2)
    monkeypatch.setitem(sys.modules, "ctranslate2", None)
    with refused("pip install ctranslate2"):
        Translator.load(tmp_path / "out")


def test_export_rejects_recurrent_model(tmp_path, tiny_model, subwords, refused):
    model = tiny_model(len(subwords), family="luong")
    ModelBundle(model, TextConfig(subwords, "en", "de", 9)).save(tmp_path)
    with refused("exporting", tmp_path, "family='luong'"):
        export(tmp_path, tmp_path / "out")


def test_export_with_flipped_byte_fails_its_checksum(tmp_path, tiny_model, subwords, refused):
    ModelBundle(tiny_model(len(subwords)).float(), TextConfig(subwords, "en", "de", 9)).save(
        tmp_path
    )
    weights_path = export(tmp_path, tmp_path / "out") / "model.bin"
    content = bytearray(weights_path.read_bytes())
    content[len(content) // 2] ^= 1
    weights_path.write_bytes(content)
    with refused(weights_path, "checksum"):
        Translator.load(tmp_path / "out")
