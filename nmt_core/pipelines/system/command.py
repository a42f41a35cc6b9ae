"""`nmt system`: from corpora to a finished system and its report."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from nmt_core.costs.totals import Cost
from nmt_core.data.arguments import PairSource, TextSource, parse_path
from nmt_core.data.corpora import resolve_language_pair
from nmt_core.data.formats import Pair
from nmt_core.data.large_corpora import LARGE_CORPORA
from nmt_core.data.text_io import read_lines
from nmt_core.devices import select_device
from nmt_core.distributed import DistributedContext
from nmt_core.errors import UserError
from nmt_core.evaluation.scores import Scorer
from nmt_core.files import PathLike, encode_json, encode_line, read_json
from nmt_core.inference.translator import Translator
from nmt_core.log import log
from nmt_core.models.serialization import FINAL_DIRECTORY, SYSTEM_FILE
from nmt_core.pipelines.system.artifact_cache import ArtifactCache
from nmt_core.pipelines.system.directory import (
    CACHE_DIRECTORY,
    REPORT_FILE,
    RESULTS_FILE,
    lock_output_directory,
    publish_outputs,
)
from nmt_core.pipelines.system.inputs import CorpusSizes, SystemInputs
from nmt_core.pipelines.system.pipeline import Pipeline
from nmt_core.pipelines.system.plan import SystemPlan
from nmt_core.pipelines.system.report import render_report
from nmt_core.pipelines.system.results import (
    StageOutput,
    build_result_rows,
    format_summary,
    select_oracle_translations,
    translate_test_set,
)
from nmt_core.settings.presets import DEFAULT_PRESET
from nmt_core.settings.system import SystemSettings
from nmt_core.settings.training import DataSettings, load_overrides
from nmt_core.tasks.inputs import read_held_out_pairs
from nmt_core.training.run import Run

CORPUS_OPTIONS = ("train", "valid", "test", "in_domain", "mono", "data", "src_lang", "tgt_lang")
ASSUMED_HELD_OUT_PAIRS = 4000  # tuning and test pairs of a large corpus that is not read


@dataclass(frozen=True)
class System:
    """The output directory of `system`."""

    directory: Path

    def __fspath__(self) -> str:
        """Return the system's directory, so that a `System` is accepted wherever a path is."""
        return str(self.directory)

    @property
    def results(self) -> dict[str, Any]:
        """The contents of results.json: scores and costs by stage, and the reranker's weights."""
        return read_json(self.directory / RESULTS_FILE)

    @property
    def report(self) -> Path:
        """The path of the HTML report."""
        return self.directory / REPORT_FILE

    def translations(self, stage: str) -> list[str]:
        """Return a stage's translations of the test set.

        Args:
            stage: "a" to "e", or "oracle".
        """
        return read_lines(self.directory / f"test.{stage}.txt")

    def translator(self, stage: str = "e", device: str | None = None) -> Translator:
        """Load and return a stage's translator.

        Args:
            stage: "a" to "e". The last is the finished system.
            device: "cpu", "mps", "cuda" or "cuda:N". By default, the best one available.
        """
        models = [FINAL_DIRECTORY] if stage == "e" else self.results["rows"][stage]["models"]
        return Translator.load([self.directory / name for name in models], device)


def plan_system(*, gpu: str = "here", gpus: int = 1, **options: Any) -> Cost:
    """Return the estimated cost of `system`, with its plan as notes. Nothing is trained.

    A large built-in corpus is not read.

    Args:
        gpu: The GPU to price the plan on, such as "h100"; or "here" for this machine.
        gpus: The number of devices.
        **options: The arguments of `system`, except `out`.
    """
    options.pop("general", None)
    plan, _ = _build_plan(options, gpu, gpus, read_large_corpus=False)
    return plan.estimate_total_cost()


