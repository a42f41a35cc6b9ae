import unicodedata

import pytest
import sacrebleu

from nmt_core import by_length
from nmt_core.evaluation.analysis import alignment_error_rate


def test_by_length_scores_each_range_as_a_corpus():
    sources = ["a b", "a b c", "a", "a b c d e f g"]
    hypotheses = ["the cat sat down", "a dog ran off fast", "the cat sat up now", "we saw it there"]
    references = ["the cat sat down", "a dog ran off home", "the cat sat down now", "we saw it"]
    ranges = by_length(sources, hypotheses, references, edges=[2, 4, 6])
    assert {label: count for label, (count, _) in ranges.items()} == {"1-2": 2, "3-4": 1, "7+": 1}
    expected = sacrebleu.corpus_bleu(hypotheses[::2], [references[::2]]).score
    assert ranges["1-2"][1].bleu == pytest.approx(expected)


@pytest.mark.parametrize(
    ("src_lang", "source"),
    [("ja", "猫が好き"), ("zh", "我喜欢猫"), ("th", "แมวนอน"), ("km", "ឆ្មាដេក"), ("bo", "ཞི་མི་")],
)
def test_by_length_counts_characters_in_unspaced_scripts(src_lang, source):
    edges = [len(source) - 1, len(source)]
    expected = [f"{len(source)}-{len(source)}"]
    decomposed = unicodedata.normalize("NFD", source)
    assert list(by_length([source], ["a"], ["a"], edges=edges, src_lang=src_lang)) == expected
    assert list(by_length([decomposed], ["a"], ["a"], edges=edges)) == expected


def test_by_length_uses_one_tokenizer_for_all_ranges():
    references = ["iPhone", "ฉันชอบกินข้าวผัดกับไข่ดาว"]
    ranges = by_length(["a", "a b"], references, references, edges=[1])
    assert [result.bleu for _, result in ranges.values()] == pytest.approx([100, 100])


def test_by_length_rejects_unequal_lengths_and_invalid_edges(refused):
    with refused("1 sources for 2 reference lines"):
        by_length(["a"], ["a", "b"], ["a", "b"])
    for edges in ([5, 5], [0], ["5"]):
        with refused("edges", "increasing", edges):
            by_length(["a"], ["a"], ["a"], edges=edges)


def test_alignment_error_rate_matches_worked_example():
    predicted = [[(0, 0), (1, 1)], [(0, 1)]]
    gold = [[(0, 0), (1, 2), (2, 2)], [(0, 1)]]
    assert alignment_error_rate(predicted, gold) == pytest.approx(1 - 4 / 7)
