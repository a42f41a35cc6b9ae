"""Sentence chrF (Popović 2015) between all pairs of texts, by one matrix product per order."""

import numpy as np

from nmt_core.evaluation.inputs import Lines, collect_lines, normalize_nfc

MAX_ORDER = 6
BETA = 2  # the weight of recall relative to precision
_CODE_POINT_BITS = 21


def pairwise_chrf(texts: Lines) -> np.ndarray:
    """Return sacreBLEU's sentence chrF [N, N] between the N `texts`, compared in Unicode NFC.

    Entry [i, j] has text i as the hypothesis and text j as the reference.
    """
    unspaced_texts = [
        "".join(normalize_nfc(text).split()) for text in collect_lines(texts, "texts")
    ]
    text_count = len(unspaced_texts)
    lengths = np.array([len(text) for text in unspaced_texts], int)
    encoded = "".join(unspaced_texts).encode("utf-32-le")
    code_points = np.frombuffer(encoded, np.uint32).astype(np.int64)

    # One entry per n-gram: its text, its offset, the end offset of its text, and its id.
    text_indices = np.repeat(np.arange(text_count), lengths)
    offsets = np.arange(len(code_points))
    text_ends = lengths.cumsum()[text_indices]
    ngram_ids = np.zeros_like(code_points)

    precision_sum, recall_sum, effective_order = np.zeros((3, text_count, text_count))
    for order in range(1, MAX_ORDER + 1):
        in_bounds = offsets + order <= text_ends
        offsets = offsets[in_bounds]
        text_ends = text_ends[in_bounds]
        text_indices = text_indices[in_bounds]
        # An n-gram is identified by the id of its first n - 1 characters and its last character.
        keys = (ngram_ids[in_bounds] << _CODE_POINT_BITS) | code_points[offsets + order - 1]
        _, ngram_ids = np.unique(keys, return_inverse=True)

        match_counts = _count_matches(text_indices, ngram_ids, text_count)
        ngram_counts = np.maximum(lengths - order + 1, 1)
        precision_sum += match_counts / ngram_counts[:, None]
        recall_sum += match_counts / ngram_counts
        effective_order += np.minimum.outer(lengths, lengths) >= order

    denominator = np.maximum(BETA**2 * precision_sum + recall_sum, 1e-30)
    f_score_sum = (1 + BETA**2) * precision_sum * recall_sum / denominator
    return 100 * f_score_sum / np.maximum(effective_order, 1)


def _count_matches(text_indices: np.ndarray, ngram_ids: np.ndarray, text_count: int) -> np.ndarray:
    """Return the clipped match counts [N, N]: Σ min(count in text i, count in text j).

    N-gram `ngram_ids[k]` occurs in text `text_indices[k]`. The first, second, ... occurrence of
    an n-gram in a text each get a column of an indicator matrix. The smaller of two counts is then
    the number of columns that both texts have, which is a dot product.
    """
    keys = np.sort(ngram_ids * text_count + text_indices)
    sorted_ngram_ids, rows = np.divmod(keys, text_count)
    occurrence_indices = np.arange(len(keys)) - np.searchsorted(keys, keys)
    column_keys = sorted_ngram_ids * len(keys) + occurrence_indices
    unique_keys, columns = np.unique(column_keys, return_inverse=True)
    indicators = np.zeros((text_count, len(unique_keys)), np.float32)
    indicators[rows, columns] = 1
    return (indicators @ indicators.T).astype(np.float64)
