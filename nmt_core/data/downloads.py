"""Fetching the files in downloads.tsv (name, SHA-256, address), or finding them already there."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import BinaryIO
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen

from nmt_core.data.text_io import iter_lines
from nmt_core.errors import UserError
from nmt_core.files import acquire_lock, atomic_write, hash_file
from nmt_core.log import log

MANIFEST_PATH = Path(__file__).with_name("downloads.tsv")
RETRY_DELAYS = (1, 2, 5, 15)  # seconds, after consecutive attempts that got no further
CHUNK_SIZE = 2**16  # bytes


def get_download_directory() -> Path:
    return Path(os.environ.get("NMT_DOWNLOADS") or "~/.cache/nmt_core").expanduser()


def load_manifest() -> dict[str, list[str]]:
    return {name: rest for name, *rest in (line.split("\t") for line in iter_lines(MANIFEST_PATH))}


def fetch_file(name: str) -> Path:
    """The verified local copy of a file in the catalogue."""
    sha256, url = load_manifest()[name]
    return download_file(url, sha256, get_download_directory() / name)


def download_file(url: str, checksum: str | None, path: Path) -> Path:
    """`path` appears only when it is whole and, if its SHA-256 or MD5 is known, right."""
    if not path.exists():
        lock_path = path.with_name(f".{path.name}.nmt-lock")
        try:
            with acquire_lock(lock_path, if_taken=None):  # one rank downloads while the others wait
                if not path.exists():
                    _download_and_verify(url, checksum, path)
                    return path
        finally:
            with suppress(OSError):
                lock_path.unlink()
    if not _has_checksum(path, checksum):
        raise UserError(f"{path} has the wrong checksum; delete it to download it again")
    return path


def _download_and_verify(url: str, checksum: str | None, path: Path) -> None:
    log.info(f"downloading {url}")
    with atomic_write(path, overwrite=False) as file:
        try:
            _download_with_retries(url, file)
            file.flush()
            if not _has_checksum(Path(file.name), checksum):
                raise _TransferError("wrong checksum", is_transient=False)
        except _TransferError as error:
            hint = f"you can put a copy at {path}"
            raise UserError(f"cannot download {url} ({error}); {hint}") from error


class _TransferError(Exception):
    """A failure of the network or the server, as opposed to one of the local disk."""

    def __init__(self, cause: object, is_transient: bool) -> None:
        super().__init__(cause)
        self.is_transient = is_transient


def _download_with_retries(url: str, file: BinaryIO) -> None:
    """Write the content of `url` to `file`, continuing after transient failures."""
    transfer, delays, largest_size = _Transfer(url), iter(RETRY_DELAYS), 0
    while True:
        try:
            for offset, chunk in transfer.read_chunks(file.tell()):
                file.seek(offset)
                file.write(chunk)
        except _TransferError as error:
            if file.tell() > largest_size:
                delays, largest_size = iter(RETRY_DELAYS), file.tell()
            delay = next(delays, None)
            if delay is None or not error.is_transient:
                raise
            log.info(f"download interrupted ({error}); retrying in {delay} s")
            time.sleep(delay)
        else:
            file.truncate()  # an earlier attempt may have written a longer version
            return


class _Transfer:
    """The HTTP requests for one file."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.has_connected = False
        self.version: str | None = None  # the ETag or date of the content received so far

    def read_chunks(self, offset: int) -> Iterator[tuple[int, bytes]]:
        """Yield (offset, chunk) from `offset` on, or from 0 if the server cannot resume there."""
        from tqdm import tqdm

        # With If-Range, a server whose file has changed sends the whole of the new one.
        headers = {"Range": f"bytes={offset}-", "If-Range": self.version} if self.version else {}
        try:
            with urlopen(Request(self.url, headers=headers), timeout=60) as response:
                self.has_connected = True
                if response.status != HTTPStatus.PARTIAL_CONTENT:
                    offset = 0
                    self.version = response.headers["ETag"] or response.headers["Last-Modified"]
                length = getattr(response, "length", None)
                size = None if length is None else offset + length
                with tqdm(
                    total=size, initial=offset, unit="B", unit_scale=True, disable=None, leave=False
                ) as progress_bar:
                    yield offset, b""  # moves to `offset` even if the body is empty
                    while chunk := response.read(CHUNK_SIZE):
                        yield offset, chunk
                        offset += len(chunk)
                        progress_bar.update(len(chunk))
        except HTTPError as error:
            error.close()
            raise _TransferError(error, error.code >= 500 or error.code in (408, 429)) from error
        except URLError as error:  # at the first attempt, this machine is probably offline
            raise _TransferError(error, is_transient=self.has_connected) from error
        except (OSError, HTTPException) as error:
            raise _TransferError(error, is_transient=True) from error
        if size is not None and offset < size:
            raise _TransferError("cut short", is_transient=True)


def _has_checksum(path: Path, checksum: str | None) -> bool:
    return not checksum or checksum == hash_file(path, "md5" if len(checksum) == 32 else "sha256")
