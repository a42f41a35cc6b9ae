import json
from pathlib import Path

import pytest

from nmt_core.training.run import Run

REQUEST = {"preset": "transformer", "train_sha256": "0"}


def lock_run(directory):
    with Run(directory).lock_directory(REQUEST):
        pass


def test_run_is_accepted_as_a_path(tmp_path):
    assert Path(Run(tmp_path), "config.json") == tmp_path / "config.json"


@pytest.mark.parametrize(
    "record", [{"request": "GET /"}, {"request": {"url": "/"}}, ["request"], "request", 3, None]
)
def test_foreign_run_json_is_refused_and_kept(tmp_path, file, refused, record):
    path = file("run.json", json.dumps(record))
    with refused("not a run's directory"):
        lock_run(tmp_path)
    assert json.loads(path.read_text()) == record
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    "name", ["config.json", "log.jsonl", "subwords.model", "words.json", "model.safetensors"]
)
def test_users_file_with_an_output_name_is_refused_and_kept(tmp_path, file, refused, name):
    lock_run(tmp_path)
    path = file(name, '{"user data": 1}\n')
    with refused(path, "not written by this run"):
        lock_run(tmp_path)
    assert path.read_text() == '{"user data": 1}\n'


def test_users_other_files_do_not_prevent_resuming(tmp_path, file):
    lock_run(tmp_path)
    paths = [
        file(name, "user data") for name in ("notes.txt", "run.json.partial", "training/notes")
    ]
    file("log.jsonl", '{"st')  # a kill during the first entry
    lock_run(tmp_path)
    assert [path.read_text() for path in paths] == ["user data"] * 3
