"""Each stage's translations of the test set, their scores, and the stage's cost."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from tabulate import tabulate

from nmt_core.evaluation.oracle import extract_bleu_statistics, select_oracle_candidates
from nmt_core.evaluation.scores import Scorer, format_score_columns
from nmt_core.files import read_json, write_json
from nmt_core.inference.reranking import Reranker
from nmt_core.inference.translator import Translator
from nmt_core.pipelines.system.artifact_cache import ArtifactCache, restrict_to_main_process
from nmt_core.training.usage import format_duration

STAGE_TITLES = {
    "a": "baseline",
    "b": "+ back-translation",
    "c": "+ fine-tuning",
    "d": "+ ensemble",
    "e": "+ reranking",
}


@dataclass(frozen=True)
class StageOutput:
    """A stage's models, and their translations of the test set."""

    models: list[Path]
    nbest_lists: list[list[str]]  # one for each test sentence, best first
    sentences_per_second: float

    @property
    def hypotheses(self) -> list[str]:
        """The best translation of each test sentence."""
        return [candidates[0] for candidates in self.nbest_lists]


def translate_test_set(
    cache: ArtifactCache, models: list[Path], sources: Sequence[str], device: str | None
) -> StageOutput:
    """Return the translations of `sources` by `models`, from `cache` if it has them."""

    def write_translations(directory: Path) -> None:
        translator = Translator.load(models, device, quiet=True)
        nbest = translator.engine.nbest if isinstance(translator.engine, Reranker) else 1
        start_time = time.monotonic()
        lists = [[entry.text for entry in entries] for entries in translator.nbest(sources, nbest)]
        throughput = len(lists) / (time.monotonic() - start_time)
        write_json(directory / "test.json", {"speed": throughput, "lists": lists})

    cache.stage = ""  # testing counts towards no stage's cost
    builder = restrict_to_main_process(write_translations)
    record = read_json(cache.get_or_build("test", [models, sources], builder) / "test.json")
    return StageOutput(models, record["lists"], record["speed"])


def build_result_rows(
    stages: Mapping[str, StageOutput], scorer: Scorer, cache: ArtifactCache, output_directory: Path
) -> dict[str, dict[str, Any]]:
    """Return the `rows` of results.json, by stage.

    A row has the scores, their differences from the baseline (`bleu_gap`) and from the previous
    stage (`bleu_step`), the cost, and the models' paths relative to `output_directory`.
    """
    scores = scorer.compare([output.hypotheses for output in stages.values()])
    rows = {stage: asdict(score) for stage, score in zip(stages, scores, strict=True)}
    for previous_stage, stage in pairwise(stages):
        _, score = scorer.compare([stages[previous_stage].hypotheses, stages[stage].hypotheses])
        deltas = asdict(score)
        rows[stage] |= {"bleu_step": deltas["bleu_gap"], "chrf_step": deltas["chrf_gap"]}
    for stage, output in stages.items():
        rows[stage] |= {
            "seconds": cache.sum_usage("seconds", stage),
            "device_hours": cache.sum_usage("device_hours", stage),
            "sentences_a_second": output.sentences_per_second,
            "models": [path.relative_to(output_directory).as_posix() for path in output.models],
        }
    return rows


def select_oracle_translations(
    nbest_lists: list[list[str]], references: Sequence[str], lang: str, tokenizer: str | None
) -> list[str]:
    """Return one candidate from each of `nbest_lists`, selected to maximize corpus BLEU."""
    statistics = extract_bleu_statistics(nbest_lists, references, lang, tokenizer)
    indices = select_oracle_candidates(statistics)
    return [candidates[index] for candidates, index in zip(nbest_lists, indices, strict=True)]


def format_score_cells(stage: str, row: Mapping[str, Any]) -> dict[str, str]:
    """Return the title and the scores of the result `row` of `stage`, by column heading."""
    return {
        "stage": f"({stage}) {STAGE_TITLES[stage]}",
        **format_score_columns(row),
        "BLEU step": format_score_delta(row.get("bleu_step")),
    }


def format_cost_cells(row: Mapping[str, Any]) -> dict[str, str]:
    """Return the device time of a result `row`, and per BLEU point if its gain is significant."""
    delta = row.get("bleu_step")
    time_per_point = ""
    if delta and delta["interval"][0] > 0:
        time_per_point = format_duration(row["device_hours"] / delta["difference"])
    return {"device time": format_duration(row["device_hours"]), "per BLEU point": time_per_point}


def format_score_delta(delta: Mapping[str, Any] | None) -> str:
    """Return a saved `ScoreDelta` with its confidence interval and p-value; "" for None."""
    if not delta:
        return ""
    lower, upper = delta["interval"]
    return f"{delta['difference']:+.2f} [{lower:+.2f}, {upper:+.2f}], p = {delta['p']:.3f}"


def format_summary(rows: Mapping[str, Mapping[str, Any]]) -> str:
    """Return the result `rows` as a text table, followed by the BLEU signature."""
    cells = [format_score_cells(stage, row) | format_cost_cells(row) for stage, row in rows.items()]
    return f"{tabulate(cells, 'keys', disable_numparse=True)}\n{rows['a']['bleu_signature']}"
