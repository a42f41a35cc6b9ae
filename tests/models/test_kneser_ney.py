import math
from collections import Counter

import numpy as np
import pytest

from nmt_core import perplexity, train_lm
from nmt_core.data.vocabulary import EOS_ID
from nmt_core.models.kneser_ney import KneserNey, estimate_discounts


def compute_probability(model, history, word):
    return math.exp(model.log_probs(np.array([*history, word]))[-1])


def test_bigram_probabilities_match_worked_example():
    a, b = 1, 2
    token_ids = np.array([a, b, EOS_ID, a, b, EOS_ID, b, a, EOS_ID, a, a, b, EOS_ID])
    model = KneserNey.fit(token_ids, vocab_size=3, order=2)
    unigrams = model.tables[0]
    assert unigrams.discounted_prob[:3] + unigrams.back_off / 3 == pytest.approx(
        [13 / 42, 8 / 21, 13 / 42]
    )
    # The bigrams have t = (4, 0, 3), so they use the fallback discounts.
    probs = [compute_probability(model, [a], word) for word in (a, b, EOS_ID)]
    assert probs == pytest.approx([61 / 210, 191 / 420, 107 / 420])


def build_reference_model(token_ids, vocab_size, order):
    """Return p(history, word) by the textbook recursion, on dictionaries."""
    raw_counts = Counter()
    for sentence in np.split(token_ids, np.flatnonzero(token_ids == EOS_ID)[:-1] + 1):
        words = ("<s>", *sentence.tolist())
        raw_counts.update(
            words[max(0, i - n) : i + 1]
            for i in range(1, len(words))
            for n in range(min(order, i + 1))
        )
    continuation_counts = Counter(ngram[1:] for ngram in raw_counts)
    counts = {
        ngram: count if len(ngram) == order or ngram[0] == "<s>" else continuation_counts[ngram]
        for ngram, count in raw_counts.items()
    }

    def compute_reference_prob(history, word):
        lower_prob = compute_reference_prob(history[1:], word) if history else 1 / vocab_size
        successors = {ngram[-1]: n for ngram, n in counts.items() if ngram[:-1] == history}
        if not successors:
            return lower_prob
        order_counts = [n for ngram, n in counts.items() if len(ngram) == len(history) + 1]
        discounts = estimate_discounts(np.array(order_counts))
        discount_total = sum(discounts[min(3, n)] for n in successors.values())
        count = successors.get(word, 0)
        numerator = count - discounts[min(3, count)] + discount_total * lower_prob
        return numerator / sum(successors.values())

    return compute_reference_prob


@pytest.mark.parametrize("order", [1, 2, 3, 5])
def test_distributions_match_reference_recursion_and_sum_to_one(order):
    rng = np.random.default_rng(order)
    sentences = [rng.zipf(1.6, rng.integers(1, 6)).clip(max=20) for _ in range(60)]
    token_ids = np.array([word for sentence in sentences for word in (*sentence, EOS_ID)])
    model = KneserNey.fit(token_ids, 22, order)
    compute_reference_prob = build_reference_model(token_ids, 22, order)
    for history in ([], [1], [1, 1], [21], [2, 21, 1], [1, 1, 2, 1, 1]):
        probs = [compute_probability(model, history, word) for word in range(22)]
        context = ("<s>", *history)[1 - order :] if order > 1 else ()
        assert probs == pytest.approx([compute_reference_prob(context, word) for word in range(22)])
        assert sum(probs) == pytest.approx(1)


def test_order_above_sentence_length_gives_normalized_distribution():
    model = KneserNey.fit(np.array([1, EOS_ID, 2, EOS_ID]), 3, order=6)
    assert sum(compute_probability(model, [1, 2], word) for word in range(3)) == pytest.approx(1)


def test_penn_treebank_perplexity_matches_published_value(real_corpus, tmp_path):
    test_path = real_corpus("ptb/ptb.test.txt")
    run = train_lm(data="ptb", preset="kneser-ney", out=tmp_path)
    result = perplexity(run.directory, test_path)
    assert (round(result.perplexity, 1), result.counts.sum()) == (141.2, 82_430)
