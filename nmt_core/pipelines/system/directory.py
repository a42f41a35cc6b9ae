"""The output directory of `nmt system`: replacing generated files, and never a user's.

A report or translation counts as generated if the manifest lists its checksum. A file in final/
is replaced or removed only if stages/ holds an identical copy of it.
"""

import filecmp
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from nmt_core.errors import UserError
from nmt_core.files import (
    acquire_lock,
    atomic_write,
    hash_file,
    is_temporary,
    read_json,
    remove_own_files,
    rename_without_overwriting,
    wrap_load_errors,
    wrap_write_errors,
    write_bytes,
    write_json,
)
from nmt_core.log import log
from nmt_core.models.serialization import FINAL_DIRECTORY, SYSTEM_FILE

CACHE_DIRECTORY = "stages"
LOCK_FILE = "system.lock"
MANIFEST_FILE = ".nmt-outputs.json"
REPORT_FILE = "report.html"
RESULTS_FILE = "results.json"
TEST_TEXT_NAMES = ("a", "b", "c", "d", "e", "oracle", "source", "reference")
OUTPUT_NAMES = (REPORT_FILE, RESULTS_FILE, *(f"test.{name}.txt" for name in TEST_TEXT_NAMES))

Manifest = dict[str, list[str]]  # file name -> SHA-256 of each generated version that it may hold


