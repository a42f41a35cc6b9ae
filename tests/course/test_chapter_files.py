"""Checks of the files in chapters/."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from nmt_core.course import notebooks, pages

ROOT = Path(__file__).parents[2]
CHAPTERS_DIRECTORY = ROOT / "chapters"
for_each_chapter = pytest.mark.parametrize(
    "path", sorted(CHAPTERS_DIRECTORY.glob("[0-9]*.py")), ids=lambda path: path.stem
)

# Runs a script as on a machine with neither Jupyter nor a network.
OFFLINE_RUNNER = """
import runpy, sys
sys.modules.update(dict.fromkeys(["IPython", "ipykernel", "jupytext", "nbformat"]))
def forbid_network(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo"), "the chapter used the network"
sys.addaudithook(forbid_network)
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_script_offline(path, working_directory):
    environment = {"NMT_RUNS": str(working_directory), **os.environ}
    command = [sys.executable, "-c", OFFLINE_RUNNER, path]
    return subprocess.check_output(command, cwd=working_directory, env=environment, text=True)


@pytest.mark.book
@for_each_chapter
def test_chapter_runs_as_a_script_outside_the_repository(path, tmp_path):
    copied_path = shutil.copy(path, tmp_path)
    figure_paths = re.findall(r"\[figure: (.*)\]", run_script_offline(copied_path, tmp_path))
    assert len(figure_paths) >= 3
    assert all(Path(figure_path).stat().st_size > 1000 for figure_path in figure_paths)


def test_quickstart_trains_scores_and_plots(tmp_path):
    output = run_script_offline(ROOT / "nmt_core/course/quickstart.py", tmp_path)
    assert float(re.search(r"BLEU (\S+)", output)[1]) > 70
    assert Path(re.search(r"\[figure: (.*)\]", output)[1]).exists()


@for_each_chapter
def test_full_scale_dry_run_prints_cost_and_writes_nothing(path, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(path), "--scale", "full", "--dry-run"])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setenv("NMT_RUNS", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, check=lambda error: not error.code):
        runpy.run_path(str(path), run_name="__main__")
    plan = capsys.readouterr().out
    assert all(part in plan for part in ("at full scale", " parameters", " GB", " device-hours"))
    assert not list(tmp_path.iterdir())


@for_each_chapter
def test_chapter_has_notebook_record_and_toc_entry(path):
    assert notebooks.is_current(path), "run: make notebooks"
    notebook = path.with_suffix(".ipynb").read_text(encoding="utf-8")
    assert notebook.count('"image/png": "') >= 3
    assert f"chapters/{path.stem}" in (ROOT / "book.yml").read_text()
    record = json.loads((path.parent / "results" / f"{path.stem}.json").read_bytes())
    assert all(record[key] for key in ("command", "seed", "data", "versions", "hardware", "rows"))
    assert re.fullmatch("[0-9a-f]{12}", record["commit"]), "record from a clean checkout"


@for_each_chapter
def test_prerequisites_are_earlier_chapters(path):
    prose = pages.read_chapter_prose(CHAPTERS_DIRECTORY)[path.stem]
    assert all(number < int(path.stem[:2]) for number in pages.parse_prerequisites(prose))


@for_each_chapter
def test_every_exercise_has_a_solution(path):
    prose = pages.read_chapter_prose(CHAPTERS_DIRECTORY)[path.stem]
    assert "## Exercises" in prose
    exercises = re.findall(r"^(\d)\. \*\*", prose.rpartition("## Exercises")[2], re.MULTILINE)
    solutions = (path.parent / "solutions" / path.name).read_text(encoding="utf-8")
    assert len(exercises) >= 3
    assert exercises == re.findall(r"^# ## (\d)\.", solutions, re.MULTILINE)
