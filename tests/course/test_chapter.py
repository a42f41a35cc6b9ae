"""`Chapter`, its run cache and its records."""

import json
import os
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from nmt_core import UserError, score
from nmt_core.course import Chapter
from nmt_core.course.cache import hash_library_code, train_cached
from nmt_core.data.corpora import Corpus
from nmt_core.data.toy import corpus as toy

ROOT = Path(__file__).parents[2]
CORPUS = Corpus("en", "de", toy.pairs(30), toy.pairs(2, "valid"), toy.pairs(2, "test"))
FIRST_RECORD = json.loads((ROOT / "chapters/results/01_first_translator.json").read_bytes())


@pytest.fixture
def create_chapter(tmp_path, monkeypatch):
    """Create a chapter as a script in `tmp_path` would, with command-line `arguments`."""
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setenv("NMT_RUNS", str(tmp_path / "runs"))
    monkeypatch.delenv("NMT_SEED", raising=False)

    def create_chapter(*arguments, name="example"):
        monkeypatch.setattr(sys, "argv", [str(tmp_path / f"{name}.py"), *arguments])
        return Chapter(name)

    return create_chapter


def test_cache_reuses_only_runs_with_equal_data_settings_and_code(tmp_path, monkeypatch):
    def train_model(corpus=CORPUS, **overrides):
        return train_cached(tmp_path, corpus, **{"steps": 1, "width": 8} | overrides).directory

    first_directory = train_model()
    modification_time = (first_directory / "model.safetensors").stat().st_mtime_ns
    assert (train_model() / "model.safetensors").stat().st_mtime_ns == modification_time
    other_directories = [train_model(seed=2), train_model(replace(CORPUS, train=CORPUS.train[1:]))]
    monkeypatch.setattr("nmt_core.course.cache.hash_library_code", lambda: "edited")
    assert len({first_directory, *other_directories, train_model()}) == 4


def test_code_hash_ignores_comments_docstrings_course_and_cli(tmp_path):
    def hash_after_writing(package, code):
        (tmp_path / package).mkdir(exist_ok=True)
        (tmp_path / package / "module.py").write_text(code)
        return hash_library_code.__wrapped__(tmp_path)

    original_hash = hash_after_writing("layers", '"""A."""\nx = 1')
    assert hash_after_writing("layers", '"""B."""\nx = 1  # one') == original_hash
    assert hash_after_writing("course", "x = 2") == original_hash
    assert hash_after_writing("cli", "x = 2") == original_hash
    assert hash_after_writing("layers", '"""A."""\nx = 2') != original_hash


@pytest.mark.parametrize(
    ("scale", "expected_files"),
    [("toy", []), ("laptop", ["example.json"]), ("full", ["example.full.json"])],
)
def test_record_is_saved_after_each_row(tmp_path, create_chapter, scale, expected_files):
    chapter = create_chapter("--scale", scale)
    result = score(["a b c d"], ["a b c d e"])
    for row_count in (1, 2):
        chapter.record("system", CORPUS, "test", result, steps=3)
        assert [path.name for path in tmp_path.glob("results/*")] == expected_files
        if expected_files:
            rows = chapter.recorded(scale)["rows"]
            assert (len(rows), rows[0]["bleu"], rows[0]["pair"]) == (
                row_count,
                result.bleu,
                "en-de",
            )


def test_cached_run_time_is_counted_once(create_chapter):
    run = create_chapter("--scale", "laptop").train(CORPUS, steps=1, width=8)
    run.update_record(result=run.record["result"] | {"seconds": 1000})
    chapter = create_chapter("--scale", "laptop")
    for _ in range(2):
        chapter.train(CORPUS, steps=1, width=8)
    chapter.record("system", CORPUS, "test")
    assert chapter.recorded()["seconds"] == pytest.approx(1000, abs=100)


def test_seed_flag_overrides_the_environment_and_reaches_training(create_chapter, monkeypatch):
    assert create_chapter().seed == 1
    monkeypatch.setenv("NMT_SEED", "2")
    assert create_chapter().seed == 2
    run = create_chapter("--seed", "3").train(CORPUS, steps=1, width=8)
    assert run.directory == create_chapter().train(CORPUS, steps=1, width=8, seed=3).directory
    monkeypatch.setenv("NMT_SEED", "two")
    with pytest.raises(UserError, match="NMT_SEED must be an integer, but is 'two'"):
        create_chapter()


def test_seed_lists_of_different_seeds_are_disjoint(create_chapter):
    assert create_chapter().list_seeds(3) == [1, 2, 3]
    assert create_chapter("--seed", "2").list_seeds(3) == [4, 5, 6]


def test_another_seed_does_not_replace_the_record(tmp_path, create_chapter):
    create_chapter("--scale", "laptop", "--seed", "2").record("system", CORPUS, "test")
    assert not (tmp_path / "results").exists()
    record = json.loads((tmp_path / "runs/results/seed-2/example.json").read_bytes())
    assert record["command"] == "python chapters/example.py --scale laptop --seed 2"


def test_copied_chapter_prefers_a_local_record_to_the_installed_one(tmp_path, create_chapter):
    chapter = create_chapter(name="01_first_translator")
    assert chapter.recorded() == FIRST_RECORD
    assert chapter.noise_floor() > 0
    (tmp_path / "results").mkdir()
    (tmp_path / "results" / "01_first_translator.json").write_text('{"rows": []}')
    assert chapter.recorded() == {"rows": []}


def test_copied_chapter_finds_its_record_in_the_wheel(tmp_path):
    build_command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build_command, cwd=ROOT, check=True, capture_output=True)
    site_packages = tmp_path / "site-packages"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site_packages)
    assert not (site_packages / "chapters").exists()
    script = tmp_path / "copied.py"
    script.write_text(
        "import json, nmt_core.course\n"
        "record = nmt_core.course.Chapter('01_first_translator').recorded()\n"
        "print(json.dumps([nmt_core.__file__, record]))\n"
    )
    environment = os.environ | {"PYTHONPATH": str(site_packages)}
    output = subprocess.check_output([sys.executable, script], cwd=tmp_path, env=environment)
    assert json.loads(output) == [str(site_packages / "nmt_core" / "__init__.py"), FIRST_RECORD]
