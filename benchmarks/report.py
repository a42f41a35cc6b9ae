"""Writing the results into docs/performance.md, each between its <!-- name --> and <!-- end -->."""

from collections.abc import Callable
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from tabulate import tabulate

from benchmarks.environments import ROOT
from benchmarks.training import TARGET_BLEU
from nmt_core.course import plots
from nmt_core.course.pages import replace_section
from nmt_core.evaluation.scores import format_score_columns
from nmt_core.files import read_json
from nmt_core.models.serialization import BUNDLED_DIRECTORY

RESULTS_DIRECTORY = ROOT / "benchmarks" / "results"
PERFORMANCE_PAGE = ROOT / "docs" / "performance.md"
Rows = list[dict[str, Any]]


def _format_table(rows: Rows) -> str:
    return str(tabulate(rows, "keys", "github", disable_numparse=True))


def _plot_bar_chart(name: str, panels: dict[str, dict[str, float]], unit: str) -> str:
    figure, _ = plots.create_figure(len(panels), height=2.4, width=8)
    for index, (title, values) in enumerate(panels.items()):
        panel = figure.axes[index]
        colors = [plots.BLUE if "nmt_core" in system else plots.GREY for system in values]
        bars = panel.barh(list(values), list(values.values()), color=colors)
        panel.bar_label(bars, fmt="{:,.0f}", padding=2, fontsize=8)
        panel.set(title=title, xlim=(0, 1.35 * max(values.values())), xticks=[])
        panel.tick_params(labelleft=index == 0)
        panel.invert_yaxis()
    figure.supxlabel(unit, fontsize="medium")
    figure.savefig(PERFORMANCE_PAGE.parent / "figures" / f"{name}.png")
    return f"![{unit} of each system](figures/{name}.png)"


def _format_speed_table(rows: Rows) -> tuple[str, dict[str, float]]:
    best = {row["system"]: row for row in sorted(rows, key=lambda row: row["speed"])}
    nmt_core_speed = best["nmt_core"]["speed"]
    ranked = sorted(best.values(), key=lambda row: -row["speed"])
    table = [
        {
            "System": row["system"],
            "Target tokens/s": f"{row['speed']:,.0f}",
            "nmt_core is": f"{nmt_core_speed / row['speed']:.2f}x",
            "Peak MB": f"{row['megabytes']:,.0f}",
        }
        for row in ranked
    ]
    return _format_table(table), {row["system"]: row["speed"] for row in ranked}


def format_throughput_section(rows: Rows) -> str:
    table, speeds = _format_speed_table(rows)
    return f"{table}\n\n{_plot_bar_chart('throughput', {'': speeds}, 'target tokens a second')}"


def format_recurrent_section(rows: Rows) -> str:
    return _format_speed_table(rows)[0]


def format_quality_section(rows: Rows) -> str:
    rows = sorted(rows, key=lambda row: (row["system"] != "nmt_core", row["system"]))
    table = [
        {
            "System": row["system"],
            "Updates": f"{row.get('steps') or row['settings']['steps']:,}",
            "Training, s": f"{row.get('training', row['seconds']):.0f}",
            "Whole command, s": f"{row['seconds']:.0f}" if "training" in row else "",
            "Validation BLEU": f"{row['bleu']:.2f}",
        }
        for row in rows
    ]
    successful = sorted(
        (row for row in rows if row["bleu"] >= TARGET_BLEU), key=lambda row: row["seconds"]
    )
    nmt_core = next((row for row in successful if row["system"] == "nmt_core"), None)
    peer = next((row for row in successful if row["system"] != "nmt_core"), None)
    summary = "One side never reached the target."
    if nmt_core and peer:
        summary = (
            f"The fastest peer to get there, {peer['system']}, trains "
            f"{peer['seconds'] / nmt_core['training']:.1f} times as long as we do, and "
            f"{peer['seconds'] / nmt_core['seconds']:.1f} times as long as our whole command takes."
        )
    figure, axes = plots.create_figure()
    for system in dict.fromkeys(row["system"] for row in rows):
        points = [
            (row.get("training", row["seconds"]), row["bleu"])
            for row in rows
            if row["system"] == system
        ]
        axes.plot(*zip(*points, strict=True), marker="o", label=system)
    axes.axhline(TARGET_BLEU, color=plots.GREY, linestyle=":")
    axes.set(xlabel="seconds of training", ylabel="validation BLEU", xlim=0)
    figure.legend(loc="outside right center")
    figure.savefig(PERFORMANCE_PAGE.parent / "figures" / "quality.png")
    image_link = (
        "![validation BLEU against training time; each point is a run](figures/quality.png)"
    )
    return f"{_format_table(table)}\n\n{summary}\n\n{image_link}"


def format_recipe_section(rows: Rows, heading: str = "Corpus") -> str:
    return _format_table(
        [
            {
                heading: row["corpus"],
                "Budget": f"{row['minutes']} min" if row["minutes"] else "none",
                "Took": f"{row['seconds']:.0f} s",
                "Parameters": f"{row['parameters'] / 1e6:.1f}M",
                "Epochs": f"{row['epochs']:.1f}",
                "Validation BLEU": f"{row['bleu']:.2f}",
            }
            | {f"Test {name}": text for name, text in format_score_columns(row["test"]).items()}
            for row in rows
        ]
    )


