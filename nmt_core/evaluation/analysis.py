"""Scores by source length, and the alignment error rate."""

import math
from collections.abc import Collection, Iterable
from itertools import pairwise
from numbers import Integral

from nmt_core.errors import UserError
from nmt_core.evaluation import scripts
from nmt_core.evaluation.inputs import (
    Lines,
    References,
    check_line_count,
    collect_items,
    collect_lines,
    collect_reference_sets,
    normalize_nfc,
)
from nmt_core.evaluation.sacrebleu_adapter import select_tokenizer
from nmt_core.evaluation.scores import DEFAULT_SEED, Score, score

Links = Collection[tuple[int, int]]  # (source word index, target word index)


def by_length(
    sources: Lines,
    hypotheses: Lines,
    references: References,
    lang: str | None = None,
    *,
    edges: Iterable[int] = (10, 20, 30, 40, 50),
    src_lang: str = "",
    tokenizer: str | None = None,
    seed: int = DEFAULT_SEED,
) -> dict[str, tuple[int, Score]]:
    """Return {length range: (sentence count, score)} for each non-empty range of source lengths.

    Args:
        sources: The source lines. Lengths are in words, or in characters if they use no spaces.
        hypotheses: The detokenized translations, one for each reference line.
        references: One iterable of lines, or several. A blank line is a missing reference.
        lang: The target language. By default the references' script selects the tokenizer.
        edges: The inclusive upper bounds of the ranges, in ascending order.
        src_lang: The source language. By default the script of `sources` selects the unit.
        tokenizer: The name of a sacreBLEU tokenizer, instead of the one that `lang` selects.
        seed: The seed of the bootstrap.
    """
    reference_sets = collect_reference_sets(references)
    source_lines = collect_lines(sources, "sources")
    hypothesis_lines = collect_lines(hypotheses, "hypotheses")
    check_line_count(source_lines, "sources", len(reference_sets[0]))
    check_line_count(hypothesis_lines, "translations", len(reference_sets[0]))
    bounds = collect_items(edges, "edges", "integers")
    are_integers = all(isinstance(bound, Integral) for bound in bounds)
    if not are_integers or any(low >= high for low, high in pairwise([0, *bounds])):
        raise UserError(f"edges must be positive, strictly increasing integers, got {bounds}")
    if tokenizer is None:  # selected once, so that the ranges are comparable
        tokenizer = select_tokenizer(lang, reference_sets)

    lengths = _measure_lengths(source_lines, src_lang)
    results = {}
    for low, high in pairwise([0, *bounds, math.inf]):
        indices = [index for index, length in enumerate(lengths) if low < length <= high]
        if not indices:
            continue
        range_hypotheses = [hypothesis_lines[index] for index in indices]
        range_references = [[lines[index] for index in indices] for lines in reference_sets]
        label = f"{low + 1}-{high}" if high < math.inf else f"{low + 1}+"
        range_score = score(range_hypotheses, range_references, tokenizer=tokenizer, seed=seed)
        results[label] = len(indices), range_score
    return results


def _measure_lengths(lines: list[str], language: str) -> list[int]:
    """Return the length of each line: in words, or in characters for a script without spaces."""
    lines = [normalize_nfc(line) for line in lines]
    script = scripts.detect_unspaced_script(lines) or scripts.get_default_script(language)
    if script in scripts.UNSPACED_SCRIPTS:
        return [len("".join(line.split())) for line in lines]
    return [len(line.split()) for line in lines]


def alignment_error_rate(predicted: Iterable[Links], gold: Iterable[Links]) -> float:
    """Return 1 - 2 |A ∩ G| / (|A| + |G|) over a corpus (Och and Ney 2003; all links are sure).

    `predicted` (A) and `gold` (G) hold one collection of links per sentence.
    """
    predicted_sets = [set(links) for links in collect_items(predicted, "predicted", "link lists")]
    gold_sets = [set(links) for links in collect_items(gold, "gold", "link lists")]
    check_line_count(predicted_sets, "predicted alignments", len(gold_sets))
    correct_count = link_count = 0
    for predicted_links, gold_links in zip(predicted_sets, gold_sets, strict=True):
        correct_count += len(predicted_links & gold_links)
        link_count += len(predicted_links) + len(gold_links)
    if link_count == 0:
        raise UserError("predicted and gold hold no links, expected at least one")
    return 1 - 2 * correct_count / link_count
