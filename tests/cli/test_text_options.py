"""Every option that takes text reads every format, and checks its languages."""

import json
from importlib.metadata import version
from pathlib import Path

import pytest

from nmt_core.cli.main import main

GERMAN = ["Ein Mann sieht ein Buch.", "Das Mädchen kauft die Schlüssel."]
ENGLISH = ["A man sees a book.", "The girl buys the keys."]
PAIRS = list(zip(GERMAN, ENGLISH, strict=True))
FIRST_PAIR = f"first pair: de {GERMAN[0]!r} -> en {ENGLISH[0]!r}"
TINY_RUN = "--steps 1 --width 8 --out model"


def join_lines(lines):
    return "".join(f"{line}\n" for line in lines)


def format_table(rows, delimiter="\t"):
    return join_lines(map(delimiter.join, rows))


def format_tmx(pairs):
    unit = '<tu><tuv xml:lang="de"><seg>{}</seg></tuv><tuv xml:lang="en"><seg>{}</seg></tuv></tu>'
    body = "".join(unit.format(*pair) for pair in pairs)
    return f'<tmx version="1.4"><header srclang="de"/><body>{body}</body></tmx>'


# German is the first language of each file.
PAIR_FILES = {
    "pairs.tsv": format_table([("Deutsch", "Englisch"), *PAIRS]),
    "pairs.csv": format_table([("text_de", "text_en"), *PAIRS], ";"),
    "unicode.txt": format_table([("German", "English"), *PAIRS]).encode("utf-16"),
    "pairs.jsonl": join_lines(json.dumps({"translation": {"de": x, "en": y}}) for x, y in PAIRS),
    "pairs.tmx": format_tmx(PAIRS),
}
SIDE_FILES = [name for name in PAIR_FILES if name != "unicode.txt"]


@pytest.fixture(autouse=True)
def write_inputs(file):
    file("a.de", join_lines(GERMAN))
    file("a.en", join_lines(ENGLISH))
    file("b.de", "eins\nzwei\ndrei\n")
    file("b.en", "one\ntwo\nthree\n")
    file("latin.de", join_lines(GERMAN).encode("cp1252"))
    for name, content in PAIR_FILES.items():
        file(name, content)


@pytest.mark.parametrize("name", PAIR_FILES)
def test_train_detects_languages_in_each_format(run_cli, name):
    code, output, error = run_cli(f"train --train {name} --dry-run")
    assert (code, error) == (0, "")
    assert FIRST_PAIR in output and "data: 2 pairs" in output


@pytest.mark.parametrize("option", ["--src-lang en", "--tgt-lang de"])
@pytest.mark.parametrize("files", ["pairs.tsv", "pairs.tmx", "a.en a.de"])
def test_one_given_language_determines_the_other(run_cli, files, option):
    output = run_cli(f"cost --train {files} {option}")[1]
    assert f"first pair: en {ENGLISH[0]!r} -> de {GERMAN[0]!r}" in output


@pytest.mark.parametrize(
    ("options", "pair_count"),
    [
        ("--train a.de a.en --train b.de b.en", 5),
        ("--train a.de a.en b.de b.en", 5),
        ("--train pairs.tmx --train b.de b.en", 5),
        ("--train part1.tsv part2.tsv --src-lang de --tgt-lang en", 4),
        ("--train part1.txt --train part2.txt --src-lang de --tgt-lang en", 4),
        ("--train a.de a.en --synthetic b.de b.en --synthetic pairs.jsonl", 7),
        ("--train latin.de a.en --synthetic latin.de a.en --encoding cp1252", 4),
    ],
)
def test_every_corpus_is_used(run_cli, file, options, pair_count):
    for suffix in ("tsv", "txt"):
        file(f"part1.{suffix}", format_table(PAIRS))
        file(f"part2.{suffix}", "vier\tfour\nfünf\tfive\n")
    output = run_cli(f"cost {options}")[1]
    assert FIRST_PAIR in output and f"data: {pair_count} pairs" in output


def test_train_orients_valid_by_file_names_and_logs_the_first_pair(run_cli):
    code, _, log = run_cli(
        f"train --train latin.de a.en --valid b.en b.de --encoding cp1252 {TINY_RUN}"
    )
    assert (code, log.count(FIRST_PAIR)) == (0, 1)
    preprocessed = json.loads(Path("model/training/data.json").read_bytes())
    assert preprocessed["valid"] == [["eins", "one"], ["zwei", "two"], ["drei", "three"]]


def test_lone_carriage_returns_are_not_read_as_one_pair(run_cli, file):
    file("cr.de", "eins\rzwei\rdrei\n")
    file("cr.en", "one\rtwo\rthree\n")
    _, output, error = run_cli("cost --train cr.de cr.en")
    assert "data: 3 pairs" in output or "CR" in error


@pytest.mark.parametrize("name", SIDE_FILES)
def test_translate_reads_the_languages_of_the_model(run_cli, name):
    command = "translate en-de"
    assert run_cli(f"{command} --input {name}")[1] == run_cli(f"{command} --input a.en")[1] != ""
    expected = run_cli(f"{command} --input a.en --given a.de")[1]
    assert run_cli(f"{command} --input {name} --given {name}")[1] == expected != ""


def test_translate_decodes_given_and_writes_output_dash_to_stdout(run_cli):
    command = "translate en-de --input a.en"
    expected = run_cli(f"{command} --given a.de")
    assert run_cli(f"{command} --given latin.de --encoding cp1252 --output -") == expected
    assert not Path("-").exists()


