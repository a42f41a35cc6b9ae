"""Runs interrupted under format version 1 must load and resume. Never regenerate them."""

import json
import shutil
from pathlib import Path

import pytest

from nmt_core import Translator, perplexity, train, train_lm


@pytest.mark.parametrize(
    "directory", sorted(Path(__file__).parent.glob("version-*")), ids=lambda p: p.name
)
def test_saved_translation_run_translates_and_resumes(directory, tmp_path, capsys):
    expected = json.loads((directory / "expected.json").read_bytes())
    ((best,),) = Translator.load(directory / "run", "cpu").nbest([expected["source"]], 1)
    assert (best.text, best.score) == (expected["text"], pytest.approx(expected["score"], abs=1e-4))

    output_directory = shutil.copytree(directory / "run", tmp_path / "run")
    run = train(directory / "pairs.tsv", out=output_directory, **expected["options"])
    assert "resuming after step 4" in capsys.readouterr().err
    assert run.log()[-1]["loss"] == pytest.approx(expected["final_loss"], abs=1e-3)


def test_saved_language_models_score_and_resume(tmp_path, capsys):
    directory = Path(__file__).parent / "words-1"
    expected = json.loads((directory / "expected.json").read_bytes())
    text = directory / "text.txt"
    for name, value in expected["perplexity"].items():
        assert perplexity(directory / name, text).perplexity == pytest.approx(value, rel=1e-4)
    adapted = perplexity(directory / "run", text, dynamic=True, dynamic_rate=0.03)
    assert adapted.perplexity == pytest.approx(expected["dynamic"], rel=1e-4)

    output_directory = shutil.copytree(directory / "run", tmp_path / "run")
    run = train_lm(text, out=output_directory, **expected["options"])
    assert "resuming after step 4" in capsys.readouterr().err
    assert run.log()[-1]["loss"] == pytest.approx(expected["final_loss"], abs=1e-3)
