"""Normalization, copied lines and input checks, in every output mode of `Translator`."""

import os
from pathlib import Path
from random import Random

import pytest

from nmt_core import Translator, rerank
from nmt_core.data.tokenizer import SentencePieceTokenizer
from nmt_core.inference.loading import load_reranker
from nmt_core.inference.passthrough import has_translatable_text, is_symbolic_vocabulary
from nmt_core.models.serialization import BUNDLED_DIRECTORY, ModelBundle, TextConfig
from nmt_core.settings.models import DocumentContextSettings

VARIANTS = {
    "Das ist\xa0nicht gut.": "Das ist nicht gut.",
    "Ich habe zwei\xa0Hunde.": "Ich habe zwei Hunde.",
    "Die Tu\u0308r ist gru\u0308n.": "Die Tür ist grün.",
    "\ufeffIch bin mu\u0308de.": "Ich bin müde.",
    "Wo ist der Bahn\xadhof?": "Wo ist der Bahnhof?",
    "Meine Schwes\xadter ist Leh\xadre\xadrin.": "Meine Schwester ist Lehrerin.",
    "Ich habe 3\xa0Brüder.": "Ich habe 3 Brüder.",
    "„Ja“\xa0sagte er.": "„Ja“ sagte er.",
}
COPIED = ["42", "3,14", "2024", "---", "***", "\u200b", "https://example.org/a?b=1", "{name}"]
COPIED += ["anna@example.org", "  1\xa0000\t2 ", "👩\u200d💻", "(www.example.org)", "%s: %d"]


@pytest.fixture(scope="module")
def translator():
    return Translator.load("de-en", "cpu")


def test_translate_ignores_invisible_differences(translator):
    result = translator.translate(VARIANTS.keys())
    assert result == translator.translate(VARIANTS.values())
    assert result[:3] == ["That's not good.", "I have two dogs.", "The door is green."]


def test_score_and_attention_ignore_invisible_differences(translator):
    targets = ["That's not good."] * len(VARIANTS)
    assert translator.score(list(VARIANTS), targets) == translator.score(VARIANTS.values(), targets)
    for variant, clean in VARIANTS.items():
        actual, expected = translator.attention(variant), translator.attention(clean)
        assert (actual.source, actual.links) == (expected.source, expected.links)


def test_reranker_ignores_invisible_differences(translator):
    reranker = load_reranker(["de-en"], ["de-en", "en-de"], translator.device, 2)
    actual, expected = reranker.generate_line_candidates(
        ["Das ist\xa0nicht gut.", "Das ist nicht gut."]
    )
    assert actual.texts == expected.texts
    assert actual.features == pytest.approx(expected.features, abs=1e-4)


def test_lines_without_words_are_copied_in_every_mode(translator):
    assert translator.translate(COPIED) == COPIED
    assert translator.nbest(COPIED, 3) == [[(line, 0.0, False)] for line in COPIED]
    assert translator.steps(COPIED) == [0] * len(COPIED)
    assert [result.translation for result in translator.stream_attention(COPIED)] == COPIED
    assert translator.attention("1 + 2").links == [(0, 0), (1, 1), (2, 2)]


@pytest.mark.parametrize(
    "line",
    ["5 km", "Siehe https://a.org", "https://a.org/を見て", "私はa@b.org", "{Hallo Welt}", "三"],
)
def test_has_translatable_text_finds_words_beside_other_text(line):
    assert has_translatable_text(line)


def test_translate_keeps_indentation(translator):
    lines = ["    Ich bin müde.", "\tDas Haus ist groß.", "\ufeff Ich bin müde.  "]
    assert translator.translate(lines) == ["    I'm tired.", "\tThe house is big.", " I'm tired."]
    assert all(entry.text.startswith("\t") for entry in translator.nbest(lines[1:2], 3)[0])


def test_random_lines_give_one_output_line_each(tiny_model, subwords):
    model = tiny_model(len(subwords))
    translator = Translator.from_bundle(
        ModelBundle(model, TextConfig(subwords, "ja", "de", 9)), quiet=True
    )
    random = Random(0)
    alphabet = " \t\n\r\xa0\xad\u200b\u200d\u2028\u0308\x00▁1.-@😀a"
    lines = ["".join(random.choices(alphabet, k=random.randrange(5))) for _ in range(150)]
    result = translator.translate(lines, beam=1)
    assert [len((text + "x").splitlines()) for text in result] == [1] * len(lines)
    assert [item.translation for item in translator.stream_attention(lines, beam=1)] == result
    assert len(translator.score(lines, lines)) == len(lines)
    assert len(list(translator.stream_attention(lines, lines))) == len(lines)


@pytest.mark.parametrize("batch_size", [1, 64])
def test_copied_line_does_not_end_document(monkeypatch, batch_size):
    translator = Translator.load("de-en", "cpu")
    translate_batch = translator.engine.translate_batch
    has_context = []

    def record_context(sentences, settings):
        has_context.extend(bool(sentence.context_ids) for sentence in sentences)
        sentences = [sentence._replace(context_ids=[]) for sentence in sentences]
        return translate_batch(sentences, settings)

    monkeypatch.setattr(translator.engine, "translate_batch", record_context)
    monkeypatch.setattr(Translator, "context", DocumentContextSettings())
    lines = ["Ja.", "42", "---", "Ja.", "42", "", "Ja.", "\u200b", "Ja."]
    assert len(translator.translate(lines, batch_size=batch_size)) == len(lines)
    assert has_context == [False, True, False, False]


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_model_of_digits_translates_digits(tiny_model, subwords, kind):
    random = Random(0)
    lines = [" ".join(random.choices("0123456789", k=6)) for _ in range(200)]
    digits = SentencePieceTokenizer.train(lines, 300, kind)
    assert is_symbolic_vocabulary(digits)
    assert not is_symbolic_vocabulary(subwords)
    bundle = ModelBundle(tiny_model(len(digits)), TextConfig(digits, "en", "de", 9))
    assert Translator.from_bundle(bundle, quiet=True).steps(["1 2 3"]) != [0]


@pytest.mark.parametrize(
    "lines", [None, 3, b"Ja.", Path("input.de"), {"de": "Ja."}, [None], [("a", "b")], ["\ud800"]]
)
def test_translator_rejects_input_that_is_not_lines(translator, refused, lines):
    for method in (translator.translate, translator.steps):
        with refused("the input", "expected"):
            method(lines)
    with refused("the given text", "expected"):
        translator.score(["Ja."], lines)


def test_fspath_returns_model_directory(translator, refused):
    assert Path(translator) == BUNDLED_DIRECTORY / "de-en"
    assert Translator.load(translator, "cpu")("Ich bin müde.") == "I'm tired."
    for other in (
        Translator.load(["de-en"] * 2, "cpu"),
        Translator.from_bundle(ModelBundle.load("de-en")),
    ):
        with refused("one directory"):
            os.fspath(other)


def test_rerank_measures_source_length_after_normalization(tmp_path):
    padded_source = "Ja" + "\xad" * 200 + "."
    pairs = [(padded_source, "Yes.")]
    system = rerank("de-en", "en-de", pairs, tmp_path / "system", nbest=2, device="cpu")
    assert Translator.load(system, "cpu").engine.nbest == 2
