"""Bootstrap resampling: how much a score depends on the sample of test sentences (Koehn 2004)."""

from collections.abc import Callable

import numpy as np

RESAMPLE_COUNT = 1000


def bootstrap_scores(
    statistics: np.ndarray, score: Callable[[list[int]], float], seed: int
) -> np.ndarray:
    """Return the scores [RESAMPLE_COUNT] of test sets sampled with replacement.

    `statistics` [N, C] holds each sentence's counts, and `score` maps their sum to a score. The
    same `seed` samples the same sentences for every system, which makes comparisons paired.
    """
    generator = np.random.default_rng(seed)
    sentence_count = len(statistics)
    statistics = statistics.astype(np.float64)  # exact for counts, and faster to multiply
    scores = []
    for _ in range(RESAMPLE_COUNT):
        sampled_indices = generator.integers(sentence_count, size=sentence_count)
        multiplicities = np.bincount(sampled_indices, minlength=sentence_count)
        totals = multiplicities @ statistics
        scores.append(score(totals.astype(int).tolist()))
    return np.array(scores)


def compute_confidence_interval(samples: np.ndarray) -> tuple[float, float]:
    """Return the 95% confidence interval: the 2.5th and 97.5th percentiles of `samples`."""
    low, high = np.percentile(samples, [2.5, 97.5])
    return float(low), float(high)


def compute_p_value(delta: float, resampled_deltas: np.ndarray) -> float:
    """Return the two-sided p-value of the score difference `delta` between two systems.

    This is the fraction of `resampled_deltas` that deviate from `delta` by at least |delta|.
    Identical systems have a difference of 0 in every sample, and so p = 1.
    """
    is_as_extreme = np.abs(resampled_deltas - delta) >= abs(delta)
    return float((is_as_extreme.sum() + 1) / (len(resampled_deltas) + 1))


def compute_mean_interval(
    totals: np.ndarray, counts: np.ndarray, block_count: int
) -> tuple[float, float]:
    """Return the 95% confidence interval of Σ `totals` / Σ `counts`, by block bootstrap.

    Neighbouring tokens are correlated, so `block_count` contiguous blocks are resampled.
    """
    block_count = min(block_count, len(totals))
    block_totals = np.array([block.sum() for block in np.array_split(totals, block_count)])
    block_sizes = np.array([block.sum() for block in np.array_split(counts, block_count)])
    indices = np.random.default_rng(0).integers(block_count, size=(RESAMPLE_COUNT, block_count))
    return compute_confidence_interval(
        block_totals[indices].sum(axis=1) / block_sizes[indices].sum(axis=1)
    )
