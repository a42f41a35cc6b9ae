"""The output directory of `nmt system`, with stub files in place of trained systems."""

import os
import shutil
from itertools import count

import pytest

from nmt_core import UserError
from nmt_core.pipelines.system.directory import (
    MANIFEST_FILE,
    lock_output_directory,
    publish_outputs,
)


def write_files(root, contents):
    for name, text in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def read_files(root):
    paths = (path for path in root.rglob("*") if path.is_file())
    return {path.relative_to(root).as_posix(): path.read_text() for path in paths}


def get_system_files(version):
    return {
        "system.json": f"system {version}",
        "subwords.model": f"subwords {version}",
        f"model-{version}/model.safetensors": f"weights {version}",
    }


def build_system(directory, version, stages="ae", during_training=lambda: None):
    """Lock, fill and publish `directory` as `system` does."""
    with lock_output_directory(directory):
        write_files(directory, {"stages/texts-0123456789/done.json": "{}"})
        cached_system = directory / f"stages/reranker-{version}/system"
        write_files(cached_system, get_system_files(version))
        during_training()
        names = ["report.html", "results.json", "test.oracle.txt"]
        names += [f"test.{stage}.txt" for stage in stages]
        publish_outputs(directory, cached_system, dict.fromkeys(names, f"v{version}".encode()))


@pytest.mark.parametrize(
    "names",
    [
        ["stages/plan.txt", "final/thesis.txt"],
        ["stages/texts-old/a.txt", "results.json", "report.html"],
        ["system.lock", "final/thesis.txt"],
    ],
)
def test_foreign_directory_is_refused_and_unchanged(tmp_path, refused, names):
    contents = dict.fromkeys(names, "user data")
    write_files(tmp_path, contents)
    with refused("not a system's"):
        build_system(tmp_path, 1)
    assert read_files(tmp_path) == contents


def test_second_run_replaces_generated_files_and_keeps_user_files(tmp_path):
    build_system(tmp_path, 1, stages="abe")
    user_files = dict.fromkeys(["thesis.txt", "model-1/notes.txt", "data/a.txt"], "user data")
    write_files(tmp_path / "final", user_files)
    write_files(tmp_path, {"test.user.txt": "user data", "report.html.partial": "user data"})
    build_system(tmp_path, 2)
    assert read_files(tmp_path / "final") == get_system_files(2) | user_files
    contents = read_files(tmp_path)
    assert contents["report.html"] == contents["test.a.txt"] == "v2"
    assert contents["test.user.txt"] == contents["report.html.partial"] == "user data"
    assert "test.b.txt" not in contents


@pytest.mark.parametrize("is_during_training", [False, True])
@pytest.mark.parametrize(
    "name", ["report.html", "results.json", "test.a.txt", "test.b.txt", "final/subwords.model"]
)
def test_users_file_with_an_output_name_is_refused_and_kept(
    tmp_path, refused, name, is_during_training
):
    def write_user_file():
        write_files(tmp_path, {name: "user data"})

    build_system(tmp_path, 1)
    if not is_during_training:
        write_user_file()
    with refused(tmp_path / name, "outside nmt system"):
        build_system(tmp_path, 2, during_training=write_user_file)
    assert (tmp_path / name).read_text() == "user data"
    assert (tmp_path / "final/system.json").read_text() == "system 1"
    (tmp_path / name).unlink()
    build_system(tmp_path, 2)
    assert read_files(tmp_path / "final") == get_system_files(2)


@pytest.mark.parametrize("has_manifest", [True, False])
def test_only_copy_of_a_system_is_not_replaced(tmp_path, refused, has_manifest):
    directory = tmp_path / "out"
    build_system(directory, 1)
    shutil.rmtree(directory / "stages")
    if not has_manifest:
        (directory / MANIFEST_FILE).unlink()
    before = read_files(directory)
    with refused(directory / "final", "no copy"):
        build_system(directory, 2)
    assert read_files(directory) == before
    (directory / "final").rename(tmp_path / "first")
    build_system(directory, 2)
    assert read_files(directory / "final") == get_system_files(2)


def test_only_copy_of_a_model_is_not_removed(tmp_path):
    build_system(tmp_path, 1)
    (tmp_path / "stages/reranker-1/system/model-1/model.safetensors").unlink()
    build_system(tmp_path, 2)
    assert (tmp_path / "final/model-1/model.safetensors").read_text() == "weights 1"


@pytest.mark.parametrize("name", ["final", "report.html"])
def test_symlinked_output_is_refused_and_kept(tmp_path, refused, name):
    directory, target = tmp_path / "out", tmp_path / "elsewhere"
    build_system(directory, 1)
    (directory / name).rename(target)
    (directory / name).symlink_to(target)
    before = read_files(tmp_path)
    with refused(directory / name):
        build_system(directory, 2)
    assert read_files(tmp_path) == before and (directory / name).is_symlink()


def test_outputs_without_a_manifest_are_backed_up_only_if_they_change(tmp_path):
    build_system(tmp_path, 1)
    (tmp_path / MANIFEST_FILE).unlink()  # as version 0.2.0 left it
    write_files(tmp_path, {"report.html": "edited", "report.html.backup-1": "user data"})
    build_system(tmp_path, 1)
    backups = {name: text for name, text in read_files(tmp_path).items() if "backup" in name}
    assert backups == {"report.html.backup-1": "user data", "report.html.backup-2": "edited"}
    assert (tmp_path / "report.html").read_text() == "v1"


def test_publishing_resumes_after_a_failure_at_any_write(tmp_path, monkeypatch):
    def inject_write_failure(failing_index):
        indices = count()

        def failing_fsync(descriptor):
            if next(indices) == failing_index:
                raise OSError(28, "No space left on device")

        monkeypatch.setattr(os, "fsync", failing_fsync)

    for failing_index in count():
        directory = tmp_path / str(failing_index)
        build_system(directory, 1, stages="abe")
        inject_write_failure(failing_index)
        try:
            build_system(directory, 2)
        except UserError as error:
            assert "No space left" in str(error)
        else:
            break
        build_system(directory, 3)
        assert read_files(directory / "final") == get_system_files(3)
        assert {path.read_text() for path in directory.glob("test.*")} == {"v3"}
    assert failing_index == 10  # 3 files of final/, 5 reports, and the manifest twice
