"""N-best lists as text: of one sentence, and of a line with several."""

import heapq
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nmt_core.data.tokenizer import SentencePieceTokenizer
from nmt_core.search.base import Hypothesis

# With byte fallback a model can generate any character, but its output must be one line and column.
LINE_BREAK_PATTERN = re.compile(r"[\t\n\v\f\r\x1c-\x1e\x85\u2028\u2029]")


class Translation(NamedTuple):
    """One entry of a line's n-best list."""

    text: str
    score: float  # the search's score, summed over the line's sentences
    cut_off: bool = False  # whether one of its sentences was truncated at the maximum length


def detokenize(ids: list[int], tokenizer: SentencePieceTokenizer) -> str:
    """Return the text of `ids`, with tabs and line breaks replaced by spaces."""
    return LINE_BREAK_PATTERN.sub(" ", tokenizer.decode(ids)).strip()


def decode_hypotheses(
    hypotheses: Iterable[Hypothesis], tokenizer: SentencePieceTokenizer, n: int
) -> list[Translation]:
    """Return the first `n` distinct texts of `hypotheses`, with their scores."""
    translations = (
        Translation(detokenize(hypothesis.tokens, tokenizer), hypothesis.score, hypothesis.cut_off)
        for hypothesis in hypotheses
    )
    return _select_distinct(translations, n)


def combine_nbest_lists(
    nbest_lists: Sequence[list[Translation]], n: int, separator: str
) -> list[Translation]:
    """Return the `n` combinations of one entry from each list with the highest summed scores.

    `nbest_lists` has a list for each sentence of a line. Texts are joined by `separator`.
    """
    if not nbest_lists:
        return [Translation("", 0.0)]
    prefixes = nbest_lists[0]
    for nbest_list in nbest_lists[1:]:
        combinations = (
            Translation(
                text=prefix.text + separator + entry.text,
                score=prefix.score + entry.score,
                cut_off=prefix.cut_off or entry.cut_off,
            )
            for prefix in prefixes
            for entry in nbest_list
        )
        best_combinations = heapq.nlargest(2 * n, combinations, key=lambda entry: entry.score)
        prefixes = _select_distinct(best_combinations, n)
    return prefixes


def _select_distinct(translations: Iterable[Translation], n: int) -> list[Translation]:
    """Return the first `n` that differ as text: the tokens ▁ab and ▁a b are one translation."""
    by_text: dict[str, Translation] = {}
    for translation in translations:
        by_text.setdefault(translation.text, translation)
        if len(by_text) == n:
            break
    return list(by_text.values())
