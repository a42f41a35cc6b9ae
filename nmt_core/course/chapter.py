"""`Chapter`: the scale, seed, cached runs, figures and recorded results of one chapter."""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from pprint import pformat
from types import TracebackType
from typing import Any

from matplotlib.figure import Figure

from nmt_core.costs.totals import cost
from nmt_core.course.cache import (
    build_system_cached,
    get_runs_directory,
    train_cached,
    train_lm_cached,
)
from nmt_core.course.display import HTMLRenderable, is_notebook, show_figure, show_html
from nmt_core.course.language_models import Texts, load_texts
from nmt_core.course.records import Recorder, load_record, select_experiment_rows
from nmt_core.course.rows import Row, Rows, compute_bleu_std, describe_datasets, show_rows
from nmt_core.course.tasks import Task
from nmt_core.data.corpora import SPLITS, Corpus, load_corpus
from nmt_core.devices import select_device
from nmt_core.distributed import DistributedContext
from nmt_core.errors import UserError, make_unknown_name_error
from nmt_core.evaluation.scores import Score, compare
from nmt_core.files import hash_json
from nmt_core.inference.perplexity import Perplexity
from nmt_core.inference.translator import Translator
from nmt_core.pipelines.system.command import System
from nmt_core.settings.features import Feature
from nmt_core.settings.word_lm_presets import WORD_PRESET_CLASSES
from nmt_core.training.run import Run

SystemOrHypotheses = Run | Translator | Sequence[str]
Plan = tuple[str, dict[str, Any]]  # a corpus name and the settings of a run
SCALES = ("toy", "laptop", "full")
SEED_VARIANCE_RECORD = "03_measuring_translation.json"


