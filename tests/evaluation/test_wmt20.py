"""Official WMT20 scores. These tests run if NMT_WMT20 names a directory with the files below."""

import json
import os

import pytest

from nmt_core import read_lines
from nmt_core.evaluation.sacrebleu_adapter import build_bleu_metric

DIRECTORY = os.environ.get("NMT_WMT20")
REFERENCE = "en-{lang}/newstest2020.{lang}.gz"
SYSTEM_OUTPUT = "system-outputs/en-{lang}/newstest2020.en-{lang}.{system}.txt.gz"
OFFICIAL_SCORES = "official-metric-scores/BLEU.sys.score.gz"


@pytest.mark.parametrize(
    ("lang", "system", "official_bleu"),
    [("de", "Tohoku-AIP-NTT.890", 38.7705), ("ja", "Tohoku-AIP-NTT.1453", 25.7742)],
)
def test_score_command_reproduces_official_bleu(real_corpus, nmt, lang, system, official_bleu):
    reference = real_corpus(REFERENCE.format(lang=lang), DIRECTORY)
    output = real_corpus(SYSTEM_OUTPUT.format(lang=lang, system=system), DIRECTORY)
    result = nmt("score", output, "--ref", reference, "--lang", lang, "--json")
    assert round(json.loads(result.stdout)[0]["bleu"], 4) == official_bleu
    assert len(read_lines(reference)) == {"de": 1418, "ja": 1000}[lang]


@pytest.mark.parametrize(("lang", "system_count"), [("de", 14), ("ja", 11)])
def test_bleu_reproduces_official_scores_of_all_submissions(real_corpus, lang, system_count):
    metric = build_bleu_metric(
        [read_lines(real_corpus(REFERENCE.format(lang=lang), DIRECTORY))], lang
    )
    official_scores = {}
    for line in read_lines(real_corpus(OFFICIAL_SCORES, DIRECTORY)):
        _, pair, _, reference_name, system, bleu = line.split("\t")
        if (pair, reference_name) == (f"en-{lang}", "newstest2020") and "Human" not in system:
            official_scores[system] = float(bleu)
    assert len(official_scores) == system_count
    for system, official_bleu in official_scores.items():
        hypotheses = read_lines(
            real_corpus(SYSTEM_OUTPUT.format(lang=lang, system=system), DIRECTORY)
        )
        totals = metric.extract_corpus_statistics(hypotheses).sum(axis=0).tolist()
        assert round(metric.compute_score(totals), 4) == official_bleu, system
