"""The output directory of a training run: its files, its lock and its record."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nmt_core.data.text_io import iter_lines
from nmt_core.errors import UserError
from nmt_core.files import acquire_lock, is_temporary, read_json, wrap_write_errors, write_json
from nmt_core.inference.translator import Translator
from nmt_core.models.migrations import migrate_run_record
from nmt_core.models.serialization import CONFIG_FILE, TOKENIZER_FILE, VOCABULARY_FILE, WEIGHTS_FILE
from nmt_core.settings.base import to_cli_flag

RECORD_FILE = "run.json"
LOCK_FILE = "run.lock"
# These settings may change when a run resumes, as when it moves to a smaller GPU.
ADJUSTABLE_FIELDS = ("checkpoint_activations", "checkpoint_every", "compile", "device_tokens")


@dataclass(frozen=True)
class Run:
    """The directory of a training run. From the first validation on, it is also a model's.

    Args:
        directory: The run's output directory.
    """

    directory: Path

    def __fspath__(self) -> str:
        """Return the run's directory, so that a `Run` is accepted wherever a path is."""
        return str(self.directory)

    @property
    def state_directory(self) -> Path:
        """The directory of the files that only resuming needs."""
        return self.directory / "training"

    @property
    def checkpoint(self) -> Path:
        """The path of the latest checkpoint."""
        return self.state_directory / "checkpoint.pt"

    @property
    def log_path(self) -> Path:
        """The path of log.jsonl."""
        return self.directory / "log.jsonl"

    @property
    def record(self) -> dict[str, Any]:
        """The content of run.json: "request", "settings" and, once finished, "result"."""
        return migrate_run_record(read_json(self.directory / RECORD_FILE))

    def log(self) -> list[dict[str, Any]]:
        """Return the entries of log.jsonl, in order."""
        return [json.loads(line) for line in iter_lines(self.log_path)]

    def translator(self, device: str | None = None) -> Translator:
        """Load the best model so far, and return it as a `Translator`.

        Args:
            device: "cpu", "mps", "cuda" or "cuda:N". By default, the best one available.
        """
        return Translator.load(self.directory, device)

    def update_record(self, **entries: Any) -> None:
        """Add or replace the top-level `entries` of run.json."""
        write_json(self.directory / RECORD_FILE, self.record | entries)

    @contextmanager
    def lock_directory(self, request: dict[str, Any]) -> Iterator[None]:
        """Lock the directory for the run that `request` identifies, creating it if necessary.

        Raise `UserError` if it holds another run or a user's files, or another process has it.
        """
        if self.directory.exists() and not self._is_run_directory():
            raise UserError(
                f"{self.directory} exists and is not a run's directory; use another --out"
            )
        error_message = f"another process is training in {self.directory}"
        with acquire_lock(self.directory / LOCK_FILE, error_message):
            is_trained = self.checkpoint.exists() or (self.directory / WEIGHTS_FILE).exists()
            if not (is_trained and "result" in self.record):  # a finished run writes nothing
                self._check_no_foreign_outputs()
            if is_trained:
                self._check_request_unchanged(request)
            else:  # nothing has been trained here yet
                write_json(self.directory / RECORD_FILE, {"request": request})
            with wrap_write_errors(self.state_directory):
                self.state_directory.mkdir(exist_ok=True)
            yield

    def _is_run_directory(self) -> bool:
        """Return whether the directory has a run's record, or only files that precede one."""
        if (self.directory / RECORD_FILE).exists():
            request = self.record.get("request") if isinstance(self.record, dict) else None
            return isinstance(request, dict) and {"preset", "train_sha256"} <= request.keys()
        initial_files = {LOCK_FILE, RECORD_FILE + ".partial"}  # release 0.2.0's temporary name
        return self.directory.is_dir() and all(
            path.name in initial_files or is_temporary(path) for path in self.directory.iterdir()
        )

    def _check_no_foreign_outputs(self) -> None:
        """Raise `UserError` if training would overwrite a file that it did not write."""
        foreign_paths = []
        if not _is_model_config(self.directory / CONFIG_FILE):
            # A model's configuration is saved before its other files.
            foreign_paths += [
                self.directory / name
                for name in (CONFIG_FILE, TOKENIZER_FILE, VOCABULARY_FILE, WEIGHTS_FILE)
            ]
        if not _is_training_log(self.log_path):
            foreign_paths.append(self.log_path)
        for path in foreign_paths:
            if os.path.lexists(path):
                raise UserError(f"{path} was not written by this run; move it elsewhere")

    def _check_request_unchanged(self, request: dict[str, Any]) -> None:
        """Raise `UserError` unless `request` equals the recorded one, but for adjustable fields."""
        recorded = self.record["request"]
        changes = [
            _describe_change(name, recorded.get(name), request.get(name))
            for name in recorded | request
            if recorded.get(name) != request.get(name) and name not in ADJUSTABLE_FIELDS
        ]
        if changes:
            raise UserError(
                f"{self.directory} holds another run ({'; '.join(changes)}). "
                "Repeat its command to resume it, or use another --out"
            )


def _is_model_config(path: Path) -> bool:
    config = read_json(path) if path.is_file() else None
    return isinstance(config, dict) and {"format_version", "family"} <= config.keys()


def _is_training_log(path: Path) -> bool:
    """Return whether `path` starts like a `JsonLogHook` file, however it was truncated."""
    if not path.is_file():
        return False
    prefix = b'{"step": '
    with path.open("rb") as file:
        return prefix.startswith(file.read(len(prefix)))


def _describe_change(name: str, old_value: Any, new_value: Any) -> str:
    if name.endswith("_sha256"):
        kind = "data" if name.startswith(("train", "valid", "synthetic")) else "model"
        return f"the {to_cli_flag(name.removesuffix('_sha256'))} {kind} differs"
    old_text = "not given" if old_value is None else old_value
    new_text = "not given" if new_value is None else new_value
    return f"{to_cli_flag(name)} was {old_text}, is now {new_text}"