def system(
    train: PairSource | None = None,
    valid: PairSource | None = None,
    *,
    out: PathLike,
    test: PairSource | None = None,
    in_domain: PairSource | None = None,
    mono: TextSource | None = None,
    general: PairSource | None = None,
    device: str | None = None,
    encoding: str | None = None,
    **options: Any,
) -> System:
    """Build a system with back-translation, fine-tuning, an ensemble and reranking; return it.

    The same call again resumes, and a changed one rebuilds only what depends on the change.
    Under torchrun, every rank makes this call.

    Args:
        train: The general-domain training pairs, in any form that `nmt_core.train` accepts.
        valid: The tuning pairs, for validation and the reranker. By default some are held out.
        out: The output directory, for the stages, the finished system and the report.
        test: The pairs that the report scores. By default some are held out.
        in_domain: Pairs to add to the training data, and then to fine-tune on.
        mono: Monolingual text in the target language, to back-translate.
        general: Pairs on which to measure how much fine-tuning forgets.
        device: "cpu", "mps", "cuda" or "cuda:N". By default, the best one available.
        encoding: The encoding of text files that are not UTF-8.
        **options: The options of `nmt system`, such as `data`, `preset` or `members`. `minutes`
            is the budget of all stages together; `steps` or `epochs` is that of each member.
    """
    distributed = DistributedContext.init_distributed(select_device(device))
    output = System(Path(parse_path(out, "out")))
    options |= {"train": train, "valid": valid, "test": test, "in_domain": in_domain, "mono": mono}
    options |= {"device": device, "encoding": encoding}
    plan, inputs = _build_plan(options, "here", distributed.world_size)
    assert inputs
    sources, references = zip(*inputs.test, strict=True)
    tokenizer = plan.baseline.training.bleu_tokenizer
    scorer = Scorer(references, inputs.train.tgt_lang, tokenizer)
    Scorer(sources, inputs.train.src_lang)  # fail early: backward models validate on the sources
    general_pairs = _read_general_domain_pairs(general, inputs, encoding)
    log.info(plan.estimate_total_cost())

    with ExitStack() as stack:
        distributed.run_on_main_process(
            lambda: stack.enter_context(lock_output_directory(output.directory))
        )
        cache = ArtifactCache(output.directory / CACHE_DIRECTORY)
        stages = {}
        for stage, models in Pipeline(plan, inputs, cache, general_pairs, device).run_stages():
            stages[stage] = translate_test_set(cache, models, sources, device)
        distributed.run_on_main_process(
            lambda: _publish_results(output, stages, inputs, cache, scorer, tokenizer)
        )
    return output


def _publish_results(
    output: System,
    stages: Mapping[str, StageOutput],
    inputs: SystemInputs,
    cache: ArtifactCache,
    scorer: Scorer,
    tokenizer: str | None,
) -> None:
    """Score `stages`, and write the final system, translations and report to `output`."""
    sources, references = zip(*inputs.test, strict=True)
    oracle_translations = select_oracle_translations(
        stages["e"].nbest_lists, references, inputs.train.tgt_lang, tokenizer
    )
    rows = build_result_rows(stages, scorer, cache, output.directory)
    forgetting = None
    if "c" in stages:
        forgetting = Run(stages["c"].models[0]).record["result"].get("general")
    final_system = stages["e"].models[0]
    system_config = read_json(final_system / SYSTEM_FILE)
    results = {
        "src_lang": inputs.train.src_lang,
        "tgt_lang": inputs.train.tgt_lang,
        "rows": rows,
        "oracle": asdict(scorer.compare([oracle_translations])[0]),
        "general": forgetting,
        "hardware": Run(stages["a"].models[0]).record["result"]["device"],
        "work": list(cache.entries.values()),
        **{name: system_config[name] for name in ("nbest", "weights", "tuning_bleu")},
    }

    hypotheses = {stage: stages[stage].hypotheses for stage in stages}
    texts = hypotheses | {"oracle": oracle_translations, "source": sources, "reference": references}
    contents = {f"test.{name}.txt": b"".join(map(encode_line, texts[name])) for name in texts}
    contents[RESULTS_FILE] = encode_json(results)
    contents[REPORT_FILE] = render_report(results, inputs.test, hypotheses).encode()
    publish_outputs(output.directory, final_system, contents)
    log.info(f"\n{format_summary(rows)}\nsaved {output.directory}; its report is {output.report}")


def _build_plan(
    options: dict[str, Any], gpu: str, gpu_count: int, read_large_corpus: bool = True
) -> tuple[SystemPlan, SystemInputs | None]:
    """Return the plan for `options`, which are consumed, and the inputs if they were read."""
    corpora = {name: options.pop(name, None) for name in CORPUS_OPTIONS}
    encoding = options.pop("encoding", None)
    device = options.pop("device", None)
    preset = options.pop("preset", None) or DEFAULT_PRESET
    system_names = [spec.name for spec in fields(SystemSettings) if spec.name in options]
    settings = SystemSettings(**{name: options.pop(name) for name in system_names})
    overrides = load_overrides(options.pop("config", None), options)

    inputs = None
    if not read_large_corpus and (info := LARGE_CORPORA.get(corpora["data"])):
        languages = resolve_language_pair(corpora["data"], corpora["src_lang"], corpora["tgt_lang"])
        in_domain = read_held_out_pairs(corpora["in_domain"], *languages, encoding=encoding)
        sizes = CorpusSizes(
            info.pairs, info.length, len(in_domain), info.mono, ASSUMED_HELD_OUT_PAIRS
        )
    else:
        max_length = overrides.get("max_length", DataSettings.max_length)
        inputs = SystemInputs.load(**corpora, max_length=max_length, encoding=encoding)
        sizes = inputs.sizes
    plan = SystemPlan.from_options(settings, sizes, preset, overrides, device, gpu, gpu_count)
    return plan, inputs


def _read_general_domain_pairs(
    general: PairSource | None, inputs: SystemInputs, encoding: str | None
) -> list[Pair]:
    if general is not None and not inputs.in_domain:
        raise UserError("--general has no effect without --in-domain")
    corpus = inputs.train
    return read_held_out_pairs(general, corpus.src_lang, corpus.tgt_lang, encoding=encoding)
