"""Score translations by BLEU and chrF, and test each system against the first."""

import json
from argparse import ArgumentParser
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from nmt_core.cli.options import add_encoding_option
from nmt_core.data.arguments import complete_languages
from nmt_core.data.formats import TextFile, detect_language_pair, read_evaluation, read_texts
from nmt_core.data.languages import is_same_language, parse_file_language
from nmt_core.data.text_io import zip_aligned

if TYPE_CHECKING:
    from nmt_core.evaluation.scores import Score

SIGNIFICANCE_LEVEL = 0.05
LengthBuckets = dict[str, tuple[int, "Score"]]  # by range of lengths: sentence count and score


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("systems", nargs="+", metavar="HYP", help="hypotheses, in any format; - is stdin")
    add(
        "--ref",
        nargs="+",
        action="extend",
        required=True,
        metavar="REF",
        help="reference translations",
    )
    add("--lang", help="target language (default: that of the first reference)")
    add(
        "--tokenizer",
        metavar="NAME",
        help="sacreBLEU's tokenizer; none for tokenized text (default: by --lang)",
    )
    add(
        "--by-length",
        dest="source",
        metavar="SOURCE",
        help="also score by length bucket of these source sentences",
    )
    add_encoding_option(parser)
    add("--seed", type=int, help="random seed of bootstrap resampling")
    add("--json", dest="as_json", action="store_true", help="print unrounded JSON")


def run_command(
    systems: list[str],
    ref: list[str],
    lang: str | None = None,
    source: str | None = None,
    encoding: str | None = None,
    as_json: bool = False,
    **options: Any,
) -> None:
    from nmt_core.evaluation.analysis import by_length
    from nmt_core.evaluation.scores import compare

    lang = lang or _detect_target_language(systems[0], ref[0], encoding)
    names, hypotheses, references = read_evaluation(systems, ref, lang, encoding=encoding)
    scores = compare(hypotheses, references, lang, **options)
    buckets: list[LengthBuckets] = [{} for _ in names]
    if source:
        src_lang = parse_file_language(source)
        if src_lang is None:
            detected_languages = detect_language_pair([source], encoding=encoding)
            src_lang, _ = complete_languages(None, lang, detected_languages)
        files: list[TextFile] = [(ref[0], "ref", lang), (source, "src", src_lang)]
        _, source_texts = read_texts(files, encoding=encoding)
        named_source = next(iter(source_texts.items()))
        sources = [row[0] for row in zip_aligned([named_source, (ref[0], references[0])])]
        options["src_lang"] = src_lang or ""
        buckets = [by_length(sources, lines, references, lang, **options) for lines in hypotheses]
    if as_json:
        _print_json(names, scores, buckets if source else None)
    else:
        _print_report(names, scores, buckets)


def _print_json(
    names: list[str], scores: list["Score"], buckets: list[LengthBuckets] | None
) -> None:
    """Print one JSON object for each system, with its `buckets` if they are given."""
    rows = [{"system": name} | asdict(score) for name, score in zip(names, scores, strict=True)]
    if buckets is not None:
        for row, system_buckets in zip(rows, buckets, strict=True):
            row["by_length"] = {
                lengths: {"sentences": sentence_count} | asdict(score)
                for lengths, (sentence_count, score) in system_buckets.items()
            }
    print(json.dumps(rows, indent=2, ensure_ascii=False))


def _print_report(names: list[str], scores: list["Score"], buckets: list[LengthBuckets]) -> None:
    """Print each system's scores, paired test and length buckets, and then the signatures."""
    from nmt_core.evaluation.scores import METRIC_LABELS

    for name, score, system_buckets in zip(names, scores, buckets, strict=True):
        print(name)
        for metric, label in METRIC_LABELS.items():
            print(f"  {label} {score.format_columns()[label]}{_format_significance(score, metric)}")
        for lengths, (sentence_count, bucket_score) in system_buckets.items():
            print(f"  length {lengths:>5}: {bucket_score} on {sentence_count:,} sentences")
    print(f"\nIn brackets: 95% bootstrap intervals, seed {scores[0].seed}.")
    for metric, label in METRIC_LABELS.items():
        print(f"{label} signature: {getattr(scores[0], f'{metric}_signature')}")


def _detect_target_language(hypothesis: str, reference: str, encoding: str | None) -> str | None:
    """Return the language of the file `reference`.

    Of a file of pairs, that is the side that the name `hypothesis` gives, or else the last.
    """
    if language := parse_file_language(reference):
        return language
    first, last = detect_language_pair([reference], encoding=encoding)
    hypothesis_language = parse_file_language(hypothesis)
    if first and hypothesis_language and is_same_language(first, hypothesis_language):
        return last if last and is_same_language(last, hypothesis_language) else first
    return last or first or hypothesis_language


def _format_significance(score: "Score", metric: str) -> str:
    """Return the paired test of `metric` against the first system, or "" for that system."""
    delta = getattr(score, f"{metric}_gap")
    if delta is None:
        return ""
    if delta.difference == 0:
        return "   no difference from the first"
    if delta.p >= SIGNIFICANCE_LEVEL:
        conclusion = "not significant"
    else:
        conclusion = "better" if delta.difference > 0 else "worse"
    lower, upper = delta.interval
    difference = f"{delta.difference:+.2f} [{lower:+.2f}, {upper:+.2f}]"
    return f"   {difference} against the first, p = {delta.p:.3f}: {conclusion}"
