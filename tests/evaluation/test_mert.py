from itertools import product
from random import Random

import numpy as np
import pytest
import sacrebleu

from nmt_core.data.toy import corpus as toy
from nmt_core.evaluation.mert import (
    compute_error_surface,
    compute_reranked_bleu,
    compute_upper_envelope,
    line_search,
    run_mert,
)
from nmt_core.evaluation.oracle import (
    compute_bleu,
    extract_bleu_statistics,
    pad_candidate_lists,
    select_oracle_candidates,
    sum_selected_statistics,
)
from nmt_core.evaluation.pairwise import pairwise_chrf

parametrize_seed = pytest.mark.parametrize("seed", range(6))


def generate_candidates(seed, sentence_count=25, max_candidate_count=6):
    """Return candidate lists of unequal lengths, and their uncorrupted references."""
    generator = Random(seed)
    references = [target for _, target in toy.pairs(sentence_count, seed=seed)]

    def corrupt_text(text):
        words = []
        for word in text.split():
            if generator.random() > 0.1:
                words.append(word if generator.random() > 0.2 else "x")
        return " ".join(words)

    candidates = []
    for reference in references:
        candidate_count = generator.randint(1, max_candidate_count)
        candidates.append([corrupt_text(reference) for _ in range(candidate_count)])
    return candidates, references


def generate_tuning_set(seed):
    """Return features and BLEU statistics. Integer features make parallel lines frequent."""
    candidates, references = generate_candidates(seed)
    generator = np.random.default_rng(seed)
    features = pad_candidate_lists(
        [generator.integers(-3, 4, (len(texts), 3)) for texts in candidates]
    )
    return features, extract_bleu_statistics(candidates, references, "de")


def compute_oracle_bleu(statistics):
    return compute_bleu(sum_selected_statistics(statistics, select_oracle_candidates(statistics)))


@parametrize_seed
@pytest.mark.parametrize("sentence_count", [1, 25])
def test_bleu_from_statistics_matches_sacrebleu(seed, sentence_count):
    candidates, references = generate_candidates(seed, sentence_count)
    last_indices = np.array([len(texts) - 1 for texts in candidates])
    statistics = extract_bleu_statistics(candidates, references, "de")
    expected = sacrebleu.corpus_bleu([texts[-1] for texts in candidates], [references]).score
    assert compute_bleu(sum_selected_statistics(statistics, last_indices)) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("text", ["", "a", "x y z w", "a x b y c", "a b x c d"])
def test_bleu_smoothing_matches_sacrebleu(text):
    statistics = extract_bleu_statistics([[text]], ["a b c d"], "en")[0, 0]
    assert compute_bleu(statistics) == pytest.approx(
        sacrebleu.corpus_bleu([text], [["a b c d"]]).score
    )


def test_envelope_matches_worked_example():
    intercepts, slopes = np.array([[2.0, 0, -2, -5]]), np.array([[0.0, -1, 2, 1]])
    steps = [
        (gammas[0], indices[0]) for _, gammas, indices in compute_upper_envelope(intercepts, slopes)
    ]
    assert steps == [(-np.inf, 1), (-2, 0), (2, 2)]


@parametrize_seed
def test_line_search_matches_grid_search(seed):
    features, statistics = generate_tuning_set(seed)
    weights = np.array([1.0, 0, 2])
    direction = np.array([0.0, 1, -1])
    lower_bounds, scores = compute_error_surface(
        features @ weights, features @ direction, statistics
    )
    grid = np.arange(-20, 20, 1 / 8) + 2**-12  # exact in binary, so that rounding breaks no tie
    expected = [
        compute_reranked_bleu(features, statistics, weights + gamma * direction) for gamma in grid
    ]
    assert expected == pytest.approx(scores[np.searchsorted(lower_bounds, grid) - 1])
    best_weights = line_search(features, statistics, weights, direction)
    assert compute_reranked_bleu(features, statistics, best_weights) == pytest.approx(scores.max())


@parametrize_seed
def test_mert_bleu_lies_between_baseline_and_oracle(seed):
    features, statistics = generate_tuning_set(seed)
    weights = run_mert(features, statistics)
    tuned_bleu = compute_reranked_bleu(features, statistics, weights)
    assert compute_reranked_bleu(features, statistics, np.eye(3)[0]) <= tuned_bleu
    assert tuned_bleu <= compute_oracle_bleu(statistics) + 1e-9
    assert compute_reranked_bleu(features, statistics, 8 * weights) == tuned_bleu


def test_mert_recovers_signal_from_difference_of_features():
    candidates, references = generate_candidates(0, 80)
    statistics = extract_bleu_statistics(candidates, references, "de")
    quality = compute_bleu(statistics) / 100
    noise = np.random.default_rng(0).normal(size=(2, *statistics.shape[:2]))
    features = np.stack([noise[0], 100 * (quality + noise[1]), noise[1], 0 * quality], axis=2)
    weights = run_mert(features, statistics)
    assert weights[2] / weights[1] == pytest.approx(-100, rel=0.1)
    assert (
        compute_reranked_bleu(features, statistics, weights) > compute_oracle_bleu(statistics) - 1.5
    )


@parametrize_seed
def test_oracle_matches_exhaustive_search(seed):
    statistics = extract_bleu_statistics(*generate_candidates(seed, 4, 4), "de")
    selections = product(range(statistics.shape[1]), repeat=4)
    expected = max(
        compute_bleu(sum_selected_statistics(statistics, np.array(indices)))
        for indices in selections
    )
    assert compute_oracle_bleu(statistics) == pytest.approx(expected)


@parametrize_seed
def test_pairwise_chrf_matches_sacrebleu(seed):
    generator = Random(seed)
    texts = [
        "".join(generator.choices("ab c猫😀\u3000", k=generator.randrange(25))) for _ in range(8)
    ]
    texts += ["", "a"]
    expected = [
        [sacrebleu.sentence_chrf(hypothesis, [reference]).score for reference in texts]
        for hypothesis in texts
    ]
    assert pairwise_chrf(texts) == pytest.approx(np.array(expected))
    assert pairwise_chrf([" "]).tolist() == [[0]]
