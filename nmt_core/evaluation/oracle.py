"""Corpus BLEU as a function of which candidate is selected for each sentence.

BLEU has ten sufficient statistics: the hypothesis length, the reference length, four counts of
matched n-grams and four of all n-grams. They add up over a corpus, so a new selection can be scored
without tokenizing any text. S is the number of sentences, and N of candidates per sentence.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from nmt_core.evaluation.inputs import (
    Lines,
    References,
    collect_candidate_lists,
    collect_reference_sets,
)
from nmt_core.evaluation.sacrebleu_adapter import build_bleu_metric


def pad_candidate_lists(row_lists: Sequence[Any]) -> np.ndarray:
    """Stack S `row_lists` of up to N rows into [S, N, ...], padding each with its first row."""
    max_row_count = max(len(rows) for rows in row_lists)
    padded_lists = []
    for rows in row_lists:
        padding = [rows[0]] * (max_row_count - len(rows))
        padded_lists.append([*rows, *padding])
    return np.array(padded_lists, np.float64)


def extract_bleu_statistics(
    candidates: Iterable[Lines],
    references: References,
    lang: str | None,
    tokenizer: str | None = None,
) -> np.ndarray:
    """Return the BLEU statistics [S, N, 10] of `candidates`, one list per line of `references`.

    `tokenizer` names the BLEU tokenizer. By default it follows `lang`, or the references' script.
    """
    reference_sets = collect_reference_sets(references)
    candidate_lists = collect_candidate_lists(candidates, len(reference_sets[0]))
    metric = build_bleu_metric(reference_sets, lang, tokenizer)
    statistics = []
    for index, texts in enumerate(candidate_lists):
        statistics.append([metric.extract_segment_statistics(text, index) for text in texts])
    return pad_candidate_lists(statistics)


def compute_bleu(statistics: np.ndarray) -> np.ndarray:
    """Compute BLEU [...] from `statistics` [..., 10], with sacreBLEU's exponential smoothing."""
    hypothesis_length = statistics[..., 0]
    reference_length = statistics[..., 1]
    match_counts = statistics[..., 2:6]
    ngram_counts = statistics[..., 6:]

    # The k-th order without a match counts as 1 / 2^k matches.
    pseudo_counts = 0.5 ** np.cumsum(match_counts == 0, axis=-1)
    smoothed_counts = np.where(match_counts > 0, match_counts, pseudo_counts)
    log_precision = np.log(smoothed_counts / np.maximum(ngram_counts, 1)).mean(axis=-1)
    log_brevity_penalty = np.minimum(0, 1 - reference_length / np.maximum(hypothesis_length, 1))
    # BLEU is 0 without any 4-gram, or without any matching unigram.
    is_nonzero = (ngram_counts[..., -1] > 0) & (match_counts[..., 0] > 0)
    return 100 * np.exp(log_precision + log_brevity_penalty) * is_nonzero


def sum_selected_statistics(statistics: np.ndarray, selected_indices: np.ndarray) -> np.ndarray:
    """Sum `statistics` [S, N, 10] over the candidates `selected_indices` [S]; return [10]."""
    return statistics[np.arange(len(statistics)), selected_indices].sum(axis=0)


def select_oracle_candidates(statistics: np.ndarray) -> np.ndarray:
    """Return candidate indices [S] that maximize corpus BLEU, given `statistics` [S, N, 10].

    This is coordinate ascent: it stops when no change of a single candidate raises BLEU.
    """
    selected_indices = np.zeros(len(statistics), int)
    total = sum_selected_statistics(statistics, selected_indices)
    has_improved = True
    while has_improved:
        has_improved = False
        for sentence_index, candidate_statistics in enumerate(statistics):
            current_index = selected_indices[sentence_index]
            totals = total - candidate_statistics[current_index] + candidate_statistics  # [N, 10]
            scores = compute_bleu(totals)
            best_index = scores.argmax()
            if scores[best_index] > scores[current_index] + 1e-12:
                selected_indices[sentence_index] = best_index
                total = totals[best_index]
                has_improved = True
    return selected_indices