@pytest.mark.parametrize("name", SIDE_FILES)
@pytest.mark.parametrize("options", ["a.de --lang de", "a.de", "a.en", "output"])
def test_score_reads_the_target_side_of_pairs(run_cli, file, name, options):
    file("output", join_lines(ENGLISH))
    (result,) = json.loads(run_cli(f"score {options} --ref {name} --json")[1])
    assert result["bleu"] == pytest.approx(100)


def test_score_reads_the_last_column_without_a_header(run_cli, file):
    file("test.tsv", format_table(zip(ENGLISH, GERMAN, strict=True)))
    assert "BLEU 100.00" in run_cli("score latin.de --ref latin.de --encoding cp1252")[1]
    assert "BLEU 100.00" in run_cli("score a.de --ref test.tsv --lang de")[1]


def test_score_by_length_reads_the_source_side(run_cli, file):
    file("long.tsv", format_table([("de", "en"), *((x, "word " * 15) for x in GERMAN)]))
    (result,) = json.loads(run_cli("score a.de --ref long.tsv --by-length long.tsv --json")[1])
    assert list(result["by_length"]) == ["11-20"]


def test_system_reads_each_text_option(run_cli, file):
    file("test.tsv", "en\tde\nfour\tvier\n")
    file("domain.tmx", format_tmx([("fünf", "five")]))
    texts = "--train latin.de a.en --valid b.de b.en --test test.tsv --in-domain domain.tmx"
    mono = "--mono pairs.tmx --mono b.en"
    code, plan, log = run_cli(f"system {texts} {mono} --encoding cp1252 --steps 2 --dry-run")
    assert (code, log.count(FIRST_PAIR)) == (0, 1)
    assert "cost: " in plan


def test_rerank_reads_repeated_valid(run_cli):
    models = "en-de --scorers de-en"
    valid = "--valid pairs.tmx --valid a.en latin.de --encoding cp1252"
    assert "tuned on 4 lists" in run_cli(f"rerank {models} {valid} --nbest 2 --out system")[2]


def test_lm_reads_one_side_of_several_files(run_cli):
    texts = "--train pairs.tmx --train latin.de --valid b.de --lang de --encoding cp1252"
    code, _, log = run_cli(f"lm train {texts} --preset kneser-ney --out lm")
    assert code == 0 and f"first line: {GERMAN[0]!r}" in log
    assert "data: 24 words" in log and "warning" not in log  # 4 lines of 5 words and <eos>
    expected = run_cli("lm eval lm a.de")
    assert run_cli("lm eval lm pairs.jsonl --lang de") == expected
    assert run_cli("lm eval lm latin.de --encoding cp1252") == expected


@pytest.mark.parametrize(
    ("valid", "counts"),
    [("--valid valid.txt", "2 of 3"), ("", "1 of 1")],
    ids=["given", "held out"],
)
def test_lm_train_warns_of_leaked_validation_lines(run_cli, file, valid, counts):
    file("train.txt", "a b c\nb c a\n\nc a b\na b c\n")
    file("valid.txt", "A b c!\nc b a\nc a b\n")
    log = run_cli(f"lm train --train train.txt {valid} --preset kneser-ney --out lm")[2]
    assert f"warning: {counts} validation lines also occur in the training data" in log


@pytest.mark.parametrize(
    "line",
    [
        "train --train a.de a.en --valid b.de b.fr --out o",
        "train --train a.de a.en --train b.de b.fr --out o",
        "train --train b.de b.fr --tgt-lang en --out o",
        "train --train a.de a.en --synthetic b.de b.fr --out o",
        "train --train a.de a.en --init de-en --general b.de b.fr --out o",
        "system --train a.de a.en --test b.de b.fr --out o",
        "system --train a.de a.en --in-domain b.de b.fr --out o",
        "system --train b.de b.en --valid a.de a.en --mono b.fr --out o",
        "rerank de-en --scorers en-de --valid b.de b.fr --out o",
        "translate en-de --input b.fr",
        "translate en-de --input b.fr --output o",
        "translate de-en --input b.de --given b.fr",
        "score b.en --ref b.fr --lang en",
        "score b.en --ref b.en b.fr",
        "lm train --train b.fr --lang en --out o",
    ],
)
def test_contradicting_language_is_an_error_that_names_both(run_cli, file, line):
    file("b.fr", "un\ndeux\ntrois\n")
    code, output, log = run_cli(line)
    error = log.splitlines()[-1]
    assert (code, output, Path("o").exists()) == (1, "", False)
    assert "b.fr" in error and "en" in error.replace("'", " ").replace(",", " ").split()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("train --data toy --out o --out p", "--out takes one value, but got o and p"),
        ("train --data toy --steps 1 --steps=2", "--steps takes one value, but got 1 and 2"),
        ("translate de-en --input a.de --input b.de", "--input takes one value"),
        ("translate de-en --last 1 --last 2", "--last takes one value"),
        ("lm eval lm a.de --cache 1 --cache 2", "--cache takes one value"),
    ],
)
def test_repeating_a_single_valued_option_is_an_error(run_cli, line, expected):
    code, _, error = run_cli(line)
    assert code == 1 and expected in error


def test_version_is_that_of_the_installed_package(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"nmt {version('nmt-core')}\n"
