import json
import math
import random
import subprocess
import sys
import unicodedata

import numpy as np
import pytest
import sacrebleu
from sacrebleu.significance import PairedTest

from nmt_core import by_length, compare, faults, score
from nmt_core.data.toy import corpus as toy
from nmt_core.evaluation.oracle import compute_bleu, extract_bleu_statistics
from nmt_core.evaluation.pairwise import pairwise_chrf
from nmt_core.evaluation.scores import Scorer, select_by_sentence_bleu

REFERENCES = [target for _, target in toy.pairs(200, wording=0)]
SYSTEM_A = [target for _, target in toy.pairs(200, wording=1)]
SYSTEM_B = [target for _, target in toy.pairs(200, wording=2)]


def test_bleu_matches_worked_example():
    # 5/5 words, 3/4 bigrams, 2/3 trigrams and 1/2 four-grams match; 5 words against 6.
    expected = 100 * math.exp(1 - 6 / 5) * (3 / 4 * 2 / 3 * 1 / 2) ** 0.25
    assert score(["a b c d f"], ["a b c d e f"]).bleu == pytest.approx(expected)


def test_score_matches_sacrebleu_command(file):
    texts = (REFERENCES, SYSTEM_B, SYSTEM_A)
    paths = [file(str(index), "\n".join(lines)) for index, lines in enumerate(texts)]
    command = [sys.executable, "-m", "sacrebleu", *paths[:2], "-i", paths[2], "-w", "6"]
    bleu, chrf = json.loads(subprocess.check_output([*command, "-m", "bleu", "chrf"]))
    result = score(SYSTEM_A, [REFERENCES, SYSTEM_B], "de")
    assert (result.bleu, result.chrf) == pytest.approx((bleu["score"], chrf["score"]), abs=1e-6)
    assert (result.bleu_signature, result.chrf_signature) == (bleu["signature"], chrf["signature"])


def test_interval_and_p_value_approximate_sacrebleu_paired_tests():
    def run_sacrebleu_test(test_type):
        systems = [("a", SYSTEM_A), ("b", SYSTEM_B)]
        _, results = PairedTest(systems, {"BLEU": sacrebleu.BLEU()}, [REFERENCES], test_type)()
        return results["BLEU"][1]

    result = compare([SYSTEM_A, SYSTEM_B], REFERENCES)[1]
    low, high = result.bleu_interval
    assert low < result.bleu < high
    assert (high - low) / 2 == pytest.approx(run_sacrebleu_test("bs").ci, rel=0.15)
    assert result.bleu_gap.p == pytest.approx(run_sacrebleu_test("ar").p_value, abs=0.06)


@pytest.mark.parametrize(
    ("systems", "references"),
    [
        ([SYSTEM_A], [[line] for line in REFERENCES]),
        ([SYSTEM_A[:-1]], REFERENCES),
        ([SYSTEM_A, SYSTEM_A[:-1]], REFERENCES),
        ([SYSTEM_A], [REFERENCES, REFERENCES[:-1]]),
        ([[]], []),
        ([[]], [[]]),
        ([], REFERENCES),
        (["a"], ["a"]),
        ([["a"]], "a"),
    ],
)
def test_compare_rejects_invalid_shapes(refused, systems, references):
    with refused():
        compare(systems, references)


def test_score_deltas_are_signed_seeded_and_zero_for_identical_systems(monkeypatch):
    systems = [SYSTEM_A, SYSTEM_A, REFERENCES, [line[9:] for line in SYSTEM_A]]
    first, same, better, worse = results = compare(systems, REFERENCES, seed=7)
    assert (first.bleu_gap, first.seed) == (None, 7)
    assert (same.bleu_gap.difference, same.bleu_gap.p, same.chrf_gap.p) == (0, 1, 1)
    assert better.bleu_gap.difference == pytest.approx(100 - first.bleu)
    assert worse.bleu_gap.interval[1] < 0 < better.bleu_gap.interval[0]
    assert max(better.bleu_gap.p, worse.bleu_gap.p) < 0.01
    monkeypatch.setenv("SACREBLEU_SEED", "1")
    assert compare(systems, REFERENCES, seed=7) == results != compare(systems, REFERENCES)


