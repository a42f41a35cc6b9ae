"""Atomic writes: a kill or a full disk never leaves a partial file, and no user's file is lost.

Content is written under a temporary name that only this module uses, and then renamed.
"""

import hashlib
import json
import os
import re
import secrets
import shutil
import time
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from nmt_core.errors import UserError

PathLike = str | os.PathLike[str]

# The first number is a hash of the destination's name, and the second is random.
TEMPORARY_NAME = re.compile(r"\.nmt-[0-9a-f]{12}-[0-9a-f]{8}\.partial")
RENAME_RETRY_DELAYS = (0.05, 0.1, 0.2, 0.5, 1, 2, 4, 8)  # seconds


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` into a `UserError` that names `path`, as a full disk's does not."""
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error


@contextmanager
def atomic_write(path: Path, *, overwrite: bool = True) -> Iterator[BinaryIO]:
    """Yield a temporary file, then sync it and rename it to `path`, which is never partial.

    Pass `overwrite=False` for a path that the user chose. A file that is there, even one that
    appeared during the write, is then kept, and a `UserError` is raised.
    """
    with wrap_write_errors(path), _temporary_path(path) as temporary:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if overwrite:
            _rename_with_retries(temporary, path)
        else:
            rename_without_overwriting(temporary, path)


@contextmanager
def create_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary directory to fill, then rename it to `path`, which must not exist."""
    if os.path.lexists(path):
        raise UserError(f"{path} exists; use another --out")
    with wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with _temporary_path(path) as temporary:
            temporary.mkdir()
            yield temporary
            rename_without_overwriting(temporary, path)


def rename_without_overwriting(source: Path, destination: Path) -> None:
    """Rename the file or directory `source`, or raise `UserError` if `destination` exists."""
    try:
        os.link(source, destination)  # checks and creates in one atomic step
    except OSError:  # also for a directory, and on a file system without hard links
        if os.path.lexists(destination):
            raise UserError(
                f"{destination} exists and was not overwritten; move it and repeat the command"
            ) from None
        _rename_with_retries(source, destination)
    else:
        with suppress(PermissionError):  # on Windows, a virus scanner may have it open
            source.unlink()


def _rename_with_retries(source: Path, destination: Path) -> None:
    """Rename `source`. Windows denies this while another program has either path open."""
    for delay in RENAME_RETRY_DELAYS:
        with suppress(PermissionError):
            source.replace(destination)
            return
        time.sleep(delay)
    source.replace(destination)


@contextmanager
def _temporary_path(destination: Path) -> Iterator[Path]:
    """Yield an unused path beside `destination`, and remove whatever is there afterwards.

    What a killed process left for the same `destination` is removed first. If that process is in
    fact still running, its write fails: two writers never mix their content.
    """
    prefix = f".nmt-{hash_json(destination.name)[:12]}-"
    temporary = destination.with_name(f"{prefix}{secrets.token_hex(4)}.partial")
    for stale in list(destination.parent.glob(f"{prefix}*.partial")):
        with suppress(OSError):
            stale.rename(temporary)  # so that its writer cannot publish a half-deleted directory
            _remove_temporary(temporary)
    try:
        yield temporary
    finally:
        with suppress(OSError):
            _remove_temporary(temporary)


def _remove_temporary(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def is_temporary(path: Path) -> bool:
    """Return whether `path` is the temporary file or directory of an unfinished write."""
    return TEMPORARY_NAME.fullmatch(path.name) is not None


def remove_own_files(directory: Path, names: Iterable[str]) -> None:
    """Remove the files `names` from `directory`, and then `directory` if it is empty.

    Temporary files of unfinished writes are removed too. We create no symbolic links, so a link
    is neither removed nor followed.
    """
    if directory.is_symlink() or not directory.is_dir():
        return
    removable_names = set(names)
    with wrap_write_errors(directory):
        for path in list(directory.iterdir()):
            is_regular_file = path.is_file() and not path.is_symlink()
            if is_regular_file and (path.name in removable_names or is_temporary(path)):
                path.unlink(missing_ok=True)
    with suppress(OSError):  # it holds a file of the user's
        directory.rmdir()


@contextmanager
def acquire_lock(path: Path, if_taken: str | None) -> Iterator[None]:
    """Hold the lock file `path`, creating its directory. A process that dies releases it.

    If another process holds it, raise `UserError(if_taken)`, or wait if `if_taken` is None.
    """
    from filelock import FileLock, Timeout

    lock = FileLock(path, timeout=-1 if if_taken is None else 0)
    with wrap_write_errors(path.parent):
        # Our lock files are empty. Depending on its version, filelock truncates or deletes them.
        if path.is_symlink() or (path.exists() and path.stat().st_size > 0):
            raise UserError(f"{path} exists and is not an nmt_core lock file; move it elsewhere")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(if_taken) from None
    try:
        yield
    finally:
        lock.release()


def write_bytes(path: Path, content: bytes, *, overwrite: bool = True) -> None:
    """Write `content` to `path` atomically. `overwrite` is as in `atomic_write`."""
    with atomic_write(path, overwrite=overwrite) as file:
        file.write(content)


def encode_json(value: Any) -> bytes:
    """Return `value` as indented JSON in UTF-8."""
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode()


def write_json(path: Path, value: Any) -> None:
    """Write `value` to `path` atomically, as indented JSON."""
    write_bytes(path, encode_json(value))


@contextmanager
def wrap_load_errors(path: Path) -> Iterator[None]:
    """Convert any library's failure to load the saved file `path` into a `UserError`."""
    try:
        yield
    except UserError:
        raise
    except FileNotFoundError as error:
        raise UserError(f"{path} is missing") from error
    except Exception as error:
        cause = str(error).partition("\n")[0][:100]
        raise UserError(f"{path} is damaged or truncated ({cause})") from error


def hash_json(value: Any) -> str:
    """Return the SHA-256 hex digest of `value`, serialized as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def encode_line(line: str) -> bytes:
    """Return `line` as exactly one line of UTF-8, with its line feed."""
    return line.replace("\n", " ").encode() + b"\n"


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """Write `lines` to `path` atomically, each as exactly one line of UTF-8."""
    with atomic_write(path) as file:
        file.writelines(map(encode_line, lines))


def hash_file(path: Path, algorithm: str = "sha256") -> str:
    """Return the hex digest of the file `path`, by the hashlib `algorithm`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def read_json(path: Path) -> Any:
    """Return the parsed JSON file `path`. Raise `UserError` if it is missing or invalid."""
    with wrap_load_errors(path):
        return json.loads(path.read_text(encoding="utf-8-sig"))


def read_toml(path: PathLike) -> dict[str, Any]:
    """Return the parsed TOML file `path`, with each hyphen in a key replaced by an underscore."""
    try:
        return _normalize_keys(tomllib.loads(Path(path).read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise UserError(f"{path}: {error}") from error


def _normalize_keys(table: dict[str, Any]) -> dict[str, Any]:
    return {
        key.replace("-", "_"): _normalize_keys(value) if isinstance(value, dict) else value
        for key, value in table.items()
    }