def format_published_section(rows: Rows) -> str:
    scores = [row["test"]["bleu"] for row in rows]
    spread = f", standard deviation {stdev(scores):.2f}" if len(scores) > 1 else ""
    summary = f"Mean test BLEU {mean(scores):.2f}{spread} ({rows[0]['test']['bleu_signature']})."
    return f"{format_recipe_section(rows, 'Run')}\n\n{summary}"


def format_longer_section(rows: Rows) -> str:
    return format_recipe_section(rows, "Run")


def format_techniques_section(rows: Rows) -> str:
    return _format_table(
        [
            {
                "Model": row["model"],
                "Plain update, ms": f"{1000 * row['seconds']:.0f}",
                "With a teacher": f"{row['teacher'] - 1:+.0%}",
                "With R-Drop": f"{row['consistency'] - 1:+.0%}",
            }
            for row in rows
        ]
    )


def format_language_section(rows: Rows) -> str:
    return _format_table(
        [
            {
                "Preset": f"`{row['model']}`",
                "Plain update, ms": f"{1000 * row['seconds']:,.0f}",
                "With DropConnect": f"{row['drop_connect'] - 1:+.0%}",
            }
            for row in rows
        ]
    )


def format_commands_section(rows: Rows) -> str:
    return _format_table(
        [
            {
                "Command": row["command"],
                "Seconds": f"{row['seconds']:.2f}",
                "Peak MB": f"{row['megabytes']:.0f}",
            }
            for row in rows
        ]
    )


def format_scale_section(rows: Rows) -> str:
    return _format_table(
        [
            {
                "Pairs": f"{row['pairs']:,}",
                "Tokens a sentence": f"{row['length']:.0f}",
                "Pairs/s into ids": f"{row['pairs'] / row['encoding_seconds']:,.0f}",
                "Whole command, s": f"{row['seconds']:,.0f}",
                "Peak MB": f"{row['megabytes']:,.0f}",
            }
            for row in rows
        ]
    )


def format_decoding_section(rows: Rows) -> str:
    table: dict[str, dict[str, str]] = {}
    panels: dict[str, dict[str, float]] = {}
    for row in rows:
        setting = f"Beam {row['beam']}, batch {row['batch_size']}"
        system = row["system"]
        panels.setdefault(setting, {})[system] = row["speed"]
        table.setdefault(system, {"Engine": system})[setting] = f"{row['speed']:,.0f}"
    for row in rows:
        if (row["beam"], row["batch_size"]) == (5, 32):
            table[row["system"]] |= {"BLEU": f"{row['bleu']:.2f}", "Same": f"{row['same']:.1%}"}
    image_link = _plot_bar_chart("decoding", panels, "sentences a second")
    return f"{_format_table(list(table.values()))}\n\n{image_link}"


def format_reranking_section(rows: Rows) -> str:
    return _format_table(
        [
            {
                "Work": row["work"],
                "Seconds": f"{row['seconds']:.1f}",
                "That is": f"{row['seconds'] / row['other_seconds']:.2f} x {row['beside']}"
                if row["beside"]
                else "",
            }
            for row in rows
        ]
    )


SECTIONS: dict[str, Callable[[Rows], str]] = {
    "throughput": format_throughput_section,
    "recurrent": format_recurrent_section,
    "quality": format_quality_section,
    "recipe": format_recipe_section,
    "published": format_published_section,
    "longer": format_longer_section,
    "techniques": format_techniques_section,
    "language": format_language_section,
    "commands": format_commands_section,
    "scale": format_scale_section,
    "decoding": format_decoding_section,
    "reranking": format_reranking_section,
}


def format_model_card() -> str:
    """Return the Markdown table of the bundled models' scores."""
    table = []
    for path in sorted(BUNDLED_DIRECTORY.glob("*/record.json")):
        record = read_json(path)
        result = record["result"]
        size = sum(file.stat().st_size for file in path.parent.iterdir())
        table.append(
            {"Model": f"`{path.parent.name}`"}
            | {f"Test {name}": text for name, text in format_score_columns(record["test"]).items()}
            | {"Parameters": f"{result['parameters'] / 1e6:.1f}M", "MB": f"{size / 1e6:.1f}"}
            | {"Epochs": f"{result['epochs']:.1f}"}
        )
    signatures = (record["test"][f"{name}_signature"] for name in ("bleu", "chrf"))
    return "{}\n\nBLEU is `{}` and chrF `{}`.".format(_format_table(table), *signatures)


def update_documentation() -> None:
    """Rewrite the generated sections of the performance page and of the model card."""
    (PERFORMANCE_PAGE.parent / "figures").mkdir(exist_ok=True)
    for name, format_section in SECTIONS.items():
        text = "Not measured yet."
        if (RESULTS_DIRECTORY / f"{name}.json").exists():
            result = read_json(RESULTS_DIRECTORY / f"{name}.json")
            versions = ", ".join(" ".join(item) for item in result["versions"].items())
            source = f"`python -m benchmarks {name}` on {result['hardware']}; {versions}."
            text = f"{format_section(result['rows'])}\n\n{source}"
        _update_section(PERFORMANCE_PAGE, name, text)
    _update_section(BUNDLED_DIRECTORY / "README.md", "scores", format_model_card())


def _update_section(page: Path, name: str, text: str) -> None:
    page.write_text(replace_section(page, name, text), encoding="utf-8")
