"""BLEU and chrF by sacreBLEU (Post 2018). Validation and testing share this scorer."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

from nmt_core.errors import UserError
from nmt_core.evaluation.bootstrap import (
    bootstrap_scores,
    compute_confidence_interval,
    compute_p_value,
)
from nmt_core.evaluation.inputs import (
    Lines,
    References,
    check_line_count,
    collect_candidate_lists,
    collect_items,
    collect_lines,
    collect_reference_sets,
)
from nmt_core.evaluation.sacrebleu_adapter import build_bleu_metric, build_chrf_metric

DEFAULT_SEED = 12345
METRIC_LABELS = {"bleu": "BLEU", "chrf": "chrF"}


@dataclass(frozen=True)
class ScoreDelta:
    """A system's score minus the baseline's, with its paired-bootstrap interval and p-value."""

    difference: float
    interval: tuple[float, float]
    p: float


@dataclass(frozen=True)
class Score:
    """Corpus scores from 0 to 100, with 95% bootstrap confidence intervals."""

    bleu: float
    bleu_interval: tuple[float, float]
    bleu_signature: str
    bleu_gap: ScoreDelta | None
    chrf: float
    chrf_interval: tuple[float, float]
    chrf_signature: str
    chrf_gap: ScoreDelta | None
    seed: int

    def __str__(self) -> str:
        return ", ".join(f"{label} {text}" for label, text in self.format_columns().items())

    def format_columns(self) -> dict[str, str]:
        """Return each metric's formatted score and interval, keyed by its label."""
        return format_score_columns(vars(self))


def format_score_columns(row: Mapping[str, Any]) -> dict[str, str]:
    """Format `row`, the fields of a `Score`, as {metric label: "score [low, high]"}."""
    columns = {}
    for metric_name, label in METRIC_LABELS.items():
        low, high = row[f"{metric_name}_interval"]
        columns[label] = f"{row[metric_name]:.2f} [{low:.2f}, {high:.2f}]"
    return columns


class _MetricResult(NamedTuple):
    """One system's result on one metric, in the order of the fields of `Score`."""

    value: float
    interval: tuple[float, float]
    signature: str
    gap: ScoreDelta | None


class Scorer:
    """Scores hypotheses against fixed `references`: one iterable of lines, or several.

    `tokenizer` names the BLEU tokenizer. By default it follows `lang`, or the references' script.
    """

    def __init__(
        self, references: References, lang: str | None = None, tokenizer: str | None = None
    ) -> None:
        reference_sets = collect_reference_sets(references)
        if not any(line.strip() for lines in reference_sets for line in lines):
            raise UserError("the references hold no text, expected at least one non-blank line")
        self.line_count = len(reference_sets[0])
        self._metrics = {
            "bleu": build_bleu_metric(reference_sets, lang, tokenizer),
            "chrf": build_chrf_metric(reference_sets),
        }

    def get_signature(self, name: str) -> str:
        """Return the sacreBLEU signature of the metric `name`, "bleu" or "chrf"."""
        return self._metrics[name].get_signature()

    def __call__(self, hypotheses: Lines) -> dict[str, float]:
        """Return the corpus scores of `hypotheses` by metric name, without resampling."""
        lines = self._collect_hypotheses(hypotheses, "hypotheses")
        return {
            name: metric.compute_score(metric.extract_corpus_statistics(lines).sum(axis=0).tolist())
            for name, metric in self._metrics.items()
        }

    def compare(self, systems: Iterable[Lines], seed: int = DEFAULT_SEED) -> list[Score]:
        """Return a `Score` for each of `systems`, with a paired test against the first.

        Each system is an iterable of hypotheses. `seed` seeds the bootstrap.
        """
        if not isinstance(seed, Integral) or seed < 0:
            raise UserError(f"--seed must be an integer of 0 or more, got {seed!r}")
        items = collect_items(systems, "systems", "lists of lines")
        if not items:
            raise UserError("systems is empty, expected at least one system")
        outputs = [
            self._collect_hypotheses(lines, f"systems[{index}]")
            for index, lines in enumerate(items)
        ]
        bleu_results = self._compare_on_metric("bleu", outputs, seed)
        chrf_results = self._compare_on_metric("chrf", outputs, seed)
        return [
            Score(*bleu, *chrf, seed=int(seed))
            for bleu, chrf in zip(bleu_results, chrf_results, strict=True)
        ]

    def _collect_hypotheses(self, hypotheses: Lines, name: str) -> list[str]:
        lines = collect_lines(hypotheses, name)
        check_line_count(lines, "translations", self.line_count)
        return lines

    def _compare_on_metric(
        self, metric_name: str, outputs: list[list[str]], seed: int
    ) -> list[_MetricResult]:
        """Return the result of each system in `outputs`; the first system is the baseline."""
        metric = self._metrics[metric_name]
        signature = metric.get_signature(outputs)
        values, samples = [], []
        for hypotheses in outputs:
            statistics = metric.extract_corpus_statistics(hypotheses)
            values.append(metric.compute_score(statistics.sum(axis=0).tolist()))
            samples.append(bootstrap_scores(statistics, metric.compute_score, seed))

        results = [
            _MetricResult(values[0], compute_confidence_interval(samples[0]), signature, None)
        ]
        for value, system_samples in zip(values[1:], samples[1:], strict=True):
            delta = value - values[0]
            delta_samples = system_samples - samples[0]
            gap = ScoreDelta(
                delta,
                compute_confidence_interval(delta_samples),
                compute_p_value(delta, delta_samples),
            )
            results.append(
                _MetricResult(value, compute_confidence_interval(system_samples), signature, gap)
            )
        return results


