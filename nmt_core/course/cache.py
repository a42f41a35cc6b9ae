"""A cache of training runs, keyed by their data, their settings and the library's code."""

import ast
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock

from nmt_core.data.corpora import Corpus
from nmt_core.distributed import DistributedContext
from nmt_core.files import hash_json
from nmt_core.pipelines.system.command import System, system
from nmt_core.pipelines.train import train
from nmt_core.pipelines.train_lm import train_lm
from nmt_core.training.run import Run

LIBRARY_DIRECTORY = Path(__file__).parent.parent
UNHASHED_PACKAGES = ("cli", "course")  # training does not depend on them


def get_runs_directory(root: Path) -> Path:
    """Return the directory in the environment variable `NMT_RUNS`, or else `root`/runs."""
    return Path(os.environ.get("NMT_RUNS") or root / "runs")


@cache
def hash_library_code(library_directory: Path = LIBRARY_DIRECTORY) -> str:
    """Hash the code that training can depend on, ignoring comments and docstrings."""
    code_by_path = {}
    for path in library_directory.rglob("*.py"):
        relative_path = path.relative_to(library_directory)
        if relative_path.parts[0] in UNHASHED_PACKAGES:
            continue
        tree = ast.parse(path.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value.value = ""
        code_by_path[relative_path.as_posix()] = ast.unparse(tree)
    return hash_json(code_by_path)


@contextmanager
def _lock_cache_entry(cache_directory: Path, prefix: str, request: list[Any]) -> Iterator[Path]:
    """Yield the output directory for `request`, blocking while another process holds its lock."""
    key = hash_json([*request, hash_library_code()])[:16]
    output_directory = cache_directory / f"{prefix}{key}"
    is_main_process = DistributedContext.get_current().is_main_process
    with FileLock(f"{output_directory}.lock") if is_main_process else nullcontext():
        yield output_directory


def build_system_cached(cache_directory: Path, **options: Any) -> System:
    """Call `nmt_core.system` with `options`, resuming or reusing an entry of the cache."""
    with _lock_cache_entry(cache_directory, "system-", [options]) as output_directory:
        return system(out=output_directory, **options)


def train_lm_cached(
    cache_directory: Path, train_lines: list[str], valid_lines: list[str], **settings: Any
) -> Run:
    """Call `nmt_core.train_lm` with `settings`, resuming or reusing an entry of the cache."""
    request = [train_lines, valid_lines, settings]
    with _lock_cache_entry(cache_directory, "lm-", request) as output_directory:
        return train_lm(train_lines, valid_lines, out=output_directory, **settings)


def train_cached(cache_directory: Path, corpus: Corpus, **settings: Any) -> Run:
    """Call `nmt_core.train` on `corpus`, resuming or reusing an entry of the cache."""
    languages: dict[str, Any] = {"src_lang": corpus.src_lang, "tgt_lang": corpus.tgt_lang}
    request = [corpus.train, corpus.valid, languages, settings]
    with _lock_cache_entry(cache_directory, "", request) as output_directory:
        return train(corpus.train, corpus.valid, out=output_directory, **languages | settings)
