"""Loss and decoding speed of a trained model."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from nmt_core.data.corpora import Corpus
from nmt_core.data.formats import Pair
from nmt_core.inference.translator import Translator
from nmt_core.training.run import Run

MAX_LOSS_PAIRS = 1000
TIMING_REPETITIONS = 2


def mean_loss(translator: Translator, pairs: Sequence[Pair]) -> float:
    """Return the cross-entropy of `pairs` in nats per token, without label smoothing.

    Unlike BLEU, it can rank models that are far from converged.
    """
    sources, targets = zip(*pairs, strict=True)
    log_probs, token_counts = zip(*translator.score(sources, targets), strict=True)
    return -sum(log_probs) / sum(token_counts)


def seen_and_unseen(runs: Mapping[str, Run], corpus: Corpus) -> dict[str, dict[str, float]]:
    """Return `train_loss` and `valid_loss` by run name, on up to 1,000 pairs of each split."""
    losses = {}
    for split in ("train", "valid"):
        pairs = getattr(corpus, split)[:MAX_LOSS_PAIRS]
        losses[f"{split}_loss"] = {
            name: mean_loss(run.translator(), pairs) for name, run in runs.items()
        }
    return losses


def timed(
    translator: Translator, sources: Sequence[str], **search_settings: Any
) -> tuple[list[str], float]:
    """Translate `sources` twice; return the hypotheses and the higher sentences per second."""
    durations = []
    for _ in range(TIMING_REPETITIONS):
        start_time = time.perf_counter()
        hypotheses = translator.translate(sources, **search_settings)
        durations.append(time.perf_counter() - start_time)
    return hypotheses, len(sources) / min(durations)
