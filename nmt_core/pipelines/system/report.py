"""A system's report: one HTML file, with no script and no external resource."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from random import Random
from typing import Any

from jinja2 import Environment, StrictUndefined

from nmt_core.data.formats import Pair
from nmt_core.evaluation.pairwise import pairwise_chrf
from nmt_core.pipelines.system.results import (
    STAGE_TITLES,
    format_cost_cells,
    format_score_cells,
    format_score_delta,
)
from nmt_core.tasks.forgetting import describe_forgetting

TEMPLATE_PATH = Path(__file__).with_name("report.html")
EXAMPLES_PER_GROUP = 4


def render_report(
    results: Mapping[str, Any], test_pairs: Sequence[Pair], hypotheses: Mapping[str, Sequence[str]]
) -> str:
    """Return the HTML report, in which every value is escaped.

    Args:
        results: The contents of results.json.
        test_pairs: The test set.
        hypotheses: Each stage's translations of the test set, by stage.
    """
    rows = results["rows"]
    score_table = []
    cost_table = []
    for stage, row in rows.items():
        score_cells = format_score_cells(stage, row)
        score_table.append(score_cells | {"chrF step": format_score_delta(row.get("chrf_step"))})
        cost_table.append(
            {
                "stage": score_cells["stage"],
                **format_cost_cells(row),
                "sentences per second": f"{row['sentences_a_second']:,.0f}",
            }
        )
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(TEMPLATE_PATH.read_text(encoding="utf-8")).render(
        results=results,
        stage_titles=STAGE_TITLES,
        total_gain=format_score_delta(rows["e"]["bleu_gap"]),
        chart_max_bleu=max(1, *(row["bleu_interval"][1] for row in rows.values())),
        score_table=score_table,
        cost_table=cost_table,
        weight_table=[{name: f"{weight:+.3f}" for name, weight in results["weights"].items()}],
        forgetting=describe_forgetting(results["general"]) if results["general"] else None,
        test_pairs=test_pairs,
        hypotheses=hypotheses,
        example_groups=_select_examples(test_pairs, hypotheses),
    )


def _select_examples(
    test_pairs: Sequence[Pair], hypotheses: Mapping[str, Sequence[str]]
) -> dict[str, list[int]]:
    """Return test indices by heading: a random sample, and the largest chrF changes (a) to (e)."""
    deltas = []
    for (_, reference), baseline, final in zip(
        test_pairs, hypotheses["a"], hypotheses["e"], strict=True
    ):
        baseline_chrf, final_chrf, _ = pairwise_chrf([baseline, final, reference])[:, 2]
        deltas.append(final_chrf - baseline_chrf)
    indices = range(len(test_pairs))
    ascending = sorted(indices, key=lambda index: deltas[index])
    descending = ascending[::-1]
    return {
        "Random sample": Random(0).sample(indices, min(EXAMPLES_PER_GROUP, len(indices))),
        "Most improved": [index for index in descending[:EXAMPLES_PER_GROUP] if deltas[index] > 0],
        "Most degraded": [index for index in ascending[:EXAMPLES_PER_GROUP] if deltas[index] < 0],
    }
