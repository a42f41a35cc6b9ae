"""Generate the tables of docs/results.md: the recorded runs, beside published results."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

from nmt_core.course import published
from nmt_core.course.records import select_experiment_rows
from nmt_core.course.rows import Rows, describe_datasets, format_row_cells, list_bleu_signatures
from nmt_core.files import read_json


class ResultTable(NamedTuple):
    """One recorded experiment, with further `columns` and a column of published results."""

    experiment: str | None
    title: str
    columns: Sequence[str] = ()
    published_heading: str = ""
    published_results: Mapping[str, Any] | None = None  # by system name


ODC_GAINS = {name: f"{gain:+.2f}" for name, gain in published.ODC_GAINS.items()}
PTB_PERPLEXITIES = {
    "5-gram": published.PTB_PERPLEXITIES["5-gram"],
    "Transformer-XL, long run": published.TRANSFORMER_XL,
}
ATTENTION_BLEU = {
    "rnn-fixed": published.ATTENTION["fixed context"],
    "luong": published.ATTENTION["attention"],
}
WMT20_STAGE_BLEU = {
    pair: {f"({stage})": bleu for stage, bleu in zip("abcde", scores, strict=True)}
    for pair, scores in published.WMT20.items()
}

TABLES_BY_CHAPTER = {
    1: [ResultTable(None, "A dictionary and a Transformer")],
    2: [ResultTable("vocabulary", "Vocabulary size")],
    3: [ResultTable("seeds on test", "Five seeds")],
    4: [ResultTable("bottleneck", "Attention", (), "published, on WMT14 en-fr", ATTENTION_BLEU)],
    5: [ResultTable("variants, seed 1", "Variants, with one of two seeds")],
    6: [ResultTable("sampling", "Search and sampling")],
    7: [ResultTable("ablation", "From the 2017 recipe to the default")],
    8: [ResultTable("remedies", "Regularisers, added cumulatively")],
    9: [
        ResultTable("students", "Students"),
        ResultTable("odc", "Online distillation", (), "published gain, on NIST zh-en", ODC_GAINS),
    ],
    10: [ResultTable("time", "Three model sizes", ["parameters"])],
    11: [
        ResultTable(
            "ladder",
            "Language models",
            ["parameters"],
            "published, at its own size",
            PTB_PERPLEXITIES,
        )
    ],
    12: [
        ResultTable("adaptive", "Test-time adaptation"),
        ResultTable("translation", "Output layers of a translation model"),
    ],
    13: [ResultTable("ways", "Transfer from a pre-trained language model")],
    14: [ResultTable("data", "Synthetic data")],
    15: [ResultTable("leash", "Fine-tuning"), ResultTable("teams", "Ensembles")],
    16: [ResultTable("features", "Reranking features")],
    17: [
        ResultTable(pair, "The stages", ["minutes"], "published, on news", scores)
        for pair, scores in WMT20_STAGE_BLEU.items()
    ],
    18: [
        ResultTable(
            f"into {pair.removeprefix('en-')}",
            "WMT20's submissions",
            published_heading="official",
            published_results={"Tohoku-AIP-NTT": bleu},
        )
        for pair, bleu in published.OFFICIAL.items()
    ],
    19: [ResultTable("frontier", "Quality against latency", ["speedup"])],
    20: [ResultTable("race", "RecoverSAT", ["speedup"])],
    21: [ResultTable("books", "RefNet", ["decoding_speed"])],
}


def _format_table(table: ResultTable, rows: Rows) -> str:
    formatted_rows = format_row_cells(rows, table.columns)
    for cells in formatted_rows:
        cells.pop("chrF", None)
        if table.published_results:
            cells[table.published_heading] = str(table.published_results.get(cells["system"], ""))
    heading = f"**{table.title}**, on {describe_datasets(rows)}."
    markdown = tabulate(formatted_rows, "keys", "github", disable_numparse=True)
    signatures = [f"`{signature}`" for signature in list_bleu_signatures(rows)]
    return "\n\n".join([heading, markdown, *signatures])


def build_sections(chapters_directory: Path, titles: dict[str, str]) -> Iterator[str]:
    """Yield Markdown blocks for each chapter of `titles`, which are by file stem."""
    for name, title in titles.items():
        record = read_json(chapters_directory / "results" / f"{name}.json")
        yield f"### [{title}](../chapters/{name}.py)"
        yield (
            f"`{record['command']}` took {record['seconds'] / 60:.0f} minutes on "
            f"{record['hardware']}, with torch {record['versions']['torch']}."
        )
        for table in TABLES_BY_CHAPTER[int(name[:2])]:
            yield _format_table(table, select_experiment_rows(record, table.experiment))
