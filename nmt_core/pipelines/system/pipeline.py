"""Stages (a) to (e). Each method requests its artifact from the cache, which builds it once."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from nmt_core.data.arguments import MonolingualCorpus
from nmt_core.data.formats import Pair
from nmt_core.data.text_io import iter_lines
from nmt_core.devices import select_device
from nmt_core.distributed import DistributedContext
from nmt_core.files import atomic_write, encode_line, write_lines
from nmt_core.inference.loading import load_reranker
from nmt_core.inference.translator import Translator
from nmt_core.log import log
from nmt_core.models.serialization import SYSTEM_FILE
from nmt_core.pipelines.rerank import rerank
from nmt_core.pipelines.system.artifact_cache import ArtifactCache, restrict_to_main_process
from nmt_core.pipelines.system.inputs import SystemInputs
from nmt_core.pipelines.system.plan import (
    BACK_TRANSLATION_BUDGET_WEIGHT,
    RERANKING_BUDGET_WEIGHT,
    SystemPlan,
    TrainingJob,
)
from nmt_core.pipelines.train import train
from nmt_core.pipelines.translate_file import translate_file
from nmt_core.settings.system import BACK_TRANSLATION_SEARCHES, DEFAULT_NBEST, SystemSettings
from nmt_core.training.run import ADJUSTABLE_FIELDS, Run

MAX_FINE_TUNE_EPOCHS = 8
MIN_FINE_TUNE_STEPS = 5
MIN_BACK_TRANSLATED_LINES = 256  # also the sample on which the throughput is measured
MIN_NBEST = 4
INHERITED_FIELDS = (  # the settings that fine-tuning copies from the base run
    "seed",
    "optimiser",
    "batch_tokens",
    "label_smoothing",
    "precision",
    "bleu_tokenizer",
    "max_length",
    "max_ratio",
)


def get_fine_tune_options(
    base_run: Run, corpus_tokens: int, settings: SystemSettings
) -> dict[str, Any]:
    """Return the options of `train` that fine-tune `base_run` on a corpus of `corpus_tokens`."""
    base_settings = base_run.record["settings"]
    max_steps = MAX_FINE_TUNE_EPOCHS * corpus_tokens / base_settings["batch_tokens"]
    steps = min(settings.fine_tune_share * base_run.record["result"]["steps"], max_steps)
    return {name: base_settings[name] for name in INHERITED_FIELDS} | {
        "init": base_run.directory,
        "steps": max(MIN_FINE_TUNE_STEPS, round(steps)),
        "warmup": round(steps / 20),
        "learning_rate": settings.fine_tune_rate * base_settings["learning_rate"],
    }


@dataclass
class Pipeline:
    """Builds the artifacts of `plan` in `cache`."""

    plan: SystemPlan
    inputs: SystemInputs
    cache: ArtifactCache
    general_pairs: list[Pair]  # on which to measure forgetting
    device: str | None

    def run_stages(self) -> Iterator[tuple[str, list[Path]]]:
        """Run each stage that the inputs allow, and yield its letter and its models."""
        baseline, members = self.plan.jobs["baseline"], self.plan.member_jobs

        self.cache.stage = "a"
        yield "a", [self.train_model(baseline)]
        if self.inputs.mono:
            self.cache.stage = "b"
            yield "b", [self.train_model(members[0])]
        if self.inputs.in_domain:
            self.cache.stage = "c"
            yield "c", [self.fine_tune_model(members[0])]
        self.cache.stage = "d"
        ensemble = [self.fine_tune_model(job) for job in members]
        if len(ensemble) > 1:
            yield "d", ensemble
        self.cache.stage = "e"
        scorers = [self.fine_tune_model(job) for job in self.plan.scorer_jobs]
        yield "e", [self.tune_reranker(ensemble, scorers)]

    @cached_property
    def corpus_directory(self) -> Path:
        """The directory of the cleaned corpora. Existing caches depend on its file names."""
        inputs = self.inputs

        def write_corpora(directory: Path) -> None:
            _write_pairs(_get_pair_paths(directory, "real"), inputs.iter_authentic_pairs())
            _write_pairs(_get_pair_paths(directory, "domain"), inputs.in_domain)
            _write_pairs(_get_pair_paths(directory, "valid"), inputs.valid)
            write_lines(directory / "mono.target", inputs.iter_monolingual_lines())
            lm_corpora = ("mono", "domain") if inputs.mono else ("real",)
            lm_paths = [directory / f"{name}.target" for name in lm_corpora]
            write_lines(directory / "text.target", chain.from_iterable(map(iter_lines, lm_paths)))

        builder = restrict_to_main_process(write_corpora)
        return self.cache.get_or_build("texts", inputs.content_hash, builder)

    def train_model(self, job: TrainingJob) -> Path:
        """Train `job` from scratch with the baseline's tokenizer, and return its directory."""
        options = self.plan.get_training_options(job) | self._get_data_options(job, "real")
        if job.name != "baseline":
            options["subwords"] = self.train_model(self.plan.jobs["baseline"])
        if job.data == "mixed":
            options["synthetic"] = self.synthetic_paths
        return self._get_or_train(job.name, options)

    @cached_property
    def synthetic_paths(self) -> list[Path]:
        """The backward model's translations of the monolingual text, and that text."""
        backward_model = self.fine_tune_model(self.plan.jobs["backward"])
        mono_path = self.corpus_directory / "mono.target"
        search: dict[str, Any] = BACK_TRANSLATION_SEARCHES[self.plan.system.back_translation] | {
            "batch_size": 128
        }
        minutes = self.plan.allocate_minutes(BACK_TRANSLATION_BUDGET_WEIGHT)
        distributed = DistributedContext.get_current()

        def write_targets(target_path: Path) -> None:
            """Copy as many monolingual lines as can be translated in `minutes`, or all."""
            if target_path.exists():
                return
            line_count = None
            if minutes:
                translator = Translator.load(backward_model, self.device, quiet=True)
                sample = list(islice(iter_lines(mono_path), MIN_BACK_TRANSLATED_LINES))
                throughput = _measure_throughput(partial(translator.translate, **search), sample)
                line_count = round(60 * minutes * throughput * distributed.world_size)
                line_count = max(MIN_BACK_TRANSLATED_LINES, line_count)
                if line_count < self.plan.sizes.mono_lines:
                    log.warning(
                        f"--minutes leaves time for only the first {line_count:,} lines of --mono"
                    )
            write_lines(target_path, islice(iter_lines(mono_path), line_count))

        def back_translate(directory: Path) -> None:
            source_path, target_path = _get_pair_paths(directory, "synthetic")
            distributed.run_on_main_process(lambda: write_targets(target_path))
            if not distributed.run_on_main_process(source_path.exists):
                translate_file(
                    backward_model, target_path, source_path, self.device, quiet=True, **search
                )

        cache_inputs = [backward_model, mono_path, search, minutes]
        directory = self.cache.get_or_build("synthetic", cache_inputs, back_translate)
        return _get_pair_paths(directory, "synthetic")

    def fine_tune_model(self, job: TrainingJob) -> Path:
        """Train `job`, fine-tune it in-domain if the plan says so, and return its directory."""
        base_run = Run(self.train_model(job))
        if not self.plan.is_fine_tuned(job):
            return base_run.directory
        stats = replace(self.inputs.train, source=self.inputs.in_domain).compute_stats()
        options = get_fine_tune_options(base_run, stats.tokens, self.plan.system)
        options |= self._get_data_options(job, "domain")
        overrides = self.plan.overrides
        options |= {name: overrides[name] for name in overrides if name in ADJUSTABLE_FIELDS}
        if self.general_pairs and job == self.plan.member_jobs[0]:
            options["general"] = self.general_pairs
        return self._get_or_train(f"{job.name}-tuned", options)

    def tune_reranker(self, ensemble: list[Path], scorers: list[Path]) -> Path:
        """Tune the weights with which `scorers` rerank `ensemble`; return the system's path."""
        training = self.plan.baseline.training
        valid_paths = _get_pair_paths(self.corpus_directory, "valid")
        options: dict[str, Any] = {"seed": training.seed, "bleu_tokenizer": training.bleu_tokenizer}

        def build_system(directory: Path) -> None:
            out = directory / "system"
            if (out / SYSTEM_FILE).exists():  # interrupted before the cache marked it complete
                return
            nbest = self.plan.system.nbest
            if not nbest and training.minutes:
                nbest = self._estimate_max_nbest(ensemble, scorers, training.minutes)
            rerank(ensemble, scorers, valid_paths, out, nbest=nbest, device=self.device, **options)

        cache_inputs = [ensemble, scorers, valid_paths, options, self.plan.system.nbest]
        builder = restrict_to_main_process(build_system)
        return self.cache.get_or_build("reranker", cache_inputs, builder) / "system"

    def _estimate_max_nbest(
        self, ensemble: list[Path], scorers: list[Path], total_minutes: float
    ) -> int:
        """Return the n-best size at which tuning and testing fit the rest of `total_minutes`."""
        reranker = load_reranker(ensemble, scorers, select_device(self.device), DEFAULT_NBEST)
        sample = [source[:500] for source, _ in self.inputs.valid[:24]]
        throughput = _measure_throughput(reranker.generate_line_candidates, sample)
        required_seconds = self.plan.sizes.held_out_pairs / throughput
        allocated_seconds = 60 * (self.plan.allocate_minutes(RERANKING_BUDGET_WEIGHT) or 0)
        remaining_seconds = max(60 * total_minutes - self.cache.sum_usage(), allocated_seconds / 2)
        nbest = int(0.8 * DEFAULT_NBEST * remaining_seconds / required_seconds)
        return max(MIN_NBEST, min(DEFAULT_NBEST, nbest))

    def _get_data_options(self, job: TrainingJob, corpus_name: str) -> dict[str, Any]:
        """Return the corpora and languages with which `job` trains on `corpus_name`."""
        train_paths = _get_pair_paths(self.corpus_directory, corpus_name)
        valid_paths = _get_pair_paths(self.corpus_directory, "valid")
        src_lang, tgt_lang = self.inputs.train.src_lang, self.inputs.train.tgt_lang
        if job.data == "monolingual":
            return {
                "train": self.corpus_directory / "text.target",
                "valid": valid_paths[1],
                "src_lang": tgt_lang,
                "tgt_lang": tgt_lang,
            }
        if job.data == "backward":
            train_paths.reverse()
            valid_paths.reverse()
            src_lang, tgt_lang = tgt_lang, src_lang
        return {
            "train": train_paths,
            "valid": valid_paths,
            "src_lang": src_lang,
            "tgt_lang": tgt_lang,
        }

    def _get_or_train(self, name: str, options: dict[str, Any]) -> Path:
        """Return the directory of the run `name`, calling `train(**options)` on a cache miss."""

        def run_training(directory: Path) -> dict[str, Any]:
            arguments = dict(options)
            for split in ("train", "valid"):
                if isinstance(options[split], Path):  # one file instead of two
                    arguments[split] = MonolingualCorpus(options[split])
            run = train(out=directory, device=self.device, log_first_pair=False, **arguments)
            result = run.record["result"]
            return {metric: result[metric] for metric in ("seconds", "device_hours", "flops")}

        cache_inputs = {key: options[key] for key in options if key not in ADJUSTABLE_FIELDS}
        return self.cache.get_or_build(name, cache_inputs, run_training)


def _get_pair_paths(directory: Path, corpus_name: str) -> list[Path]:
    return [directory / f"{corpus_name}.source", directory / f"{corpus_name}.target"]


def _write_pairs(paths: list[Path], pairs: Iterable[Pair]) -> None:
    with ExitStack() as stack:
        files = [stack.enter_context(atomic_write(path)) for path in paths]
        for pair in pairs:
            for file, line in zip(files, pair, strict=True):
                file.write(encode_line(line))


def _measure_throughput(process_lines: Callable[[list[str]], Any], lines: list[str]) -> float:
    """Return the lines per second at which `process_lines` handles `lines`."""
    start_time = time.monotonic()
    process_lines(lines)
    return len(lines) / (time.monotonic() - start_time)
