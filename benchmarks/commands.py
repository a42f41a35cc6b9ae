"""End-to-end commands: start-up time, scaling with the input size, and the default recipe."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from benchmarks.decoding import train_reference_model
from benchmarks.environments import run_python
from benchmarks.training import run_default_training
from benchmarks.workload import create_scratch_directory
from nmt_core import load_corpus, score
from nmt_core.training.run import Run


def measure_commands() -> Iterator[dict[str, Any]]:
    """Yield the time and peak memory of each command, on Tatoeba."""
    directory = create_scratch_directory("commands")
    pairs = load_corpus("tatoeba-en-de").train
    model = train_reference_model()

    def time_command(label: str, *arguments: object, repeats: int = 1) -> dict[str, Any]:
        runs = [run_python("nmt_core", "-m", "nmt_core", *arguments) for _ in range(repeats)]
        fastest = min(runs, key=lambda process: process.seconds)
        return {"command": label, "seconds": fastest.seconds, "megabytes": fastest.megabytes}

    def write_sample(size: int) -> tuple[object, object]:
        paths = directory / f"{size}.en", directory / f"{size}.de"
        for side, path in enumerate(paths):
            lines = (pair[side] + "\n" for pair in pairs[:: len(pairs) // size][:size])
            path.write_text("".join(lines), encoding="utf-8")
        return paths

    yield time_command("nmt --help", "--help", repeats=5)
    for size in (1000, 10_000):
        english, german = write_sample(size)
        yield time_command(
            f"nmt score, {size:,} lines", "score", english, "--ref", german, repeats=2
        )
    for size in (16_000, 160_000):
        options = "--train", *write_sample(size), "--steps", 1, "--out", directory / f"model-{size}"
        valid = "--valid", *write_sample(10)
        yield time_command(f"nmt train --steps 1, {size:,} pairs", "train", *options, *valid)
    for size in (1, 500, 5000):
        label = f"nmt translate, {size:,} {'line' if size == 1 else 'lines'}"
        yield time_command(label, "translate", model, "--input", write_sample(size)[1])
    for size in (1000, 10_000):
        english, german = write_sample(size)
        given = "--input", german, "--given", english
        yield time_command(f"nmt translate --given, {size:,} lines", "translate", model, *given)
    for size in (16_000, 160_000):
        for preset, budget in (("kneser-ney", ()), ("lstm", ("--steps", 1))):
            text = "--train", write_sample(size)[0], "--out", directory / f"{preset}-{size}"
            label = f"nmt lm train --preset {' '.join(map(str, (preset, *budget)))}, {size:,} lines"
            yield time_command(label, "lm", "train", "--preset", preset, *budget, *text)
    for size in (1000, 10_000):
        label = f"nmt lm eval, an LSTM on {size:,} lines"
        yield time_command(label, "lm", "eval", directory / "lstm-160000", write_sample(size)[0])
    yield time_command("nmt cost --preset wmt14-big", "cost", "--preset", "wmt14-big")
    yield time_command(
        "nmt average, two models", "average", model, model, "--out", directory / "mean"
    )
    yield time_command("nmt export", "export", model, "--out", directory / "exported")
    for size in (500, 5000):
        lines = f"nmt_core.read_lines({str(write_sample(size)[1])!r})"
        process = run_python(
            "nmt_core",
            "-c",
            f"import nmt_core; nmt_core.Translator.load({str(model)!r}).translate({lines})",
        )
        label = f"Translator.translate in a script, {size:,} lines"
        yield {"command": label, "seconds": process.seconds, "megabytes": process.megabytes}


def measure_default_recipe() -> Iterator[dict[str, Any]]:
    """Yield the test scores of `nmt train --minutes M` with all other options at their defaults."""
    multi30k = load_corpus("multi30k", "de", "en")
    jobs = [
        ("Multi30k de-en", multi30k, 2),
        ("Multi30k de-en", multi30k, 5),
        ("Multi30k en-fr", load_corpus("multi30k", "en", "fr"), 2),
        ("2,000 pairs of Multi30k de-en", replace(multi30k, train=multi30k.train[:2000]), None),
        ("Tatoeba en-ja", load_corpus("tatoeba-en-ja", "en", "ja"), 2),
        ("Tatoeba de-en", load_corpus("tatoeba-en-de", "de", "en"), 2),
    ]
    for name, corpus, minutes in jobs:
        out = create_scratch_directory("recipe")
        row = run_default_training(corpus, minutes, out)
        sources, references = zip(*corpus.test, strict=True)
        test_score = score(Run(out).translator().translate(sources), references, corpus.tgt_lang)
        yield {"corpus": name, "minutes": minutes, "test": vars(test_score)} | row


def measure_published_setup(
    minutes: int = 15, seeds: Sequence[int] = (1, 2, 3)
) -> Iterator[dict[str, Any]]:
    """Yield, for each of `seeds`, the tokenized BLEU on the data of Wu et al. (2021)."""
    corpus = load_corpus("multi30k-tok", "en", "de")
    sources, references = zip(*corpus.test, strict=True)
    for seed in seeds:
        options = "--seed", seed, "--bleu-tokenizer", "none"
        out = create_scratch_directory(f"published-{seed}")
        row = run_default_training(corpus, minutes, out, *options)
        test_score = score(
            Run(out).translator().translate(sources), references, "de", tokenizer="none"
        )
        yield {"corpus": f"Seed {seed}", "minutes": minutes, "test": vars(test_score)} | row


def measure_longer_training() -> Iterator[dict[str, Any]]:
    """Yield the result of the published setup with a budget of 60 minutes."""
    return measure_published_setup(60, [1])
