import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from nmt_core import files
from nmt_core.files import (
    acquire_lock,
    atomic_write,
    create_directory_atomically,
    remove_own_files,
    write_bytes,
)


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.fixture(params=["hard links", "no hard links"])
def file_system(request, monkeypatch):
    def reject_link(source, destination):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    if request.param == "no hard links":
        monkeypatch.setattr(os, "link", reject_link)


def test_atomic_write_keeps_a_users_partial_file(tmp_path, file):
    draft = file("out.partial", "user data")
    write_bytes(tmp_path / "out", b"new")
    assert draft.read_text() == "user data"
    assert list_names(tmp_path) == ["out", "out.partial"]


@pytest.mark.parametrize("name", ["out", "[a]*?", "x" * 255])
def test_atomic_write_without_overwrite_creates_the_file(tmp_path, file_system, name):
    write_bytes(tmp_path / name, b"new", overwrite=False)
    assert (tmp_path / name).read_bytes() == b"new"
    assert list_names(tmp_path) == [name]


def test_atomic_write_keeps_a_file_created_during_the_write(tmp_path, file, refused, file_system):
    with refused(tmp_path / "out", "exists"), atomic_write(tmp_path / "out", overwrite=False):
        file("out", "user data")
    assert (tmp_path / "out").read_text() == "user data"
    assert list_names(tmp_path) == ["out"]


def test_dangling_symlink_is_neither_replaced_nor_followed(tmp_path, refused, file_system):
    link = tmp_path / "out"
    link.symlink_to("target")
    with refused(link, "exists"):
        write_bytes(link, b"new", overwrite=False)
    with refused(link, "exists"), create_directory_atomically(link):
        pass
    assert link.is_symlink() and list_names(tmp_path) == ["out"]


def test_concurrent_writers_never_mix_their_content(tmp_path, refused):
    path = tmp_path / "out"
    with refused("cannot write", path), atomic_write(path) as first:
        first.write(b"first")
        write_bytes(path, b"second")
    assert path.read_bytes() == b"second"


@pytest.mark.parametrize("user_files", [[], ["thesis.txt"]])
def test_create_directory_atomically_keeps_a_directory_created_meanwhile(
    tmp_path, refused, user_files
):
    path = tmp_path / "out"
    with refused(path, "exists"), create_directory_atomically(path) as temporary:
        (temporary / "model").touch()
        path.mkdir()
        for name in user_files:
            (path / name).touch()
    assert list_names(path) == user_files
    assert list_names(tmp_path) == ["out"]


@pytest.mark.parametrize("writer", [atomic_write, create_directory_atomically])
def test_repeated_kills_do_not_accumulate_temporary_files(tmp_path, writer):
    code = (
        f"import os, pathlib, sys; from nmt_core.files import {writer.__name__} as writer\n"
        "with writer(pathlib.Path(sys.argv[1])): os._exit(9)"
    )
    for _ in range(2):
        assert subprocess.run([sys.executable, "-c", code, tmp_path / "out"]).returncode == 9
        assert len(list_names(tmp_path)) == 1
    with writer(tmp_path / "out"):
        pass
    assert list_names(tmp_path) == ["out"]


def deny_renames(monkeypatch, failure_count):
    """Imitate Windows while another program has the destination open. Return the delays slept."""
    delays = []
    replace = Path.replace

    def replace_or_deny(source, destination):
        if len(delays) < failure_count:
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(source, destination)

    monkeypatch.setattr(Path, "replace", replace_or_deny)
    monkeypatch.setattr(files.time, "sleep", delays.append)
    return delays


def test_rename_over_an_open_file_is_retried(file, monkeypatch):
    path = file("out", "old")
    delays = deny_renames(monkeypatch, 3)
    write_bytes(path, b"new")
    assert path.read_text() == "new" and len(delays) == 3


def test_rename_retries_are_bounded_and_keep_the_old_content(file, monkeypatch, refused):
    path = file("out", "old")
    delays = deny_renames(monkeypatch, 1000)
    with refused(path, "Access is denied"):
        write_bytes(path, b"new")
    assert path.read_text() == "old" and sum(delays) < 20
    assert list_names(path.parent) == ["out"]


def test_remove_own_files_removes_the_directory_only_when_empty(tmp_path, file):
    directory = tmp_path / "step"
    directory.mkdir()
    file("step/model", "weights")
    notes = file("step/notes", "user data")
    remove_own_files(directory, ["model", "absent"])
    assert list_names(directory) == ["notes"]
    notes.unlink()
    file("step/.nmt-0123456789ab-01234567.partial", "left by a kill")
    remove_own_files(directory, ["model"])
    assert not directory.exists()


def test_remove_own_files_ignores_symlinks(tmp_path, file):
    (tmp_path / "target").mkdir()
    model = file("target/model", "user data")
    (tmp_path / "link").symlink_to(tmp_path / "target")
    (tmp_path / "model").symlink_to(model)
    remove_own_files(tmp_path / "link", ["model"])
    remove_own_files(tmp_path, ["model", "target"])
    assert (tmp_path / "model").read_text() == "user data"
    assert list_names(tmp_path) == ["link", "model", "target"]


def test_acquire_lock_refuses_a_users_file_or_symlink(tmp_path, file, refused):
    (tmp_path / "link").symlink_to("absent")
    for path in (file("lock", "user data"), tmp_path / "link"):
        with refused(path, "not an nmt_core lock file"), acquire_lock(path, "taken"):
            pass
    assert (tmp_path / "lock").read_text() == "user data"
    assert list_names(tmp_path) == ["link", "lock"]
