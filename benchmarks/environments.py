"""A virtual environment for each peer toolkit, and a separate process for each measurement."""

import os
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
WORK_DIRECTORY = ROOT / "runs" / "benchmarks"
PEER_REQUIREMENTS = {
    "eole": ["eole==0.6.4", "aiohttp"],
    "joeynmt": ["joeynmt==2.3.0", "importlib_metadata", "sentencepiece==0.2.0"],
    "transformers": ["transformers"],
}
# Eole's and JoeyNMT's tokenizers have no builds for the current Python: (interpreter, torch).
LEGACY_ENVIRONMENTS = dict.fromkeys(("eole", "joeynmt"), ("python3.11", "2.13.0"))

# Linux counts a parent's memory towards its child's peak, so a small process starts each job.
_MEASUREMENT_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.monotonic()
subprocess.run(sys.argv[1:], check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print("\\nmeasured:", time.monotonic() - start_time, usage.ru_maxrss)
"""


def prepare_interpreter(system: str) -> Path:
    """Return a Python that has `system`, with this torch if possible."""
    if system not in PEER_REQUIREMENTS:
        return Path(sys.executable)
    directory = WORK_DIRECTORY / "environments" / system
    if not (directory / "installed").exists():
        base_python, torch_version = LEGACY_ENVIRONMENTS.get(
            system, (sys.executable, version("torch").partition("+")[0])
        )
        torch_requirement = f"torch=={torch_version}"
        # Outside the checkout, whose .python-version would make pyenv hide other versions.
        subprocess.run([base_python, "-m", "venv", directory], check=True, cwd=ROOT.parent)
        for packages in ([torch_requirement], [torch_requirement, *PEER_REQUIREMENTS[system]]):
            subprocess.run(
                [directory / "bin/python", "-m", "pip", "install", "-q", *packages], check=True
            )
        (directory / "installed").touch()
    return directory / "bin/python"


def get_installed_version(system: str) -> str:
    """Return the version of the package `system` in its environment."""
    code = f"from importlib.metadata import version; print(version({system!r}))"
    return subprocess.check_output([prepare_interpreter(system), "-c", code], text=True).strip()


@dataclass(frozen=True)
class ProcessResult:
    """The output and resource usage of a finished process."""

    output: str
    seconds: float
    megabytes: float  # peak resident memory


def run_python(system: str, *arguments: object, threads: int | None = None) -> ProcessResult:
    """Run Python with `arguments` and `threads` threads in the environment of `system`."""
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    if threads:
        env["OMP_NUM_THREADS"] = str(threads)
    command = [
        sys.executable,
        "-c",
        _MEASUREMENT_SCRIPT,
        prepare_interpreter(system),
        *map(str, arguments),
    ]
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = subprocess.run(command, cwd=ROOT, env=env, text=True, **pipes)
    if process.returncode:
        raise RuntimeError(f"{system} failed:\n{process.stdout[-3000:]}")
    output, _, measured = process.stdout.rpartition("\nmeasured:")
    seconds, kilobytes = measured.split()
    return ProcessResult(output, float(seconds), int(kilobytes) / 1024)
