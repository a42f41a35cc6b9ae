import numpy as np
import pytest
import torch

from nmt_core.data.tokenizer import BOS, EOS
from nmt_core.data.toy import corpus as toy
from nmt_core.inference.alignment import extract_alignments, map_tokens_to_words

LONG = "The old man knows that the woman bought a lamp."
SHORT = "A child sees the book."


@pytest.fixture(scope="module")
def translator(trained):
    return trained.translator()


@pytest.mark.parametrize("batch_size", [1, 7])
@torch.no_grad()
def test_score_matches_incremental_decoding(translator, batch_size):
    pairs = [*toy.pairs(20, "test"), ("", "Ein Kind."), ("A child.", ""), ("a", "😀 the")]
    scores = translator.score(*zip(*pairs, strict=True), batch_size=batch_size)
    for pair, (log_prob, token_count) in zip(pairs, scores, strict=True):
        source, target = translator.tokenizer.encode(pair)
        state = translator.model.start(torch.tensor([[*source, EOS]]))
        total = 0
        for previous_token, token in zip([BOS, *target], [*target, EOS], strict=True):
            hidden, state = translator.model.decode(state, torch.tensor([[previous_token]]), None)
            total += translator.model.head(hidden)[0, 0, token].item()
        assert (log_prob, token_count) == (pytest.approx(total, abs=1e-3), len(target) + 1)


def test_mean_log_prob_equals_search_score(translator):
    ((best,),) = translator.nbest([SHORT], 1)
    ((log_prob, token_count),) = translator.score([SHORT], [best.text])
    assert log_prob / token_count == pytest.approx(best.score, abs=1e-4)


def test_attention_is_labelled_and_equal_for_given_translation(translator):
    result = translator.attention(SHORT)
    assert "".join(result.target) == "▁Ein▁Kind▁sieht▁das▁Buch.</s>"
    assert result.weights.shape[2:] == (len(result.target), len(result.source))
    assert {(1, 1), (2, 2), (4, 4)} <= set(result.links)
    np.testing.assert_allclose(
        translator.attention(SHORT, result.translation).weights, result.weights
    )


def test_links_index_words_across_sentences(translator):
    first, blank, second, both = translator.stream_attention([SHORT, " ", LONG, f"{SHORT}  {LONG}"])
    assert both.translation == translator(f"{SHORT} {LONG}")
    assert both.links == first.links + [(i + 5, j + 5) for i, j in second.links]
    assert not both.weights[..., : len(first.target), len(first.source) :].any()
    assert (blank.translation, blank.links, blank.source) == ("", [], [])


@pytest.mark.parametrize(
    ("text", "language", "expected"),
    [
        ("ab  c", "en", {"▁a": [0], "b": [0], "▁": [], "c": [1], "</s>": []}),
        ("ä b", "de", {"<0xC3>": [0], "<0xA4>": [0], "▁b": [1]}),
        ("a\tb", "en", {"▁a": [0], "<0x09>": [], "b": [1]}),
        ("猫が好き", "ja", {"▁": [], "猫が": [0, 1], "好き": [2, 3]}),
    ],
)
def test_map_tokens_to_words_matches_worked_examples(text, language, expected):
    rows = map_tokens_to_words(list(expected), text, language)
    assert [row.nonzero()[0].tolist() for row in rows] == list(expected.values())


def test_extract_alignments_sums_subword_attention_and_ignores_eos():
    source = map_tokens_to_words(["▁a", "▁b", "c", "</s>"], "a bc", "en")
    weights = np.array([[[[0.2, 0.15, 0.15, 0.5], [0.1, 0, 0, 0.9]]]])
    target = map_tokens_to_words(["▁x", "▁y"], "x y", "de")
    assert extract_alignments(weights, source, target) == [(1, 0), (0, 1)]


def test_score_and_attention_reject_invalid_input(translator, refused):
    with refused("the input has 2", "has 1"):
        translator.score(["a", "b"], ["a"])
    with refused("line 2", "1,000 tokens"):
        translator.score(["a", "a"], ["a", "a " * 1001])
    with refused("line 1", "1,000 tokens"):
        translator.attention("a " * 1001)
    with refused("list of lines"):
        translator.score(["a"], "b")
