"""Formatting of result rows, whether just computed or loaded from a record."""

from collections.abc import Mapping, Sequence
from statistics import stdev
from typing import Any

from nmt_core.course.display import table
from nmt_core.evaluation.scores import format_score_columns

Row = dict[str, Any]
Rows = dict[str, Row]  # by system name; the first is the baseline


def format_row_cells(rows: Rows, columns: Sequence[str] = ()) -> list[dict[str, str]]:
    """Return the scores and further `columns` of each of `rows` as text, by column heading."""
    has_bleu_deltas = any(row.get("bleu_gap") for row in rows.values())
    formatted_rows = []
    for system, row in rows.items():
        cells = {"system": system}
        if "bleu" in row:
            cells |= format_score_columns(row)
        if "perplexity" in row:
            cells |= _format_perplexity(row, baseline=next(iter(rows.values())))
        if has_bleu_deltas:
            cells["BLEU gain"] = _format_bleu_delta(row["bleu_gap"])
        for column in columns:
            cells[column.replace("_", " ")] = _format_value(row.get(column, ""))
        formatted_rows.append(cells)
    return formatted_rows


def list_bleu_signatures(rows: Rows) -> list[str]:
    """Return the distinct sacreBLEU signatures of `rows`."""
    return list(dict.fromkeys(row["bleu_signature"] for row in rows.values() if "bleu" in row))


def show_rows(rows: Rows, provenance: str, columns: Sequence[str] = ()) -> None:
    """Show `rows` as a table, captioned with `provenance` and their sacreBLEU signatures."""
    table(format_row_cells(rows, columns), " ".join([provenance, *list_bleu_signatures(rows)]))


def describe_datasets(rows: Rows) -> str:
    """Return the language pairs and splits of `rows`, such as "en-de test sentences"."""
    descriptions = (f"{row['pair']} {row['split']} sentences" for row in rows.values())
    return " and ".join(dict.fromkeys(descriptions))


def compute_bleu_std(rows: Rows) -> float:
    """Return the sample standard deviation of BLEU over `rows`, one for each seed."""
    return stdev(row["bleu"] for row in rows.values())


def _format_perplexity(row: Row, baseline: Row) -> dict[str, str]:
    """Format the perplexity, and its change from `baseline` with a 95% confidence interval."""
    perplexity = row["perplexity"]
    change = ""
    if row["ratio_interval"]:
        ratio = perplexity / baseline["perplexity"]
        lower, upper = row["ratio_interval"]
        change = f"{ratio - 1:+.1%} [{lower - 1:+.1%}, {upper - 1:+.1%}]"
    decimals = 1 if perplexity > 30 else 2
    return {"perplexity": f"{perplexity:.{decimals}f}", "change": change}


def _format_bleu_delta(delta: Mapping[str, Any] | None) -> str:
    if not delta:
        return ""
    lower, upper = delta["interval"]
    return f"{delta['difference']:+.2f} [{lower:+.2f}, {upper:+.2f}]"


def _format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value)
