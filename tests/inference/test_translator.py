from itertools import count, islice, product

import pytest
import torch

from nmt_core import Translator, load_corpus, score
from nmt_core.data.tokenizer import BOS, EOS
from nmt_core.inference.nbest import Translation, combine_nbest_lists
from nmt_core.models.serialization import ModelBundle, TextConfig

LONG = "The old man knows that the woman bought a lamp."
SHORT = "A child sees the book."


@pytest.fixture(scope="module")
def translator(trained):
    return trained.translator()


def test_trained_model_translates_toy_grammar(translator):
    sources, references = zip(*load_corpus("toy").test, strict=True)
    assert 60 < score(translator.translate(sources), references, "de").bleu < 100
    assert translator(SHORT) == "Ein Kind sieht das Buch."


def test_translate_keeps_order_and_blank_lines(translator):
    lines = [LONG, "", SHORT, " \t"]
    assert translator.translate(lines) == [translator(LONG), "", translator(SHORT), ""]
    assert translator.translate([]) == []
    assert translator.nbest([""], 3) == [[Translation("", 0.0)]]


def test_translate_is_independent_of_batch_size(translator):
    sources = [source for source, _ in load_corpus("toy").test[:40]]
    one, seven, many = (translator.translate(sources, batch_size=n) for n in (1, 7, 64))
    assert one == seven == many


def test_translate_splits_line_into_sentences(translator):
    assert translator(f"{SHORT} {LONG}") == f"{translator(SHORT)} {translator(LONG)}"
    singles = translator.nbest([SHORT, LONG], 4)
    (both,) = translator.nbest([f"{SHORT} {LONG}"], 4)
    sums = sorted((a.score + b.score for a, b in product(*singles)), reverse=True)
    assert [entry.score for entry in both] == pytest.approx(sums[:4], abs=1e-4)


def test_combine_nbest_lists_matches_worked_example():
    first = [Translation("a", -1), Translation("b", -2)]
    second = [Translation("x", -1), Translation("y", -4)]
    combined = combine_nbest_lists([first, second], 3, "")
    assert [entry[:2] for entry in combined] == [("ax", -2), ("bx", -3), ("ay", -5)]


def test_overlong_sentence_is_divided_without_losing_later_lines(translator, capsys):
    line = "the man sees a book and " * 850
    result = translator.translate(["", line, SHORT], beam=1)
    token_count = len(translator.tokenizer.encode([line])[0])
    assert token_count > 5000
    assert f"line 2: a sentence of {token_count:,} tokens" in capsys.readouterr().err
    assert len(result[1].split()) > 1000
    assert result[2] == translator(SHORT)


def test_translate_rejects_invalid_input_and_options(translator, refused):
    with refused("line 2", "100,000"):
        translator.translate(["a", "a" * 100_001])
    with refused("list of lines"):
        translator.translate("one string")
    with refused("did you mean 'beam'"):
        translator("a", beams=2)
    with refused("model must be a path", 42):
        Translator.load(42)
    with refused("--nbest"):
        translator.nbest(["a"], 0)


def test_stream_does_not_read_ahead_with_batch_size_one(translator):
    numbers = count()
    results = translator.stream((SHORT for _ in numbers), batch_size=1)
    assert len(list(islice(results, 3))) == next(numbers) == 3


@pytest.fixture
def bigram_translator(tiny_model, subwords):
    """Build a translator whose model follows each token only with its `successors`, in order."""

    def build_translator(successors):
        vocabulary = subwords.convert_ids_to_tokens(range(len(subwords)))
        ids = {token: index for index, token in enumerate(vocabulary)}
        table = torch.full((len(subwords),) * 2, -99.0)
        for previous_token, next_tokens in successors.items():
            for rank, token in enumerate(next_tokens, start=1):
                table[ids[previous_token], ids[token]] = -0.1 * rank
        model = tiny_model(len(subwords))
        model.step = lambda state, tokens: (table[tokens], state)
        model.reorder = lambda state, *_: state
        assert (ids["<s>"], ids["</s>"]) == (BOS, EOS)
        return Translator.from_bundle(ModelBundle(model, TextConfig(subwords, "en", "de", 9)))

    return build_translator


@pytest.mark.parametrize("byte", ["<0x0A>", "<0x0D>", "<0x09>"])
def test_generated_line_break_becomes_space(bigram_translator, byte):
    assert bigram_translator({"<s>": ["a"], "a": [byte], byte: ["b"], "b": ["</s>"]})("x") == "a b"


def test_special_tokens_and_whitespace_only_output_are_suppressed(bigram_translator):
    first = ["</s>", "<BT>", "<unk>", "<pad>", "▁"]
    assert (
        bigram_translator({"<s>": first, "▁": ["</s>", "<0x0A>", "▁", "a"], "a": ["</s>"]})("x")
        == "a"
    )


def test_nbest_merges_tokenizations_of_one_text(bigram_translator):
    ends = dict.fromkeys(("▁d", "d", "e"), ["</s>"])  # noqa: RUF024
    (entries,) = bigram_translator({"<s>": ["▁d", "▁", "e"], "▁": ["d"]} | ends).nbest(["x"], 2)
    assert [entry.text for entry in entries] == ["d", "e"]


def test_truncation_is_reported_with_line_number(bigram_translator, capsys):
    translator = bigram_translator({"<s>": ["a"], "a": ["a"]})
    assert translator.translate(["a", "a a a"], beam=1) == ["a" * 13, "a" * 19]
    assert "line 2: the translation was truncated" in capsys.readouterr().err
