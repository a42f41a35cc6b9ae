import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from nmt_core import Translator, load_corpus, score
from nmt_core.models.serialization import (
    BUNDLED_DIRECTORY,
    CONFIG_FILE,
    TOKENIZER_FILE,
    WEIGHTS_FILE,
)

parametrize_model = pytest.mark.parametrize("name", ["de-en", "en-de"])


def test_bundled_model_loads_from_any_working_directory(nmt, tmp_path):
    (tmp_path / "de-en").mkdir()  # a directory without a model is ignored
    result = nmt("translate", "de-en", stdin=b"Wo ist der Bahnhof?\n", cwd=tmp_path)
    assert result.stdout == b"Where's the station?\n"
    assert Translator.load("en-de")("Where is the station?") == "Wo ist der Bahnhof?"


def test_local_run_takes_precedence_over_bundled_model(trained, tmp_path, monkeypatch, refused):
    monkeypatch.chdir(tmp_path)
    Path("de-en").symlink_to(trained.directory)
    assert Translator.load("de-en").tokenizer.digest == trained.translator().tokenizer.digest
    Path("en-de").mkdir()
    Path("en-de/run.json").write_text("{}")
    with refused("en-de is not a model"):
        Translator.load("en-de")


@parametrize_model
def test_model_card_reports_measured_score(real_corpus, name):
    real_corpus("tatoeba-en-de")
    corpus = load_corpus("tatoeba-en-de", *name.split("-"))
    sources, references = zip(*corpus.test, strict=True)
    result = score(Translator.load(name).translate(sources), references, corpus.tgt_lang)
    recorded = json.loads((BUNDLED_DIRECTORY / name / "record.json").read_bytes())["test"]["chrf"]
    assert result.chrf == pytest.approx(recorded, abs=0.05)
    assert f"{recorded:.2f} [" in (BUNDLED_DIRECTORY / "README.md").read_text(encoding="utf-8")


def test_wheel_contains_models_and_model_card(tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(command, cwd=BUNDLED_DIRECTORY.parents[1], check=True, capture_output=True)
    bundled = zipfile.Path(next(tmp_path.glob("*.whl")), "nmt_core/bundled/")
    assert "CC BY" in (bundled / "README.md").read_text(encoding="utf-8")
    for name in ("de-en", "en-de"):
        files = {file.name: len(file.read_bytes()) for file in (bundled / name).iterdir()}
        assert {CONFIG_FILE, TOKENIZER_FILE, WEIGHTS_FILE} <= files.keys()
        assert sum(files.values()) <= 8_000_000