def score(
    hypotheses: Lines,
    references: References,
    lang: str | None = None,
    *,
    tokenizer: str | None = None,
    seed: int = DEFAULT_SEED,
) -> Score:
    """Return the BLEU and chrF of one system, with 95% confidence intervals and signatures.

    Args:
        hypotheses: The detokenized translations, one for each reference line.
        references: One iterable of lines, or several. A blank line is a missing reference.
        lang: The target language. By default the references' script selects the tokenizer.
        tokenizer: The name of a sacreBLEU tokenizer, instead of the one that `lang` selects.
        seed: The seed of the bootstrap.
    """
    lines = collect_lines(hypotheses, "hypotheses")
    return compare([lines], references, lang, tokenizer=tokenizer, seed=seed)[0]


def compare(
    systems: Iterable[Lines],
    references: References,
    lang: str | None = None,
    *,
    tokenizer: str | None = None,
    seed: int = DEFAULT_SEED,
) -> list[Score]:
    """Return a `Score` for each system, with a paired bootstrap test against the first.

    Args:
        systems: For each system, its detokenized translations.
        references: One iterable of lines, or several. A blank line is a missing reference.
        lang: The target language. By default the references' script selects the tokenizer.
        tokenizer: The name of a sacreBLEU tokenizer, instead of the one that `lang` selects.
        seed: The seed of the bootstrap.
    """
    return Scorer(references, lang, tokenizer).compare(systems, seed)


def select_by_sentence_bleu(
    candidates: Iterable[Lines],
    references: References,
    lang: str | None,
    tokenizer: str | None = None,
) -> list[str]:
    """Return, from each list in `candidates`, the first text with the highest sentence BLEU.

    There is one list per line of `references`. The other parameters are those of `score`.
    """
    reference_sets = collect_reference_sets(references)
    candidate_lists = collect_candidate_lists(candidates, len(reference_sets[0]))
    metric = build_bleu_metric(reference_sets, lang, tokenizer, effective_order=True)
    selected = []
    for index, texts in enumerate(candidate_lists):
        scores = [
            metric.compute_score(metric.extract_segment_statistics(text, index)) for text in texts
        ]
        selected.append(texts[scores.index(max(scores))])
    return selected
