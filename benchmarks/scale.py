"""Preprocessing and training on synthetic corpora of millions of pairs."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.environments import run_python
from benchmarks.workload import create_scratch_directory
from nmt_core import load_corpus
from nmt_core.data.preprocessing import PreprocessedCorpus
from nmt_core.training.run import Run


def write_corpus(directory: Path, pair_count: int, caption_count: int) -> list[Path]:
    """Write `pair_count` pairs, each `caption_count` Multi30k captions and a unique number."""
    paths = [directory / "train.de", directory / "train.en"]
    for path, side in zip(paths, zip(*load_corpus("multi30k").train, strict=True), strict=True):
        lines = [" ".join(side[i - k] for k in range(caption_count)) for i in range(len(side))]
        with path.open("w", encoding="utf-8") as file:
            file.writelines(f"{lines[n % len(lines)]} {n}\n" for n in range(pair_count))
    return paths


def measure_preprocessing_scale() -> Iterator[dict[str, Any]]:
    """Yield the time and peak memory of `nmt train --steps 100` at each corpus size."""
    for pair_count, caption_count in ((1_000_000, 2), (3_000_000, 1), (30_000_000, 1)):
        directory = create_scratch_directory("scale")
        options = (
            "--train",
            *write_corpus(directory, pair_count, caption_count),
            "--out",
            directory / "run",
        )
        process = run_python("nmt_core", "-m", "nmt_core", "train", *options, "--steps", 100)
        data = PreprocessedCorpus.load(Run(directory / "run").state_directory)
        yield {
            "pairs": pair_count,
            "length": len(data.target.ids) / len(data.target),
            "encoding_seconds": data.encoding_seconds,
            "seconds": process.seconds,
            "megabytes": process.megabytes,
        }
        shutil.rmtree(directory)
