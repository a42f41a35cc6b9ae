import unicodedata
from random import Random

import pytest

from nmt_core import train
from nmt_core.data.leakage import hash_sentence
from nmt_core.data.normalization import VocabularyNormalizer, normalize_text
from nmt_core.data.preprocessing import PreprocessedCorpus
from nmt_core.data.tokenizer import SentencePieceTokenizer
from nmt_core.data.toy import corpus as toy
from nmt_core.models.serialization import ModelBundle

PAIRS = [(german, english) for english, german in toy.pairs(200)]
TINY = {"width": 8, "encoder_layers": 1, "decoder_layers": 1, "steps": 2, "vocab_size": 600}
TINY |= {"src_lang": "de", "tgt_lang": "en", "device": "cpu"}


def convert_to_nfd(text):
    return unicodedata.normalize("NFD", text)


def corrupt_text(text, random):
    """Return text that looks like `text`."""
    characters = []
    for character in text:
        if character == " ":
            character = random.choice(" \xa0\u2009\u202f\u3000")
        invisible = random.choice(["", "", "", *"\xad\u200b\u200c\u200d\u200e\u2060\ufeff"])
        characters.append(random.choice([character, convert_to_nfd(character)]) + invisible)
    return "".join(characters)


def learn_normalizer(transform, kind, src_lang="de", tgt_lang="en"):
    lines = [line for source, target in PAIRS for line in (transform(source), target)]
    return VocabularyNormalizer(SentencePieceTokenizer.train(lines, 600, kind), src_lang, tgt_lang)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a\xa0b\u202fc\u3000d\te\u2028f", "a b c d e f"),
        ("\ufeffBahn\xadhof\u200b", "Bahnhof"),
        ("Tu\u0308r Tu\xad\u0308r", "Tür Tür"),
        ("Auf\u200clage E\u2011Mail \u202aa\u202c", "Auflage E-Mail a"),
        ("\u304b\u3099\u200b\u1112\u1161\u11ab", "が한"),
        ("می\u200c\u200c\u200fخواهم", "می\u200cخواهم"),
    ],
)
def test_normalize_text_replaces_irregular_characters(text, expected):
    assert normalize_text(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "می\u200cخواهم",
        "क्\u200dष क्\u200cष",
        "അവന്\u200d വന്നു",
        "ខ្ញុំ\u200bទៅ",
        "\u182e\u1823\u1829\u202f\u1824\u1828",
        "👩🏽\u200d💻 🏳\ufe0f\u200d🌈 ❤\ufe0f\u200d🔥",
        "m² ½ 何？（１２） ﬁ",
    ],
)
def test_normalize_text_keeps_meaningful_characters(text):
    assert normalize_text(text) == text


def test_normalize_text_inverts_random_corruption():
    random = Random(0)
    for source, _ in PAIRS:
        assert normalize_text(corrupt_text(source, random)) == source


def test_normalize_text_is_idempotent_and_ignores_unicode_form():
    random = Random(0)
    alphabet = "aü \xa0\xad\u200b\u200c\u200d\u0308\u0323\u0651\u064eیक\u095bខ👩\u2001\u202f\u1820"
    for _ in range(3000):
        text = "".join(random.choices(alphabet, k=8))
        result = normalize_text(text)
        assert normalize_text(result) == result == normalize_text(convert_to_nfd(text)), ascii(text)


def test_normalize_text_keeps_every_mark_of_a_long_run():
    text = "x" + "\u0301\u0316" * 50_000
    assert sorted(normalize_text(text)) == sorted(text)


def test_hash_sentence_ignores_unicode_form():
    assert hash_sentence(convert_to_nfd("Die Tür, 한국, が")) == hash_sentence("Die Tür, 한국, が")
    assert hash_sentence(convert_to_nfd("schön")) != hash_sentence("schon")


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
class TestVocabularyNormalizer:
    def test_clean_vocabulary_gives_clean_text(self, kind):
        normalize, random = learn_normalizer(str, kind), Random(0)
        for source, _ in PAIRS:
            assert normalize(corrupt_text(source, random)) == source

    def test_nfd_vocabulary_gives_nfd(self, kind):
        normalize, random = learn_normalizer(convert_to_nfd, kind), Random(0)
        for source, _ in PAIRS:
            assert normalize(source) == normalize(convert_to_nfd(source)) == convert_to_nfd(source)
            assert normalize(corrupt_text(source, random)) == convert_to_nfd(source)

    def test_french_source_keeps_no_break_space_before_punctuation(self, kind):
        normalize = learn_normalizer(lambda text: text[:-1] + "\xa0?", kind, "fr")
        for space in " \xa0\u202f":
            assert normalize(f"Est-ce\xa0bon{space}?") == "Est-ce bon\xa0?"
        assert normalize("1\xa0000\xa0; oui") == "1\xa0000\xa0; oui"

    def test_french_target_does_not_affect_source(self, kind):
        normalize = learn_normalizer(lambda text: text[:-1] + "\xa0?", kind, "en", "fr")
        assert normalize("Is\xa0it\xa0? Yes ?") == "Is it ? Yes ?"


def test_train_gives_same_weights_for_corrupted_sources(tmp_path):
    random = Random(0)
    corrupted = [(corrupt_text(source, random), target) for source, target in PAIRS]
    contents = []
    for name, pairs in (("clean", PAIRS), ("corrupted", corrupted)):
        run = train(pairs[:100], synthetic=pairs[100:], out=tmp_path / name, **TINY)
        contents.append((run.directory / "model.safetensors").read_bytes())
    assert contents[0] == contents[1]


def test_train_keeps_target_characters_and_normalizes_source(tmp_path):
    pairs = [(source, convert_to_nfd(source[:-1]) + "\xa0!") for source, _ in PAIRS]
    run = train(pairs[5:], pairs[:5], out=tmp_path / "run", **TINY)
    assert list(PreprocessedCorpus.load(run.state_directory).iter_pairs()) == pairs[5:]
    normalize = ModelBundle.load(run.directory).text.normalize_source
    assert normalize(convert_to_nfd("Tür\xa0!")) == "Tür !"
