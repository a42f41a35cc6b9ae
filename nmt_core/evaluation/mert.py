"""Minimum error rate training (Och 2003): the reranking weights that maximize corpus BLEU.

S sentences have N candidates each, with `features` [S, N, F] and BLEU `statistics` [S, N, 10].
Along `weights + γ direction`, each candidate's model score is a line: intercept + γ slope.
"""

from collections.abc import Iterator

import numpy as np

from nmt_core.evaluation.oracle import compute_bleu, sum_selected_statistics

RESTART_COUNT = 6
MIN_BLEU_GAIN = 0.01  # per pass over all search directions


def compute_reranked_bleu(
    features: np.ndarray, statistics: np.ndarray, weights: np.ndarray
) -> float:
    """Return the corpus BLEU of the candidates that score highest under `weights` [F]."""
    selected_indices = (features @ weights).argmax(axis=1)
    return float(compute_bleu(sum_selected_statistics(statistics, selected_indices)))


def compute_upper_envelope(
    intercepts: np.ndarray, slopes: np.ndarray
) -> Iterator[tuple[np.ndarray, ...]]:
    """Trace the upper envelope of each sentence's lines, `intercepts` + γ `slopes` [S, N].

    Starting at γ = -inf, each step yields three arrays: the indices of the sentences whose best
    candidate changes, the γ at which it does, and the indices of their new best candidates.
    """
    rows = np.arange(len(intercepts))
    gammas = np.full(len(intercepts), -np.inf)
    has_min_slope = slopes == slopes.min(axis=1, keepdims=True)
    best_indices = np.where(has_min_slope, intercepts, -np.inf).argmax(axis=1)
    while len(rows):
        yield rows, gammas, best_indices
        intercept_deltas = intercepts[rows, best_indices, None] - intercepts[rows]
        slope_deltas = slopes[rows] - slopes[rows, best_indices, None]
        # Only a line with a larger slope can become the maximum at a larger γ.
        intersections = np.full(intercept_deltas.shape, np.inf)
        np.divide(intercept_deltas, slope_deltas, out=intersections, where=slope_deltas > 0)
        gammas = np.maximum(gammas, intersections.min(axis=1))
        best_indices = intersections.argmin(axis=1)
        unfinished = gammas < np.inf
        rows, gammas, best_indices = rows[unfinished], gammas[unfinished], best_indices[unfinished]


def compute_error_surface(
    intercepts: np.ndarray, slopes: np.ndarray, statistics: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compute corpus BLEU as a piecewise constant function of γ (Och's error surface).

    `intercepts` and `slopes` are [S, N]. Returns the lower bounds [K] of the K intervals,
    ascending from -inf, and the BLEU [K] on each.
    """
    current_statistics = np.zeros_like(statistics[:, 0])
    gamma_chunks, delta_chunks = [], []
    for rows, gammas, best_indices in compute_upper_envelope(intercepts, slopes):
        gamma_chunks.append(gammas)
        delta_chunks.append(statistics[rows, best_indices] - current_statistics[rows])
        current_statistics[rows] = statistics[rows, best_indices]
    breakpoints = np.concatenate(gamma_chunks)
    order = np.argsort(breakpoints)
    breakpoints = breakpoints[order]
    totals = np.concatenate(delta_chunks)[order].cumsum(axis=0)
    # Of several changes at the same γ, only the last has the complete total.
    is_last = np.append(breakpoints[1:] > breakpoints[:-1] + 1e-9, True)
    return breakpoints[is_last], compute_bleu(totals[is_last])


def line_search(
    features: np.ndarray, statistics: np.ndarray, weights: np.ndarray, direction: np.ndarray
) -> np.ndarray:
    """Return `weights` + γ `direction` [F], with γ the midpoint of the interval of highest BLEU."""
    lower_bounds, scores = compute_error_surface(
        features @ weights, features @ direction, statistics
    )
    if len(lower_bounds) == 1:
        return weights
    # The two unbounded intervals are given a width of 1.
    bounds = np.array([lower_bounds[1] - 1, *lower_bounds[1:], lower_bounds[-1] + 1])
    best_index = scores.argmax()
    return weights + direction * (bounds[best_index] + bounds[best_index + 1]) / 2


def run_mert(features: np.ndarray, statistics: np.ndarray, seed: int = 1) -> np.ndarray:
    """Return the weights [F] with the highest BLEU over several runs of line searches.

    The first run starts with all weight on the first feature, and the others at random weights.
    `seed` seeds those weights and the random search directions.
    """
    generator = np.random.default_rng(seed)
    feature_count = features.shape[2]
    feature_std = features.std(axis=1).mean(axis=0)
    scale = np.divide(1, feature_std, out=np.zeros_like(feature_std), where=feature_std > 1e-12)
    random_weights = scale * generator.random((RESTART_COUNT, feature_count))
    results = [
        _optimize_from(features, statistics, initial_weights, scale, generator)
        for initial_weights in (np.eye(feature_count)[0], *random_weights)
    ]
    _, best_weights = max(results, key=lambda result: result[0])
    return best_weights


def _optimize_from(
    features: np.ndarray,
    statistics: np.ndarray,
    weights: np.ndarray,
    scale: np.ndarray,
    generator: np.random.Generator,
) -> tuple[float, np.ndarray]:
    """Run line searches from `weights` [F] until convergence; return the BLEU and the weights.

    The directions are the F axes and F random vectors, multiplied by `scale` [F].
    """
    axes = np.eye(len(weights))
    best_bleu = compute_reranked_bleu(features, statistics, weights)
    previous_bleu = -1.0
    while best_bleu > previous_bleu + MIN_BLEU_GAIN:
        previous_bleu = best_bleu
        for direction in (*axes, *generator.normal(size=axes.shape)):
            new_weights = line_search(features, statistics, weights, direction * scale)
            bleu = compute_reranked_bleu(features, statistics, new_weights)
            if bleu > best_bleu:
                best_bleu = bleu
                weights = new_weights / np.abs(new_weights).sum()
    return best_bleu, weights
