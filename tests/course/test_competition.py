import re

import pytest
import sacrebleu

from nmt_core.course import tasks
from nmt_core.course.competition import build_toy_competition, wmt20
from nmt_core.course.suite import Item, dfki_suite, judge_translation, toy_suite
from nmt_core.data.downloads import get_download_directory
from nmt_core.data.leakage import HeldOutIndex
from nmt_core.data.toy import corpus as toy

requires_corpora = pytest.mark.skipif(
    not (get_download_directory() / "wmt20").exists(), reason="NMT_DOWNLOADS lacks the real corpora"
)


@requires_corpora
@pytest.mark.parametrize(
    ("lang", "tokenizer", "system_count", "official_bleu"),
    [("de", "13a", 14, 38.7705), ("ja", "ja-mecab", 11, 25.7742)],
)
def test_winning_submission_has_its_official_bleu(lang, tokenizer, system_count, official_bleu):
    competition = wmt20(lang)
    hypotheses = competition.systems["Tohoku-AIP-NTT"]
    reference = competition.humans["Human-A"]
    bleu = sacrebleu.corpus_bleu(hypotheses, [reference], tokenize=tokenizer).score
    assert (len(competition.systems), round(bleu, 4)) == (system_count, official_bleu)
    assert competition.assessment.keys() == competition.systems.keys() | competition.humans.keys()
    assert {*map(len, [*competition.systems.values(), *competition.errors.values()])} == {
        len(reference)
    }


@requires_corpora
def test_mqm_means_match_freitag_et_al():
    errors = wmt20("de").errors
    means = [sum(errors[name]) / 1418 for name in ("Human-B", "Human-A", "Tohoku-AIP-NTT")]
    assert means == pytest.approx([0.75, 0.91, 2.02], abs=0.005)


def test_toy_error_counts_equal_deleted_words():
    competition = build_toy_competition()
    pairs = zip(competition.humans["Human-A"], competition.systems["Parrot"], strict=True)
    assert competition.errors["Parrot"] == [len(a.split()) - len(b.split()) for a, b in pairs]


@pytest.mark.parametrize(
    ("translation", "verdict"),
    [
        ("a cat", "right"),
        ("a dog", "wrong"),
        ("a cat and a dog", "undecided"),
        ("a cow", "undecided"),
        ("no dog", "right"),
        ("no cat", "wrong"),
    ],
)
def test_listed_translations_override_the_regexes(translation, verdict):
    assert (
        judge_translation(Item("", "", "cat", "dog", ["no dog"], ["no cat"]), translation)
        == verdict
    )


def test_empty_regex_matches_nothing():
    assert judge_translation(Item("", "", "cat", ""), "a cat") == "right"
    assert judge_translation(Item("", "", "", ""), "a cat") == "undecided"


def test_toy_suite_accepts_references_and_rejects_corrupted_ones():
    english = {de: en for en, de in toy.pairs(800, "test")}
    for item in toy_suite():
        assert judge_translation(item, english[item.source]) == "right"
        corrupted = english[item.source].replace(
            item.positive_regex, re.sub(r"\w+$", "x", item.positive_regex)
        )
        assert judge_translation(item, corrupted) == "wrong"


@requires_corpora
def test_dfki_suite_has_all_items_and_categories():
    items = dfki_suite()
    assert (len(items), len({item.category for item in items})) == (2767, 14)


@pytest.mark.parametrize(
    "build_task",
    [
        tasks.toy_task,
        *(
            pytest.param(build, marks=requires_corpora)
            for build in (tasks.german_task, tasks.japanese_task)
        ),
    ],
)
def test_task_training_data_excludes_held_out_sentences(build_task):
    task = build_task()
    assert not any(map(HeldOutIndex(task.domain.valid).shares_sentence, task.domain.test))
    held_out = HeldOutIndex(task.domain.valid + task.domain.test)
    pairs = task.authentic_corpus.train + [(line, line) for line in task.mono]
    assert not any(map(held_out.shares_sentence, pairs))
