"""Regression tests on the small model-written files in `inputs`, each an ambiguous layout."""

import csv
import json
from pathlib import Path

import pytest

from nmt_core.data.corpus import ParallelCorpus
from nmt_core.data.formats import read_evaluation, read_pairs, read_segments

INPUTS = Path(__file__).parent / "inputs"
PAIRS = [("Die Tür ist grün.", "The door is green."), ("Ich bin müde.", "I am tired.")]
ANIMALS = [("Hund", "dog"), ("Katze", "cat"), ("Maus", "mouse"), ("Pferd", "horse")]


def list_pairs(names, src_lang="de", tgt_lang="en"):
    return list(read_pairs([INPUTS / name for name in names.split()], src_lang, tgt_lang))


@pytest.mark.parametrize(
    "name", ["excel-unicode.txt", "header-englisch.tsv", "header-brackets.tsv", "ende.xml"]
)
def test_source_side_is_german(name):
    assert list_pairs(name) == PAIRS


def test_two_tables_are_concatenated():
    assert list_pairs("part1.tsv part2.tsv") == ANIMALS
    groups = [[INPUTS / "part1.tsv"], [INPUTS / "part2.tsv"]]
    assert list(ParallelCorpus(groups, "de", "en", 256)) == ANIMALS


def test_row_of_role_words_is_not_a_header():
    expected = [*ANIMALS[:2], ("Text", "text"), ("Output", "input"), ANIMALS[2]]
    assert list_pairs("falsehead.tsv") == expected


def test_table_gives_one_side_as_reference_or_input():
    _, hypotheses, references = read_evaluation([INPUTS / "hyp.de"], [INPUTS / "test.tsv"], "de")
    assert hypotheses == references
    assert next(read_segments(INPUTS / "test.tsv", "src", "en")) == "The door is green today."


def test_json_lines_match_the_json_module():
    lines = (INPUTS / "pairs.jsonl").read_text("utf-8").splitlines()
    records = [json.loads(line)["translation"] for line in lines]
    assert list_pairs("pairs.jsonl") == [(record["de"], record["en"]) for record in records]
    assert len(records) == 20


def test_quoted_newline_matches_the_csv_module():
    with (INPUTS / "quoted-newline.tsv").open(encoding="utf-8", newline="") as file:
        _, *rows = csv.reader(file, delimiter="\t")
    expected = [tuple(" ".join(cell.split()) for cell in row) for row in rows]
    assert list_pairs("quoted-newline.tsv", "en", "de") == expected
    assert len(expected) == 41


@pytest.mark.parametrize("name", ["single.sgm", "dup.sgm"])
@pytest.mark.parametrize("role", ["src", "ref"])
def test_sgml_gives_all_segments_in_file_order(name, role):
    expected = ["Die Tür ist grün.", "Ich bin müde.", "Wo ist der Bahnhof?"]
    assert list(read_segments(INPUTS / name, role)) == expected


def test_truncated_sgml_is_refused(refused):
    with refused("trunc.sgm", "truncated"):
        list(read_segments(INPUTS / "trunc.sgm", "src"))


def test_lone_cr_line_endings_are_refused(refused):
    with refused("cr.de", "lone CR"):
        list_pairs("cr.de cr.en")


def test_tmx_unit_in_another_script_is_dropped_and_counted():
    corpus = ParallelCorpus(INPUTS / "chinese-scripts.tmx", "en", "zh-CN", 256)
    assert list(corpus) == [("Open the door.", "开门。"), ("Thanks", "谢谢")]
    assert corpus.compute_stats().drop_counts == {"empty": 1}


def test_tmx_pairs_two_variants_of_one_language():
    corpus = ParallelCorpus(INPUTS / "two-variants.tmx", "en-US", "en-GB", 256)
    expected = [(f"The color is gray {n}.", f"The colour is grey {n}.") for n in (1, 3, 5)]
    assert list(corpus) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("line-break.tmx", "Close the door before you leave."),
        ("omegat-tags.tmx", "Press the green button."),
    ],
)
def test_tmx_inline_markup_is_removed(name, expected):
    assert list_pairs(name, "en", "de")[0][0] == expected
    assert next(read_segments(INPUTS / name, "src", "en")) == expected
