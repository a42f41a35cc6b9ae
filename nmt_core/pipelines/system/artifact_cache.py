"""A content-addressed cache of the models, texts and translations that a system is built from."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nmt_core.distributed import DistributedContext
from nmt_core.files import hash_file, hash_json, read_json, wrap_write_errors, write_json
from nmt_core.inference.loading import hash_model
from nmt_core.log import log
from nmt_core.models.migrations import get_hashed_option_name

COMPLETION_FILE = "done.json"  # marks a complete artifact, and holds its resource usage

# Writes an artifact into the given directory. It may return its usage; otherwise it is timed.
ArtifactBuilder = Callable[[Path], dict[str, Any] | None]


@dataclass
class ArtifactCache:
    """Stores each artifact in a directory named by a hash of its inputs.

    A path among the inputs is hashed by its content. A changed setting therefore rebuilds only
    the artifacts that depend on it.
    """

    directory: Path
    stage: str = ""  # the stage to which the usage of newly requested artifacts is attributed
    entries: dict[Path, dict[str, Any]] = field(default_factory=dict)  # requested artifacts' usage
    path_hashes: dict[Path, str] = field(default_factory=dict)

    def get_or_build(self, name: str, inputs: Any, build_artifact: ArtifactBuilder) -> Path:
        """Return the directory of the artifact `name` for `inputs`, building it on a cache miss.

        `build_artifact` must be able to resume after an interruption. This is a collective call,
        so every rank must make it.
        """
        distributed = DistributedContext.get_current()
        key = distributed.run_on_main_process(lambda: hash_json(self._hash_paths(inputs)))
        artifact_directory = self.directory / f"{name}-{key[:10]}"
        completion_path = artifact_directory / COMPLETION_FILE

        if not distributed.run_on_main_process(completion_path.exists):
            log.info(f"\n({self.stage}) {name}" if self.stage else f"\n{name}")
            with wrap_write_errors(artifact_directory):
                artifact_directory.mkdir(parents=True, exist_ok=True)
            start_time = time.monotonic()
            usage = build_artifact(artifact_directory)
            if not usage:
                seconds = time.monotonic() - start_time
                device_hours = distributed.world_size * seconds / 3600
                usage = {"seconds": seconds, "device_hours": device_hours}
            distributed.run_on_main_process(lambda: write_json(completion_path, usage))

        entry = {"stage": self.stage, "name": name} | read_json(completion_path)
        self.entries.setdefault(artifact_directory, entry)
        return artifact_directory

    def sum_usage(self, metric: str = "seconds", stage: str | None = None) -> float:
        """Return the total of `metric` over the requested artifacts of `stage`, or of all."""
        entries = self.entries.values()
        return sum(entry[metric] for entry in entries if stage in (None, entry["stage"]))

    def _hash_paths(self, value: Any) -> Any:
        """Return `value` with each path in it replaced by the hash of its file or model."""
        if isinstance(value, Path):
            if value not in self.path_hashes:
                self.path_hashes[value] = hash_file(value) if value.is_file() else hash_model(value)
            return self.path_hashes[value]
        if isinstance(value, dict):
            return {get_hashed_option_name(key): self._hash_paths(value[key]) for key in value}
        if isinstance(value, list | tuple):
            return [self._hash_paths(item) for item in value]
        return value


def restrict_to_main_process(build_artifact: Callable[[Path], None]) -> ArtifactBuilder:
    """Return a builder that calls `build_artifact` on rank 0, while the other ranks wait."""
    distributed = DistributedContext.get_current()
    return lambda directory: distributed.run_on_main_process(lambda: build_artifact(directory))