@contextmanager
def lock_output_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` for one system, or raise `UserError` if that could lose a user's file."""
    with wrap_write_errors(directory):
        is_new = _is_unused(directory)
        if not is_new and not _is_system_directory(directory):
            raise UserError(
                f"--out {directory} exists and is not a system's directory; "
                "expected a new or empty directory, or one written by nmt system"
            )
    with acquire_lock(directory / LOCK_FILE, f"another process is building {directory}"):
        with wrap_write_errors(directory):
            if is_new and not (directory / MANIFEST_FILE).exists():
                write_json(directory / MANIFEST_FILE, {})
            _check_outputs(directory)
        yield


def publish_outputs(directory: Path, cached_system: Path, contents: dict[str, bytes]) -> None:
    """Copy `cached_system` to final/ in `directory`, and write `contents` (by name) beside it."""
    with wrap_write_errors(directory):
        _check_outputs(directory)  # again, since hours may have passed
        _update_final(directory, cached_system)
        _update_reports(directory, contents)


def _is_unused(directory: Path) -> bool:
    if not os.path.lexists(directory):
        return True
    return directory.is_dir() and all(
        path.name == LOCK_FILE or is_temporary(path) for path in directory.iterdir()
    )


def _is_system_directory(directory: Path) -> bool:
    """Recognize the manifest or, since version 0.2.0 wrote none, a stage or the outputs."""
    return (
        (directory / MANIFEST_FILE).is_file()
        or any(directory.glob(f"{CACHE_DIRECTORY}/texts-" + 10 * "[0-9a-f]"))
        or all(
            (directory / name).is_file() for name in (RESULTS_FILE, REPORT_FILE, "test.oracle.txt")
        )
    )


def _read_manifest(directory: Path) -> Manifest | None:
    path = directory / MANIFEST_FILE
    if not path.exists():
        return None
    with wrap_load_errors(path):
        return {name: list(checksums) for name, checksums in read_json(path).items()}


def _check_outputs(directory: Path) -> None:
    """Raise `UserError` if publishing would replace a file that has no cached copy."""
    final_directory = directory / FINAL_DIRECTORY
    if final_directory.is_symlink() or final_directory.is_file():
        raise _build_conflict_error(final_directory)
    if (final_directory / SYSTEM_FILE).exists() and not _has_cached_copy(
        directory, Path(SYSTEM_FILE)
    ):
        raise UserError(
            f"{final_directory} holds a system of which {directory / CACHE_DIRECTORY} has no copy; "
            "move it elsewhere, or use another --out"
        )
    manifest = _read_manifest(directory)
    if manifest is None:
        return
    for name in OUTPUT_NAMES:
        path = directory / name
        is_generated = _is_regular_file(path) and hash_file(path) in manifest.get(name, [])
        if os.path.lexists(path) and not is_generated:
            raise _build_conflict_error(path)


def _build_conflict_error(path: Path) -> UserError:
    return UserError(f"{path} was added or changed outside nmt system; move it and rerun")


def _is_regular_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _list_cached_systems(directory: Path) -> list[Path]:
    return list(directory.glob(f"{CACHE_DIRECTORY}/reranker-*/system"))


def _has_cached_copy(directory: Path, relative_path: Path) -> bool:
    """Return whether a system in stages/ has a separate copy of final/`relative_path`."""
    path = directory / FINAL_DIRECTORY / relative_path
    if not _is_regular_file(path) or path.parent.is_symlink():
        return False
    copies = (system / relative_path for system in _list_cached_systems(directory))
    return any(
        copy.is_file() and copy.resolve() != path.resolve() and _has_same_content(copy, path)
        for copy in copies
    )


def _has_same_content(first: Path, second: Path) -> bool:
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)


def _list_files(root: Path) -> list[Path]:
    """Return the paths, relative to `root`, of all the files under it."""
    return sorted(path.relative_to(root) for path in root.rglob("*") if path.is_file())


def _update_final(directory: Path, cached_system: Path) -> None:
    """Make final/ a copy of `cached_system`, file by file, so that a user's files there stay."""
    final_directory = directory / FINAL_DIRECTORY
    new_files = _list_files(cached_system)
    changed_files = [
        path
        for path in new_files
        if not _has_same_content(cached_system / path, final_directory / path)
    ]
    for path in changed_files:
        if os.path.lexists(final_directory / path) and not _has_cached_copy(directory, path):
            raise _build_conflict_error(final_directory / path)

    # system.json names the models, so replace it after copying the new ones and before
    # removing the old ones.
    for path in sorted(changed_files, key=lambda path: path.name == SYSTEM_FILE):
        (final_directory / path).parent.mkdir(parents=True, exist_ok=True)
        with (
            (cached_system / path).open("rb") as source,
            atomic_write(final_directory / path) as copy,
        ):
            shutil.copyfileobj(source, copy)
    for path in _list_files(final_directory):
        if path not in new_files and _has_cached_copy(directory, path):
            remove_own_files(final_directory / path.parent, [path.name])


def _update_reports(directory: Path, contents: dict[str, bytes]) -> None:
    """Write `contents`, and remove the outputs of earlier runs that are not among them."""
    old_manifest = _read_manifest(directory)
    if old_manifest is None:
        _back_up_changed_outputs(directory, contents)
    new_manifest = {name: [hashlib.sha256(data).hexdigest()] for name, data in contents.items()}
    # A kill may leave some old and some new files, so the manifest temporarily lists both.
    both_versions = {
        name: (old_manifest or {}).get(name, []) + new_manifest.get(name, [])
        for name in OUTPUT_NAMES
    }
    write_json(directory / MANIFEST_FILE, both_versions)
    for name, data in contents.items():
        write_bytes(directory / name, data)
    remove_own_files(directory, set(OUTPUT_NAMES) - contents.keys())
    write_json(directory / MANIFEST_FILE, new_manifest)


def _back_up_changed_outputs(directory: Path, contents: dict[str, bytes]) -> None:
    """Rename each output that differs from `contents`: without a manifest, it may be a user's."""
    for name in OUTPUT_NAMES:
        path = directory / name
        is_unchanged = _is_regular_file(path) and path.read_bytes() == contents.get(name)
        if os.path.lexists(path) and not is_unchanged:
            candidates = (directory / f"{name}.backup-{number}" for number in count(1))
            backup = next(candidate for candidate in candidates if not os.path.lexists(candidate))
            rename_without_overwriting(path, backup)
            log.warning(f"the earlier {path} is kept as {backup.name}")
