import gzip
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from nmt_core import score
from nmt_core.cli.main import COMMANDS, main
from nmt_core.settings.presets import PRESETS

ENGLISH = "A man sees a book."
GERMAN = "Ein Mann sieht ein Buch."


def test_data_train_translate_and_score_end_to_end(run_cli):
    assert run_cli("data toy --out toy")[0] == 0
    command = "train --train toy/valid.en toy/valid.de --out model --steps 2 --width 8"
    code, _, log = run_cli(command)
    assert (code, "holding out 10 pairs" in log) == (0, True)
    assert "already trained" in run_cli(command)[2]
    code, translations, _ = run_cli("translate model --input toy/valid.en --beam 1")
    Path("hyp").write_text(translations, encoding="utf-8")
    (result,) = json.loads(run_cli("score hyp --ref toy/valid.de --json")[1])
    references = Path("toy/valid.de").read_text(encoding="utf-8").split("\n")[:-1]
    expected = score(translations.split("\n")[:-1], references, "de")
    assert (result["system"], result["bleu"], result["chrf"]) == (
        "hyp",
        expected.bleu,
        expected.chrf,
    )


def test_train_help_begins_with_the_common_options(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--help"])
    flags = re.findall(r"^  --([a-z-]+)", capsys.readouterr().out, re.MULTILINE)
    expected = "out train valid data src-lang tgt-lang preset steps minutes epochs device dry-run"
    assert flags[:12] == expected.split()


@pytest.mark.parametrize("command", [*COMMANDS, "lm train", "lm eval"])
def test_each_command_prints_its_help(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    assert f"nmt {command}" in capsys.readouterr().out


def test_stdin_is_decoded_like_a_file_in_any_locale(trained, nmt, file):
    content = f"\ufeff{ENGLISH}\r\n\r\na\rb\u2028c\x85d\nThe girl buys the keys.".encode()
    piped = nmt(
        "translate",
        trained.directory,
        stdin=content,
        env={"LC_ALL": "C", "PYTHONIOENCODING": "ascii"},
    )
    lines = piped.stdout.decode().split("\n")
    assert (len(lines), lines[0], lines[1]) == (5, GERMAN, "")
    assert "Mädchen" in lines[3]
    path = file("in.GZ", gzip.compress(content))
    assert nmt("translate", trained.directory, "--input", path).stdout == piped.stdout


def test_nbest_output_is_indexed_and_sorted_by_score(trained, run_cli, file):
    file("in.sgm", f'<doc docid="d"><seg id="1">{ENGLISH}</seg><seg id="2">{ENGLISH}</seg></doc>')
    output = run_cli(f"translate {trained.directory} --input in.sgm --nbest 7")[1]
    indices, scores, texts = zip(*(line.split("\t") for line in output.splitlines()), strict=True)
    assert indices == ("0",) * 7 + ("1",) * 7
    assert list(scores[:7]) == sorted(scores[:7], key=float, reverse=True)
    assert (texts[0], len(set(texts))) == (GERMAN, 7)


def test_forced_scores_alignments_and_attention_match_the_python_api(trained, run_cli, file):
    file("in", f"{ENGLISH}\n{ENGLISH}\n")
    file("de", f"\ufeff{GERMAN}\r\nEin Buch.\r\n\r\n")
    command, translator = f"translate {trained.directory} --input in", trained.translator()
    expected = translator.score([ENGLISH] * 2, [GERMAN, "Ein Buch."])
    assert run_cli(f"{command} --given de")[1] == "".join(
        f"{log_prob:.4f}\t{count}\n" for log_prob, count in expected
    )
    assert expected[0].log_prob > expected[1].log_prob

    attention = translator.attention(ENGLISH)
    links = " ".join(f"{i}-{j}" for i, j in attention.links)
    assert run_cli(f"{command} --alignments")[1] == f"{GERMAN}\t{links}\n" * 2
    assert run_cli(f"{command} --alignments --given de")[1].split("\n")[1].startswith("Ein Buch.\t")
    printed = json.loads(run_cli(f"{command} --attention")[1].split("\n")[0])
    assert (printed["target"], printed["translation"]) == (attention.target, GERMAN)
    assert printed["weights"][1] == pytest.approx(attention.weights.mean(axis=(0, 1))[1], abs=1e-4)


@pytest.mark.parametrize("preset", [name for name in PRESETS if name != "apt"])
def test_each_preset_trains_and_translates(run_cli, file, preset):
    file("a.tsv", f"{ENGLISH}\t{GERMAN}\n")
    file("in", f"{ENGLISH}\n\n")
    data = "--train a.tsv --valid a.tsv --src-lang en --tgt-lang de --width 32"
    if preset == "recoversat":
        data += " --random-cuts 0"  # a fixed segmentation, which can be memorized
    assert run_cli(f"train {data} --preset {preset} --steps 150 --dropout 0 --out m")[0] == 0
    assert run_cli("translate m --input in")[1] == f"{GERMAN}\n\n"


def test_cost_of_the_wmt20_system_from_gpu_days(run_cli):
    line = "cost --gpu v100 --gpu-days 16 --models 32 --usd-per-gpu-hour 3.75 --json"
    estimate = json.loads(run_cli(line)[1])
    assert (estimate["gpu_hours"], estimate["usd"]) == (12_288, 46_080)


def test_dry_run_matches_training_and_writes_no_files(run_cli):
    options = "--data toy --steps 2 --width 8 --out o"
    code, plan, _ = run_cli(f"train {options} --dry-run")
    assert (code, list(Path().iterdir())) == (0, [])
    assert all(f"{part}: " in plan for part in ("data", "model", "memory", "cost"))
    log = run_cli(f"train {options}")[2]
    assert log.partition("parameters")[2].split("\n")[0] in plan and "used: " in log
    assert "513,9" in run_cli("train --preset wmt20 --data wmt20-en-de --dry-run")[1]


def test_terminal_input_is_translated_line_by_line(trained):
    controller_fd, terminal_fd = pytest.importorskip("pty").openpty()
    command = [sys.executable, "-m", "nmt_core", "translate", trained.directory]
    with subprocess.Popen(command, stdin=terminal_fd, stdout=subprocess.PIPE) as process:
        os.write(controller_fd, f"{ENGLISH}\n".encode())
        assert process.stdout.readline().decode() == f"{GERMAN}\n"
        os.write(controller_fd, b"\x04")
    assert process.returncode == 0


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_stdout_on_a_full_device_is_an_error(nmt):
    with Path("/dev/full").open("wb") as full:
        result = nmt("data", stdout=full)
    assert (result.returncode, result.stderr) == (1, b"error: output: No space left on device\n")


def test_score_prints_signatures_and_significance(run_cli, file):
    file("ref", f"{GERMAN}\n" * 9)
    file("worse", "Ein Mann sieht ein Haus.\n" * 9)
    output = run_cli("score ref ref worse --ref ref --lang de")[1]
    for part in ("BLEU 100.00", "no difference", ": worse", "seed 12345", "tok:13a", "nc:6"):
        assert part in output


def test_score_by_length_reports_each_bucket(run_cli, file):
    file("in.en", f"{ENGLISH}\n{ENGLISH * 3}\n\n")
    file("ref.de", f"{GERMAN}\n" * 2)
    file("hyp", f"{GERMAN}\nnichts\n")
    assert "1-10: BLEU 100.00" in run_cli("score hyp --ref ref.de --by-length in.en")[1]
    (result,) = json.loads(run_cli("score hyp --ref ref.de --by-length in.en --json")[1])
    buckets = {
        name: (bucket["sentences"], round(bucket["bleu"]))
        for name, bucket in result["by_length"].items()
    }
    assert buckets == {"1-10": (1, 100), "11-20": (1, 0)}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required"),
        ("train --out o", "--train FILES or --data NAME"),
        ("train --data toy", "--out"),
        ("train --data toy --out o --widht 3", "--widht; did you mean --width?"),
        ("train --data toy --out o --epochs 1 --steps 2", "not --epochs 1.0 and --steps 2"),
        ("data toy surplus", "unrecognized arguments: surplus"),
        ("train --data toy --out o --steps x", "--steps"),
        ("train --data toy --out o --minutes -1", "--minutes"),
        ("train --data toy --out o --config no.toml", "no.toml"),
        ("train --data toy --out o --device tpu", "--device tpu"),
        ("train --data toy --out o --bleu-tokenizer x", "BLEU tokenizer 'x'"),
        ("train --data toy --out two.de/o", "two.de/o"),
        ("train --train three.en two.de --out o", "three.en has 3, two.de has 2"),
        ("train --train two.de two.de --out o", "both source and target"),
        ("train --train a b c --src-lang a --tgt-lang b --out o", "c holds one language"),
        ("train --train no.en two.de --out o", "no.en"),
        ("train --train two.de --out o", "--src-lang"),
        ("train --train two.de --src-lang de --tgt-lang en --out o", "two.de, line 1"),
        ("train --train two.de latin.fr --out o", "latin.fr, line 2: not valid UTF-8"),
        ("train --data toy --valid empty.en empty.de --out o", "empty.en"),
        ("translate nowhere", "nowhere is not a model directory"),
        ("translate de-en --given -", "--given"),
        ("translate de-en --nbest 2 --alignments", "--nbest"),
        ("train --data toy --out o --preset luong --heads 2", "no --heads"),
        ("score three.de --ref two.de", "two.de has 2, three.de has 3"),
        ("score two.de --ref two.de --by-length three.en", "three.en has 3, two.de has 2"),
        ("score empty.de --ref empty.de", "empty.de"),
        ("score two.de --ref two.de --seed -1", "--seed"),
        ("data nothing", "unknown corpus"),
        ("data wmt17-en-tr", "python data_scripts/wmt17_en_tr.py"),
        ("train --data wmt17-en-tr --out o", "has not been prepared"),
        ("translate de-en --input two.de --output three.en", "three.en exists"),
        ("translate de-en --input two.de --output o --nbest 2", "--output"),
        ("cost --gpu v101", "did you mean 'v100'"),
        ("cost --utilisation 30", "at most 1"),
        ("cost --gpu-days 1 --preset wmt20", "--gpu-days"),
        ("cost --calibrate --gpu a100", "--calibrate"),
        ("cost --data wmt14", "unknown corpus"),
        ("cost --plan two.de", "two.de"),
        ("cost --plan empty.de", "one table for each job"),
    ],
)
def test_invalid_input_gives_a_one_line_error_and_no_output_directory(run_cli, file, line, message):
    file("three.en", "a\nb\nc\n")
    file("two.de", "a\nb\n")
    file("latin.fr", b"a\n\xe9\n")
    file("empty.en", "")
    file("empty.de", "")
    file("three.de", "a\nb\nc\n")
    code, output, error = run_cli(line)
    assert (code, output, error.count("\n")) == (1, "", 1)
    assert message in error
    assert not Path("o").exists()
