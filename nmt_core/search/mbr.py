"""Minimum Bayes risk (MBR) decoding (Kumar and Byrne 2004; Eikema and Aziz 2020)."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from nmt_core.data.tokenizer import SentencePieceTokenizer
from nmt_core.evaluation.pairwise import pairwise_chrf
from nmt_core.search.base import Hypothesis

Utility = Callable[[Sequence[str]], np.ndarray]  # [N, N]: hypotheses by pseudo-references


def compute_expected_utility(
    samples: Sequence[str], utility: Utility = pairwise_chrf
) -> dict[str, float]:
    """Return each distinct sample's mean `utility`, with all `samples` as pseudo-references."""
    counts = Counter(samples)
    texts = list(counts)
    probs = np.array(list(counts.values())) / len(samples)
    return dict(zip(texts, (utility(texts) @ probs).tolist(), strict=True))


def rank_by_mbr(samples: list[Hypothesis], tokenizer: SentencePieceTokenizer) -> list[Hypothesis]:
    """Return `samples` best first, each scored by the expected chrF of its detokenized text."""
    texts = [tokenizer.decode(sample.tokens) for sample in samples]
    utilities = compute_expected_utility(texts)
    rescored = [
        sample._replace(score=utilities[text]) for sample, text in zip(samples, texts, strict=True)
    ]
    return sorted(rescored, key=lambda sample: -sample.score)
