"""Training throughput in tokens per second, and time to a target BLEU."""

import math
import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import toolkits
from benchmarks.environments import run_python
from benchmarks.workload import TrainingJob, create_scratch_directory
from nmt_core import load_corpus, score
from nmt_core.data.corpora import Corpus
from nmt_core.training.run import Run

CORE_COUNT = os.cpu_count() or 1
TARGET_BLEU = 35


def measure_throughput() -> Iterator[dict[str, Any]]:
    """Yield each system's Transformer speed: twice on all cores, and a peer's also on one."""
    systems = {
        "nmt_core": (toolkits.train_nmt_core, TrainingJob(40)),
        "nmt_core, Muon": (partial(toolkits.train_nmt_core, optimizer="muon"), TrainingJob(40)),
        "Eole": (toolkits.train_eole, TrainingJob(20)),
        "transformers": (toolkits.train_transformers, TrainingJob(20)),
        # JoeyNMT does not sort by length, so small batches, with less padding, are its fastest.
        "JoeyNMT": (toolkits.train_joeynmt, TrainingJob(30, batch_tokens=600)),
    }
    for threads in (CORE_COUNT, 1, CORE_COUNT):
        for name, (train, job) in systems.items():
            if threads == CORE_COUNT:
                yield _measure_job(name, train, job, threads)
            elif name in toolkits.PEERS:
                yield _measure_job(name, train, replace(job, steps=10), threads)


def measure_rnn_throughput() -> Iterator[dict[str, Any]]:
    """Yield the speed of Luong's model. JoeyNMT runs at three batch sizes, and on one thread."""
    job = TrainingJob(40, feed_forward=0, encoder_layers=1, decoder_layers=1, recurrent=True)
    yield _measure_job("nmt_core", toolkits.train_nmt_core, job, CORE_COUNT)
    for steps, batch_tokens, threads in (
        (30, 600, CORE_COUNT),
        (20, 1200, CORE_COUNT),
        (15, 2200, CORE_COUNT),
        (15, 1200, 1),
    ):
        peer_job = replace(job, steps=steps, batch_tokens=batch_tokens)
        yield _measure_job("JoeyNMT", toolkits.train_joeynmt, peer_job, threads)
    yield _measure_job("nmt_core", toolkits.train_nmt_core, job, CORE_COUNT)
    train_with_muon = partial(toolkits.train_nmt_core, optimizer="muon")
    yield _measure_job("nmt_core, Muon", train_with_muon, job, CORE_COUNT)


def _measure_job(system: str, train: Any, job: TrainingJob, threads: int) -> dict[str, Any]:
    result = train(job, threads, translate=False)
    return {
        "system": system,
        "threads": threads,
        "speed": result.tokens_per_second,
        "megabytes": result.megabytes,
    }


# The peers get a small architecture and the vocabulary that was tuned for nmt_core.
# With a higher learning rate or a shorter warm-up, AdamW sometimes fails to learn to attend.
SMALL_JOB = TrainingJob(
    steps=0,
    width=96,
    feed_forward=192,
    encoder_layers=3,
    decoder_layers=2,
    dropout=0.0,
    batch_tokens=1024,
    learning_rate=0.003,
    warmup=500,
    vocab_size=6000,
    subword_type="unigram",
)
PEER_JOBS = [
    replace(SMALL_JOB, steps=1600, warmup=400),
    replace(SMALL_JOB, steps=2100),
    replace(SMALL_JOB, steps=3000),
    replace(SMALL_JOB, steps=5000, dropout=0.1),
]
NMT_CORE_MINUTES = [0.55, 0.65, 0.8, 1]


def measure_time_to_quality() -> Iterator[dict[str, Any]]:
    """Yield up to four runs of each system, from short to long, until one reaches `TARGET_BLEU`.

    The system whose last run was the shortest runs next. A system is eliminated once its run takes
    longer than a peer's successful one. A peer's time covers only training. nmt_core's is given
    both for the whole command and for training with its validations.
    """
    corpus = load_corpus("multi30k", "de", "en")
    references = [english for _, english in corpus.valid]
    pending: dict[str, list[Any]] = {name: [*PEER_JOBS] for name in toolkits.PEERS}
    pending["nmt_core"] = [*NMT_CORE_MINUTES]
    last_seconds = dict.fromkeys(pending, 0.0)
    best_peer_seconds = math.inf
    while candidates := [
        name for name in pending if pending[name] and last_seconds[name] < best_peer_seconds
    ]:
        name = min(candidates, key=last_seconds.__getitem__)
        setting = pending[name].pop(0)
        if name == "nmt_core":
            row = run_default_training(corpus, setting, create_scratch_directory("quality"))
        else:
            result = toolkits.PEERS[name](setting, CORE_COUNT, True)
            bleu = score(result.translations, references, "en").bleu
            row = {"seconds": result.seconds, "bleu": bleu, "settings": asdict(setting)}
        last_seconds[name] = row["seconds"]
        if row["bleu"] >= TARGET_BLEU:
            pending[name] = []
            if name != "nmt_core":
                best_peer_seconds = min(best_peer_seconds, row["seconds"])
        yield {"system": name} | row


def run_default_training(
    corpus: Corpus, minutes: float | None, out: Path, *extra_arguments: object
) -> dict[str, Any]:
    """Run `nmt train` on `corpus` for `minutes`; return its times, scores and settings."""
    data_directory = create_scratch_directory("corpus")
    corpus.write(data_directory)
    arguments: list[object] = ["--out", out, *extra_arguments]
    if minutes:
        arguments += ["--minutes", minutes]
    for split in ("train", "valid"):
        arguments.append(f"--{split}")
        arguments += [
            data_directory / f"{split}.{language}"
            for language in (corpus.src_lang, corpus.tgt_lang)
        ]
    process = run_python("nmt_core", "-m", "nmt_core", "train", *arguments)
    run = Run(out)
    first, *_, last = run.log()
    # Extrapolate to the updates before the first log entry.
    logged_fraction = 1 - first["step"] / last["step"]
    training_seconds = (last["seconds"] - first["seconds"]) / logged_fraction
    times = {"seconds": process.seconds, "training": training_seconds}
    return run.record["result"] | times | {"settings": run.record["settings"]}
