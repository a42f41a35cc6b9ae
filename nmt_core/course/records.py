"""Records: the JSON files that hold every result on real data that the course quotes."""

import platform
import subprocess
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

from nmt_core.course.cache import LIBRARY_DIRECTORY, hash_library_code
from nmt_core.course.rows import Rows
from nmt_core.devices import describe_device, select_device
from nmt_core.files import read_json, write_json

RECORDED_PACKAGES = ("nmt-core", "torch", "sentencepiece", "sacrebleu")
INSTALLED_RECORD_DIRECTORIES = (
    LIBRARY_DIRECTORY / "course" / "recorded",  # in a wheel; see pyproject.toml
    LIBRARY_DIRECTORY.parent / "chapters" / "results",  # in an editable install
)


class Recorder:
    """Builds the record at `path`. It is saved after each row, so a partial run is usable."""

    def __init__(self, path: Path, command: str, seed: int, is_main_process: bool) -> None:
        self.path = path
        self.is_main_process = is_main_process
        self.start_time = time.monotonic()
        self.cached_seconds: dict[Path, float] = {}  # by run directory
        versions = {package: version(package) for package in RECORDED_PACKAGES}
        self.content: dict[str, Any] = {
            "command": command,
            "commit": get_current_commit(),
            "library_sha256": hash_library_code(),
            "seed": seed,
            "data": {},
            "versions": {"python": platform.python_version()} | versions,
            "hardware": describe_hardware(),
            "seconds": 0,
            "rows": [],
            "curves": {},
            "samples": [],
        }

    def add_cached_time(self, run_directory: Path, seconds: float) -> None:
        """Count `seconds` that an earlier process spent on `run_directory`, once per run."""
        self.cached_seconds.setdefault(run_directory, seconds)

    def save(self) -> None:
        """Update the total time and, on the main process, write the file."""
        elapsed_seconds = time.monotonic() - self.start_time
        self.content["seconds"] = round(sum(self.cached_seconds.values()) + elapsed_seconds)
        if self.is_main_process:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_json(self.path, self.content)


def load_record(chapter_directory: Path, file_name: str) -> dict[str, Any]:
    """Load `file_name` from `chapter_directory`/results, or else from the installed package."""
    directories = (chapter_directory / "results", *INSTALLED_RECORD_DIRECTORIES)
    paths = [directory / file_name for directory in directories]
    return read_json(next((path for path in paths if path.exists()), paths[0]))


def select_experiment_rows(record: dict[str, Any], experiment: str | None) -> Rows:
    """Return the rows of `record` that belong to `experiment`, by system name."""
    return {row["system"]: row for row in record["rows"] if row.get("experiment") == experiment}


def _run_git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=LIBRARY_DIRECTORY, text=True).strip()


def get_current_commit() -> str | None:
    """Return the commit hash, with "-modified" if code has changed; None outside a checkout."""
    if not (LIBRARY_DIRECTORY.parent / ".git").exists():
        return None
    commit = _run_git("rev-parse", "--short=12", "HEAD")
    is_modified = bool(_run_git("status", "--porcelain", "--", ".", "../chapters/*.py"))
    return f"{commit}-modified" if is_modified else commit


def describe_hardware() -> str:
    """Return the default device and the processor's model name."""
    processor = platform.processor() or platform.machine()
    cpuinfo_path = Path("/proc/cpuinfo")
    if cpuinfo_path.exists():
        lines = cpuinfo_path.read_text().split("\n")
        model_lines = [line for line in lines if line.startswith("model name")]
        if model_lines:
            processor = model_lines[0].partition(": ")[2]
    return f"{describe_device(select_device())} ({processor})"