@pytest.mark.parametrize("blank", ["", " ", "\u00a0", "\u200b"])
def test_blank_extra_reference_is_missing(blank):
    hypotheses = [
        "The cat sleeps on the mat today.",
        "Thank you.",
        "He reads a long book every single evening.",
        "I agree.",
    ]
    complete = hypotheses.copy()
    complete[1] = "Thank you very much for all your help."
    complete[3] = "I agree with what you have just said."
    partial = ["Today the cat is asleep on the mat.", blank]
    partial += ["Every single evening he reads a long book.", blank]
    with_none = [None if line == blank else line for line in partial]
    expected_chrf = sacrebleu.corpus_chrf(hypotheses, [complete, with_none]).score
    for references in ([complete, partial], [partial, complete]):
        result = score(hypotheses, references)
        assert round(result.bleu, 2) == 55.69
        assert result.chrf == pytest.approx(expected_chrf)
        assert result.bleu_signature.startswith("nrefs:var|")
        assert Scorer(references)(hypotheses)["bleu"] == result.bleu
        assert by_length(["a"] * 4, hypotheses, references)["1-10"][1] == result
        statistics = extract_bleu_statistics([[line] for line in hypotheses], references, "en")
        assert compute_bleu(statistics.sum(axis=0)[0]) == pytest.approx(result.bleu)


def test_entirely_blank_reference_set_changes_nothing():
    assert score(SYSTEM_A, [[""] * 200, REFERENCES]) == score(SYSTEM_A, REFERENCES)


def test_segment_without_any_reference_is_scored_as_in_sacrebleu():
    references = ["", *REFERENCES[1:]]
    expected = sacrebleu.corpus_bleu(SYSTEM_A, [references]).score
    assert score(SYSTEM_A, references).bleu == pytest.approx(expected)
    assert score(SYSTEM_A, [references, references]).bleu == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(3))
def test_canonically_equivalent_text_scores_as_equal(seed):
    generator = random.Random(seed)
    words = ["Mädchen", "Việt", "café", "Ångström", "한국", "für", "und", "Haus"]
    hypotheses = [" ".join(generator.choices(words, k=8)) for _ in range(10)]
    references = [" ".join(generator.choices(words, k=8)) for _ in range(10)]

    def decompose_words(lines):
        forms = ["NFC", "NFD"]
        return [
            " ".join(unicodedata.normalize(generator.choice(forms), word) for word in line.split())
            for line in lines
        ]

    mixed_hypotheses, mixed_references = decompose_words(hypotheses), decompose_words(references)
    assert Scorer(mixed_references)(mixed_hypotheses) == pytest.approx(
        {
            "bleu": sacrebleu.corpus_bleu(hypotheses, [references]).score,
            "chrf": sacrebleu.corpus_chrf(hypotheses, [references]).score,
        }
    )
    assert faults(mixed_hypotheses, mixed_references) == faults(hypotheses, references)
    assert np.array_equal(pairwise_chrf(mixed_hypotheses), pairwise_chrf(hypotheses))
    assert np.array_equal(
        extract_bleu_statistics([mixed_hypotheses] * 10, mixed_references, None),
        extract_bleu_statistics([hypotheses] * 10, references, None),
    )


def test_compatibility_characters_remain_distinct():
    assert score(["m2"], ["m²"]).chrf < 100


def test_signature_reports_normalization_only_if_it_changed_text():
    composed, decomposed = ["M\u00e4dchen"], ["Ma\u0308dchen"]
    assert "norm" not in score(composed, composed).bleu_signature
    for result in (score(composed, decomposed), *compare([composed, decomposed], composed)):
        assert "|norm:nfc|" in result.bleu_signature
        assert "|norm:nfc|" in result.chrf_signature


def test_closest_compares_in_nfc_and_returns_the_original_text():
    candidates = ["das Kind", "das Ma\u0308dchen", "das M\u00e4dchen"]
    assert select_by_sentence_bleu([candidates], ["das M\u00e4dchen"], "de") == [candidates[1]]


@pytest.mark.parametrize("convert", [tuple, iter, np.array])
def test_scoring_functions_accept_any_iterable_of_lines(convert):
    hypotheses, first, second = SYSTEM_A[:20], REFERENCES[:20], SYSTEM_B[:20]
    assert score(convert(hypotheses), convert(first)) == score(hypotheses, first)
    assert compare(
        convert([convert(hypotheses)]), convert([convert(first), convert(second)])
    ) == compare([hypotheses], [first, second])
    assert by_length(
        convert(second), convert(hypotheses), convert(first), edges=convert([99])
    ) == by_length(second, hypotheses, first, edges=[99])
    assert faults(convert(hypotheses), convert(first)) == faults(hypotheses, first)
    assert (
        select_by_sentence_bleu(convert([convert(first)]), convert(first[3:4]), "de") == first[3:4]
    )


@pytest.mark.parametrize(
    "invalid", ["a", b"a", None, 1, {"a"}, {"a": "a"}, [None], [1.0], [b"a"], np.array("a")]
)
def test_scoring_functions_reject_other_types(refused, invalid):
    for function in (score, faults):
        with refused("hypotheses"):
            function(invalid, ["a"])
        with refused("references"):
            function(["a"], invalid)
    with refused("sources"):
        by_length(invalid, ["a"], ["a"])
    with refused("systems"):
        compare(invalid, ["a"])
    with refused("candidates"):
        select_by_sentence_bleu(invalid, ["a"], "en")
