"""Processing many lines in shards, which are divided among ranks and survive an interruption."""

import bz2
import gzip
import lzma
import re
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import batched
from pathlib import Path
from typing import Any, BinaryIO

from tqdm import tqdm

from nmt_core.distributed import DistributedContext
from nmt_core.files import (
    atomic_write,
    hash_json,
    is_temporary,
    remove_own_files,
    wrap_write_errors,
    write_lines,
)

LINES_PER_SHARD = 2048
LOCK_FILE = "lock"
SHARD_NAME = re.compile(r"[0-9a-f]{32}\.shard(\.partial)?")  # version 0.2.0 left .partial files


def get_shard_directory(output: Path) -> Path:
    """Return the directory that holds the shards of the file `output` until it is complete."""
    return Path(f"{output}.shards")


def write_in_shards[T](
    items: Iterable[T],
    process_shard: Callable[[Sequence[T], int], Iterable[str]],
    cache_key: Any,
    output: Path,
    min_shard_size: int = 0,
    *,
    overwrite: bool = False,
) -> None:
    """Write one line for each item to `output`, reusing the shards of an interrupted call.

    Args:
        items: The inputs, which every rank iterates over.
        process_shard: Returns the lines for a shard's items, given the number of the first, from 1.
        cache_key: JSON data with everything but the items that determines the lines. A shard is
            named by a hash of this and of its items, so a stale one is never used.
        output: The file to write. It is compressed if its suffix is .gz, .bz2 or .xz.
        min_shard_size: The number of items in a shard, if it exceeds `LINES_PER_SHARD`.
        overwrite: Whether to replace an existing `output`, which is otherwise an error.
    """
    distributed = DistributedContext.get_current()
    directory = get_shard_directory(output)
    shard_size = max(LINES_PER_SHARD, min_shard_size)
    with wrap_write_errors(directory):
        directory.mkdir(exist_ok=True)
    hide_progress = None if distributed.is_main_process else True  # None: unless on a terminal
    progress = tqdm(items, unit=" lines", disable=hide_progress, leave=False)
    shard_paths = []
    for index, shard_items in enumerate(batched(progress, shard_size)):
        digest = hash_json([cache_key, index, shard_items])
        path = directory / f"{digest[:32]}.shard"
        shard_paths.append(path)
        if index % distributed.world_size == distributed.rank and not path.exists():
            write_lines(path, process_shard(shard_items, 1 + index * shard_size))
    distributed.run_on_main_process(lambda: _concatenate_shards(shard_paths, output, overwrite))


def clear_shards(output: Path) -> None:
    """Remove the shards of `output`, and their directory unless it holds a user's files."""
    directory = get_shard_directory(output)
    with suppress(OSError):  # `output` is complete, so a failure here loses nothing
        for path in list(directory.iterdir()):
            if SHARD_NAME.fullmatch(path.name) or is_temporary(path):
                path.unlink()
        if all(path.name == LOCK_FILE for path in directory.iterdir()):
            remove_own_files(directory, [LOCK_FILE])


def _concatenate_shards(shard_paths: list[Path], output: Path, overwrite: bool) -> None:
    with (
        atomic_write(output, overwrite=overwrite) as file,
        _open_compressor(file, output.suffix) as stream,
    ):
        for path in shard_paths:
            with path.open("rb") as shard:
                shutil.copyfileobj(shard, stream)


def _open_compressor(file: BinaryIO, suffix: str) -> AbstractContextManager[Any]:
    """Return a stream that writes to `file` with the compression that `suffix` names, if any."""
    match suffix.lower():
        case ".gz":  # with no name or time in its header, equal text gives equal bytes
            return gzip.GzipFile(filename="", mode="wb", fileobj=file, mtime=0)
        case ".bz2":
            return bz2.BZ2File(file, "wb")
        case ".xz":
            return lzma.LZMAFile(file, "wb")
        case _:
            return nullcontext(file)
