"""Plots in the course's style. Importing this module sets matplotlib's rcParams."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import matplotlib
import matplotlib_fontja  # noqa: F401  (importing it registers its font)
import numpy as np
from cycler import cycler
from matplotlib.figure import Figure

from nmt_core.evaluation.scores import METRIC_LABELS

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLORS = BLUE, ORANGE, GREEN, RED, PURPLE, SKY, GREY = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#D55E00",
    "#CC79A7",
    "#56B4E9",
    "#777777",
)

matplotlib.rcParams.update(
    {
        "axes.prop_cycle": cycler(color=COLORS),
        "axes.spines.right": False,
        "axes.spines.top": False,
        "axes.titlesize": "medium",
        "figure.constrained_layout.use": True,
        "font.family": ["DejaVu Sans", "IPAexGothic"],  # the second has Japanese glyphs
        "legend.frameon": False,
        "savefig.dpi": 100,
        "savefig.facecolor": "white",
        "text.parse_math": False,  # a $ in a label is a literal character
    }
)

Log = Sequence[Mapping[str, Any]]


def create_figure(
    columns: int = 1, height: float = 3.2, width: float = 7.5, rows: int = 1
) -> tuple[Figure, Any]:
    """Return a figure of `width` by `height` inches, and its `rows` by `columns` axes."""
    figure = Figure(figsize=(width, height))
    return figure, figure.subplots(rows, columns)


def plot_learning_curves(logs: Mapping[str, Log]) -> Figure:
    """Plot training loss and validation BLEU from `logs`, which are by run name."""
    figure, (loss_axes, bleu_axes) = create_figure(2)
    for name, log in logs.items():
        steps = [entry["step"] for entry in log]
        loss_axes.plot(steps, [entry["loss"] for entry in log], label=name)
        points = [(entry["step"], entry["valid"]["bleu"]) for entry in log if "valid" in entry]
        bleu_axes.plot(*zip(*points, strict=True), marker="o", markersize=4)
    loss_axes.set(xlabel="updates", ylabel="training loss (nats per token)", ylim=0, xlim=0)
    bleu_axes.set(xlabel="updates", ylabel="validation BLEU", ylim=0, xlim=0)
    loss_axes.legend()
    return figure


def plot_intervals(axes: Any, rows: Mapping[str, Mapping[str, Any]], measure: str = "bleu") -> None:
    """Plot `measure` of each of `rows` with its 95% confidence interval, the first at the top."""
    for position, row in enumerate(rows.values()):
        axes.plot(row[f"{measure}_interval"], [position, position], color=SKY)
        axes.plot(row[measure], position, "o", color=BLUE)
    axes.set_yticks(range(len(rows)), rows)
    axes.set(xlabel=METRIC_LABELS.get(measure, measure), ylim=(len(rows) - 0.5, -0.5))


def plot_bleu_deltas(axes: Any, rows: Mapping[str, Mapping[str, Any]]) -> None:
    """Plot each row's BLEU minus the first's, with the paired 95% confidence interval."""
    deltas = {
        name: {"bleu": delta["difference"], "bleu_interval": delta["interval"]}
        for name, row in rows.items()
        if (delta := row["bleu_gap"])
    }
    plot_intervals(axes, deltas)
    axes.axvline(0, color=GREY, linestyle=":")
    axes.set(xlabel=f"BLEU above '{next(iter(rows))}'")


def plot_flowchart(axes: Any, nodes: Mapping[str, Any], edges: Iterable[tuple[str, str]]) -> None:
    """Plot `nodes`, which map labels to (x, y, color), with an arrow for each pair in `edges`."""
    texts = {}
    for label, (x, y, color) in nodes.items():
        box_style = {"boxstyle": "round,pad=0.4", "facecolor": color + "33", "edgecolor": color}
        texts[label] = axes.text(x, y, label, ha="center", va="center", size=9, bbox=box_style)
    for start, end in edges:
        arrow_style = {
            "arrowstyle": "->",
            "color": GREY,
            "patchA": texts[start].get_bbox_patch(),
            "patchB": texts[end].get_bbox_patch(),
        }
        axes.annotate("", nodes[end][:2], nodes[start][:2], arrowprops=arrow_style)
    xs, ys, _ = zip(*nodes.values(), strict=True)
    axes.set(xlim=(min(xs) - 0.5, max(xs) + 0.5), ylim=(min(ys) - 0.5, max(ys) + 0.5))
    axes.set_axis_off()


def plot_confidence_band(
    axes: Any, x: Sequence[Any], rows: Iterable[Mapping[str, Any]], label: str = ""
) -> None:
    """Plot the BLEU of `rows` against `x`, with a band of 95% confidence intervals."""
    bleu, lower, upper = zip(*((row["bleu"], *row["bleu_interval"]) for row in rows), strict=True)
    (line,) = axes.plot(x, bleu, marker="o", markersize=4, label=label)
    axes.fill_between(x, lower, upper, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set(ylabel="BLEU")


def set_log_ticks(axes: Any, ticks: Sequence[float], axis: str = "x") -> None:
    """Make `axis` logarithmic, with plain-text labels at `ticks` only."""
    axes.set(**{f"{axis}scale": "log"})
    getattr(axes, f"{axis}axis").set_ticks(ticks, [f"{tick:,g}" for tick in ticks])
    getattr(axes, f"{axis}axis").set_ticks([], minor=True)


def plot_attention(source: Sequence[str], target: Sequence[str], weights: np.ndarray) -> Figure:
    """Plot `weights` [T, S], with a row per `target` token and a column per `source` token."""
    figure, axes = create_figure(height=1.6 + 0.26 * len(target), width=2.8 + 0.3 * len(source))
    image = plot_heatmap(axes, source, target, weights)
    axes.set(xlabel="source", ylabel="translation")
    figure.colorbar(image, label="attention weight", shrink=0.7)
    return figure


def plot_heatmap(axes: Any, columns: Sequence[str], rows: Sequence[str], weights: Any) -> Any:
    """Plot `weights` [len(rows), len(columns)] with those tick labels, and return the image."""
    axes.set_xticks(range(len(columns)), columns, rotation=50, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(rows)), rows)
    return axes.imshow(weights, cmap="Blues", vmin=0)


def plot_token_grid(
    axes: Any, rows: Sequence[Sequence[str]], colors: Sequence[Sequence[str]]
) -> None:
    """Plot `rows` of tokens as tiles with `colors` of the same shape, the first row at the top."""
    for y, (row, row_colors) in enumerate(zip(rows, colors, strict=True)):
        for x, (token, color) in enumerate(zip(row, row_colors, strict=True)):
            axes.barh(y, 0.96, 0.85, x - 0.48, color=color, alpha=0.25)
            axes.text(x, y, token.lstrip("▁"), ha="center", va="center", size=8)
    axes.set(xticks=[], yticks=range(len(rows)), ylim=(len(rows) - 0.5, -0.5))
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)


def plot_speed_quality(axes: Any, rows: Mapping[str, Mapping[str, Any]]) -> None:
    """Plot the BLEU of `rows` against speed-up, coloured by the first word of their names."""
    colors_by_family: dict[str, str] = {}
    for number, (name, row) in enumerate(rows.items(), start=1):
        family = name.split()[0].strip(",")
        next_color = COLORS[len(colors_by_family) % len(COLORS)]
        color = colors_by_family.setdefault(family, next_color)
        point = row["speedup"], row["bleu"]
        axes.plot(*point, "o", color=color, label=f"{number}  {name}")
        axes.annotate(str(number), point, (5, 2), textcoords="offset points", size=8)
    axes.set(xlabel="speed-up over greedy search, at batch 1", ylabel="BLEU", xlim=0)
    axes.figure.legend(loc="outside right center", fontsize=8)


def plot_alignment(
    source: Sequence[str], target: Sequence[str], links: Sequence[tuple[int, int]]
) -> Figure:
    """Plot `links`, pairs of indices into `source` and `target`; red ones cross two or more."""
    figure, axes = create_figure(height=1.7)
    source_xs = _plot_words(axes, source, y=1, vertical_alignment="bottom")
    target_xs = _plot_words(axes, target, y=0, vertical_alignment="top")
    for source_index, target_index in links:
        crossing_count = sum(
            (source_index - other_source) * (target_index - other_target) < 0
            for other_source, other_target in links
        )
        color = RED if crossing_count > 1 else GREY
        axes.plot([source_xs[source_index], target_xs[target_index]], [0.95, 0.05], color=color)
    axes.set(xlim=(0, 1), ylim=(-0.25, 1.25))
    axes.set_axis_off()
    return figure


def _plot_words(axes: Any, words: Sequence[str], y: float, vertical_alignment: str) -> np.ndarray:
    """Spread `words` over x in [0, 1] at height `y`, and return their centres."""
    widths = np.array([_count_display_columns(word) + 2 for word in words])
    xs = (widths.cumsum() - widths / 2) / widths.sum()
    for word, x in zip(words, xs, strict=True):
        axes.text(x, y, word, ha="center", va=vertical_alignment)
    return xs


def _count_display_columns(text: str) -> int:
    """Return the width of `text`, counting each East Asian wide character as two columns."""
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)