class Chapter:
    """The context of a chapter, created in its first cell.

    A script's `--scale` overrides `scale`. Its `--seed`, or else the environment variable
    `NMT_SEED`, overrides `seed`. Under torchrun all ranks run the chapter and train together;
    only rank 0 prints, shows figures and records.
    """

    def __init__(self, name: str, scale: str = "toy", seed: int = 1) -> None:
        self.name = name
        self.scale = scale
        self.seed = _read_seed_variable(default=seed)
        self.dry_run = False
        source_directory = Path.cwd()
        if not is_notebook():
            source_directory = Path(sys.argv[0]).resolve().parent
            self._parse_arguments()
            sys.excepthook = _print_user_error
        if self.scale not in SCALES:
            raise make_unknown_name_error("scale", self.scale, SCALES)

        is_solution = source_directory.name == "solutions"
        self.directory = source_directory.parent if is_solution else source_directory
        is_in_checkout = self.directory.name == "chapters"
        self.runs = get_runs_directory(
            self.directory.parent if is_in_checkout else source_directory
        )
        self.ranks = DistributedContext.init_distributed(select_device())
        if not self.ranks.is_main_process:
            sys.stdout = Path(os.devnull).open("w", encoding="utf-8")  # noqa: SIM115
        self._recorder = None if self.scale == "toy" else self._build_recorder(default_seed=seed)

    def _parse_arguments(self) -> None:
        parser = argparse.ArgumentParser(description=f"Run chapter {self.name} as a script.")
        parser.add_argument("--scale", choices=SCALES, default=self.scale)
        parser.add_argument("--seed", type=int, default=self.seed, help="seed of the training runs")
        parser.add_argument("--dry-run", action="store_true", help="print the plan and exit")
        parser.parse_args(namespace=self)

    def _build_recorder(self, default_seed: int) -> Recorder:
        """Return the recorder. A run with another seed never replaces the chapter's record."""
        command = f"python chapters/{self.name}.py --scale {self.scale}"
        path = self.directory / "results" / self._get_record_file_name(self.scale)
        if self.seed != default_seed:
            command += f" --seed {self.seed}"
            path = self.runs / "results" / f"seed-{self.seed}" / path.name
        return Recorder(path, command, self.seed, self.ranks.is_main_process)

    def _get_record_file_name(self, scale: str) -> str:
        return f"{self.name}.full.json" if scale == "full" else f"{self.name}.json"

    def list_seeds(self, count: int) -> list[int]:
        """Return `count` seeds: 1 to `count` for seed 1, the next `count` for seed 2, and so on."""
        first_seed = (self.seed - 1) * count + 1
        return list(range(first_seed, first_seed + count))

    def plan(self, *, toy: Plan, laptop: Plan, full: Plan, runs: int, **cost_settings: Any) -> Plan:
        """Return the corpus name and settings of this scale.

        A full or dry run first prints the estimated cost of `runs` training runs with those
        settings and `cost_settings`.
        """
        corpus_name, settings = {"toy": toy, "laptop": laptop, "full": full}[self.scale]
        if self.dry_run or self.scale == "full":
            gpu = "h100" if self.scale == "full" and select_device().type == "cpu" else "here"
            options = cost_settings | settings
            gpu_count = self.ranks.world_size
            print(cost(data=corpus_name, gpu=gpu, gpus=gpu_count, models=runs, **options))
        return self.choose(toy=toy, laptop=laptop, full=full)

    def choose[T](self, *, toy: T, laptop: T, full: T) -> T:
        """Return the argument named after this scale. A dry run prints it and exits."""
        value = {"toy": toy, "laptop": laptop, "full": full}[self.scale]
        if self.dry_run:
            print(f"{self.name} at {self.scale} scale:\n{pformat(value, sort_dicts=False)}")
            raise SystemExit
        return value

    def corpus(self, name: str, src_lang: str, tgt_lang: str) -> Corpus:
        """Load the built-in corpus `name`, and record the hashes of its splits."""
        corpus = load_corpus(name, src_lang, tgt_lang)
        splits = {split: getattr(corpus, split) for split in SPLITS}
        self.record_data(f"{name} {src_lang}-{tgt_lang}", **splits)
        return corpus

    def texts(self, name: str) -> Texts:
        """Load the language-modelling dataset `name`, and record the hashes of its splits."""
        texts = load_texts(name)
        self.record_data(name, **{split: getattr(texts, split) for split in SPLITS})
        return texts

    def task(self, build_task: Callable[[], Task]) -> Task:
        """Call `build_task`, a function of `course.tasks`, and record the hashes of its data."""
        task = build_task()
        self.record_data(task.description, **task.datasets)
        return task

    def record_data(self, name: str, **datasets: Any) -> None:
        """Record the hash of each of `datasets` under `name`."""
        if self._recorder:
            hashes = {key: hash_json(dataset) for key, dataset in datasets.items()}
            self._recorder.content["data"][name] = hashes

    def train(self, corpus: Corpus, **settings: Any) -> Run:
        """Call `nmt_core.train` on `corpus` through the run cache. `seed` defaults to ours."""
        start_time = time.monotonic()
        run = train_cached(self.runs / "cache", corpus, **{"seed": self.seed} | settings)
        self._add_cached_time(run.directory, run.record["result"]["seconds"], start_time)
        return run

    def train_lm(self, texts: Texts, **settings: Any) -> Run:
        """Call `nmt_core.train_lm` on `texts` through the run cache. `seed` defaults to ours."""
        start_time = time.monotonic()
        settings_class = WORD_PRESET_CLASSES.get(settings.get("preset", ""))
        if settings_class is None or Feature.WORD_GRADIENT_TRAINING in settings_class.features:
            settings = {"seed": self.seed} | settings
        run = train_lm_cached(self.runs / "cache", texts.train, texts.valid, **settings)
        self._add_cached_time(run.directory, run.record["result"]["seconds"], start_time)
        return run

    def system(self, **options: Any) -> System:
        """Call `nmt_core.system` with `options` through the run cache."""
        start_time = time.monotonic()
        system = build_system_cached(self.runs / "cache", **{"seed": self.seed} | options)
        total_seconds = sum(stage["seconds"] for stage in system.results["work"])
        self._add_cached_time(system.directory, total_seconds, start_time)
        return system

    def _add_cached_time(self, directory: Path, total_seconds: float, start_time: float) -> None:
        """Record the part of a run's `total_seconds` that was spent before `start_time`."""
        if self._recorder:
            elapsed_seconds = time.monotonic() - start_time
            self._recorder.add_cached_time(directory, max(0, total_seconds - elapsed_seconds))

    def show(self, figure: Figure, name: str, caption: str, alt: str | None = None) -> None:
        """Save `figure` under `name`, and show it with a `caption` that states its finding.

        `alt` describes the image for a screen reader, and defaults to `caption`.
        """
        if self.ranks.is_main_process:
            path = self.runs / "figures" / self.name / f"{name}.{self.scale}.png"
            show_figure(figure, path, caption, alt)

    def show_stepper(self, stepper: HTMLRenderable, caption: str) -> None:
        """Show a figure of `course.steppers` with `caption`. A script prints all its frames."""
        show_html(stepper, caption)

    def evaluate(
        self,
        experiment: str,
        systems: Mapping[str, SystemOrHypotheses],
        corpus: Corpus,
        split: str = "test",
        **measures: Mapping[str, Any],
    ) -> Rows:
        """Score `systems` on a split of `corpus`, each against the first, and record the rows.

        A system is a run, a translator or a list of hypotheses. Each of `measures` is a further
        column, with its values by system name.
        """
        sources, references = zip(*getattr(corpus, split), strict=True)
        hypotheses = [_generate_hypotheses(system, sources) for system in systems.values()]
        scores = compare(hypotheses, references, corpus.tgt_lang)
        rows = {}
        for (name, system), score in zip(systems.items(), scores, strict=True):
            columns = _select_measures(measures, name)
            if isinstance(system, Run):
                result = system.record["result"]
                columns = {key: result[key] for key in ("parameters", "steps", "seconds")} | columns
            rows[name] = self.record(name, corpus, split, score, experiment=experiment, **columns)
        return rows

    def perplexities(
        self,
        experiment: str,
        scores: Mapping[str, Perplexity],
        texts: Texts,
        split: str = "test",
        **measures: Mapping[str, Any],
    ) -> Rows:
        """Record `scores`, each with the confidence interval of its ratio to the first."""
        rows: Rows = {}
        baseline = next(iter(scores.values()))
        for name, score in scores.items():
            columns = _select_measures(measures, name) | score.to_dict()
            columns["ratio_interval"] = score.ratio_interval(baseline) if rows else None
            rows[name] = self.record(name, texts, split, experiment=experiment, **columns)
        return rows

    def record(
        self,
        system: str,
        corpus: Corpus | Texts,
        split: str,
        score: Score | None = None,
        **columns: Any,
    ) -> Row:
        """Return a row of `score` and `columns`, and record it unless the scale is toy."""
        row = {"system": system, "pair": corpus.pair, "split": split}
        if score:
            row |= asdict(score)
        row |= columns
        if self._recorder:
            self._recorder.content["rows"].append(row)
            self._recorder.save()
        return row

    def record_curve(self, name: str, run: Run) -> None:
        """Record the loss and scores of `run` at each validation, under `name`."""
        if self._recorder:
            keys = ("step", "loss", "valid", "distilling")
            validations = [entry for entry in run.log() if "valid" in entry]
            curve = [{key: entry[key] for key in keys if key in entry} for entry in validations]
            self._recorder.content["curves"][name] = curve
            self._recorder.save()

    def record_samples(self, samples: list[dict[str, str]]) -> None:
        """Record `samples`: translations of our own sentences, never text from a corpus."""
        if self._recorder:
            self._recorder.content["samples"] += samples
            self._recorder.save()

    def recorded(self, scale: str = "laptop") -> dict[str, Any]:
        """Return this chapter's record at `scale`: the one in progress, or else the saved one."""
        if self._recorder and scale == self.scale:
            return json.loads(json.dumps(self._recorder.content))  # tuples become lists, as on disk
        return load_record(self.directory, self._get_record_file_name(scale))

    def recorded_rows(self, experiment: str | None = None) -> Rows:
        """Return the recorded rows of `experiment`, by system name."""
        return select_experiment_rows(self.recorded(), experiment)

    def show_scores(self, rows: Rows, *columns: str) -> None:
        """Show `rows` that were just computed as a table, with further `columns`."""
        qualifier = "synthetic " if self.scale == "toy" else ""
        show_rows(rows, f"Computed here on {qualifier}{describe_datasets(rows)}.", columns)

    def show_recorded_scores(self, experiment: str | None = None, *columns: str) -> None:
        """Show the recorded rows of `experiment`, with the command and hardware that made them."""
        record = self.recorded()
        rows = select_experiment_rows(record, experiment)
        minutes = round(record["seconds"] / 60)
        duration = "1 minute" if minutes == 1 else f"{minutes} minutes"
        provenance = (
            f"Recorded on {describe_datasets(rows)} by '{record['command']}', which took "
            f"{duration} on {record['hardware']}."
        )
        show_rows(rows, provenance, columns)

    def noise_floor(self) -> float:
        """Return the standard deviation of BLEU over seeds: the larger of chapter 3's estimates."""
        record = load_record(self.directory, SEED_VARIANCE_RECORD)
        return max(
            compute_bleu_std(select_experiment_rows(record, f"seeds on {split}"))
            for split in ("valid", "test")
        )


def _read_seed_variable(default: int) -> int:
    value = os.environ.get("NMT_SEED")
    if not value:
        return default
    try:
        return int(value)
    except ValueError:
        raise UserError(f"NMT_SEED must be an integer, but is {value!r}") from None


def _select_measures(measures: Mapping[str, Mapping[str, Any]], system: str) -> dict[str, Any]:
    return {measure: values[system] for measure, values in measures.items() if system in values}


def _generate_hypotheses(system: SystemOrHypotheses, sources: Sequence[str]) -> Sequence[str]:
    if not isinstance(system, Run | Translator):
        return system
    translator = system.translator() if isinstance(system, Run) else system
    translator.warn = lambda message: None  # some baselines are meant to fail on every line
    return translator.translate(sources)


def _print_user_error(
    error_type: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    """Print a `UserError` as one line, and any other exception with its traceback."""
    if isinstance(error, UserError):
        print(f"error: {error}", file=sys.stderr)
    else:
        sys.__excepthook__(error_type, error, traceback)
