"""Other toolkits' option names give errors that name ours, and the manual lists the same names."""

import pkgutil
import re
from pathlib import Path

import pytest

from nmt_core import Translator, train, train_lm
from nmt_core.cli.main import build_parser
from nmt_core.settings.base import to_cli_flag
from nmt_core.settings.peer_options import PEER_OPTIONS, SEARCH_OPTIONS
from nmt_core.settings.training import load_overrides

PAGE = Path(__file__).parents[2] / "docs" / "other-toolkits.md"


@pytest.fixture(scope="module")
def parser():
    return build_parser()


def test_manual_lists_exactly_the_table():
    page_rows = re.findall(r"^\| (`--.*)\|$", PAGE.read_text(encoding="utf-8"), re.MULTILINE)
    actual = [[cell.strip() for cell in row.split("|")] for row in page_rows]
    expected = []
    for option in PEER_OPTIONS:
        cells = [f"`{to_cli_flag(option.name)}`", option.meaning]
        for names in (option.fairseq, option.transformers, option.joeynmt):
            cells.append(", ".join(f"`{name}`" for name in names.split()))
        expected.append(cells)
    assert actual == expected


def test_classes_and_functions_in_the_manual_exist():
    section = PAGE.read_text(encoding="utf-8").split("## Classes and functions")[1].split("## ")[0]
    paths = re.findall(r"^\| `([\w.]+)`", section, re.MULTILINE)
    assert len(paths) > 20
    for path in paths:
        parent_path, _, name = f"nmt_core.{path}".rpartition(".")
        parent = pkgutil.resolve_name(parent_path)
        assert hasattr(parent, name) or name in parent.__annotations__, path


@pytest.mark.parametrize("option", PEER_OPTIONS, ids=lambda option: option.name)
def test_each_peer_flag_names_an_existing_flag(parser, refused, option):
    command = ["translate", "de-en"] if option in SEARCH_OPTIONS else ["train"]
    for name in option.other_names - {option.name}:
        with refused(f"unknown option {to_cli_flag(name)};", f" {to_cli_flag(option.name)} ("):
            parser.parse_args([*command, to_cli_flag(name), "1"])


@pytest.mark.parametrize(
    ("line", "expected_flags"),
    [
        ("train --lr 0.1", ["--learning-rate"]),
        ("train --learning_rate=0.1", ["--learning-rate"]),
        ("train --optimizer adam", ["--optimiser"]),
        ("train --max-tokens 4096", ["--batch-tokens", "--max-length"]),
        ("train --update-freq 4", ["--device-tokens", "--batch-tokens"]),
        ("train --max-epoch 3", ["--epochs"]),
        ("train --clip-norm 1", ["--clip"]),
        ("train --save-dir model", ["--out"]),
        ("train --num-beams 4", []),  # nmt train has no --beam
        ("system --lr 0.1", ["--learning-rate"]),
        ("lm train --out model --lr 0.1", ["--learning-rate"]),
        ("translate --num-beams 4 de-en", ["--beam"]),
        ("translate de-en --max-length 99", ["--max-output-ratio"]),
    ],
)
def test_unknown_flag_suggests_our_flags(parser, refused, line, expected_flags):
    with refused("unknown option") as error_info:
        parser.parse_args(line.split())
    suggestion = str(error_info.value).partition("; use ")[2].partition("(see")[0]
    assert re.findall(r"--[a-z-]+", suggestion) == expected_flags


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("lr", ["use 'learning_rate'"]),
        ("optimizer", ["use 'optimiser'"]),
        ("max_tokens", ["'batch_tokens'", "'max_length'"]),
        ("num_train_epochs", ["use 'epochs'"]),
        ("save_dir", ["--out", "'out'"]),
    ],
)
def test_unknown_keyword_and_toml_key_suggest_the_equivalent(
    tmp_path, file, refused, name, expected
):
    with refused(repr(name), *expected):
        train(data="toy", out=tmp_path / "out", **{name: 1})
    with refused("config.toml", repr(name), *expected):
        load_overrides(file("config.toml", f"{name.replace('_', '-')} = 1"), {})


def test_language_model_and_search_keywords_suggest_the_equivalent(tmp_path, refused):
    with refused("use 'clip'"):
        train_lm(["a b"], out=tmp_path / "out", clip_norm=1)
    with refused("use 'beam'"):
        Translator.load("de-en").translate(["Hallo."], num_beams=4)
