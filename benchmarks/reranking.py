"""The cost of ensembles, n-best lists, MBR and MERT, as ratios within one run."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nmt_core import Translator, load_corpus
from nmt_core.evaluation.mert import run_mert
from nmt_core.evaluation.oracle import extract_bleu_statistics
from nmt_core.inference.engines import SourceSentence
from nmt_core.search.mbr import rank_by_mbr
from nmt_core.settings.search import build_search_settings


def _time_call(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start_time = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start_time, result


def _build_row(
    label: str, seconds: float, baseline: str = "", baseline_seconds: float = 0
) -> dict[str, Any]:
    return {
        "work": label,
        "seconds": seconds,
        "beside": baseline,
        "other_seconds": baseline_seconds,
    }


def measure_reranking_cost() -> Iterator[dict[str, Any]]:
    """Yield the time of each operation, with the bundled de-en model on Multi30k's test set."""
    sources, references = zip(*load_corpus("multi30k", "de", "en").test, strict=True)
    translator = Translator.load("de-en")
    ensemble = Translator.load(["de-en"] * 4)
    tokenizer = translator.tokenizer
    translator.translate(sources[:20])  # warm-up

    ensemble_seconds, _ = _time_call(ensemble.translate, sources[:300])
    single_seconds, _ = _time_call(translator.translate, sources[:300])
    yield _build_row(
        "An ensemble of four, 300 sentences", ensemble_seconds, "one model", single_seconds
    )

    sentences = [
        SourceSentence(ids, line) for line, ids in enumerate(tokenizer.encode(sources[:100]))
    ]
    settings = build_search_settings({"mbr": 64})
    sampling_seconds, sample_lists = _time_call(
        translator.engine.translate_batch, sentences, settings
    )
    mbr_seconds, _ = _time_call(
        lambda: [rank_by_mbr(samples, tokenizer) for samples in sample_lists]
    )
    yield _build_row(
        "MBR over 64 samples, 100 sentences", mbr_seconds, "drawing them", sampling_seconds
    )

    # Consecutive pairs with the same source share one encoder pass; interleaved pairs do not.
    grouped_pairs = [
        (source, tokenizer.decode(sample.tokens))
        for source, samples in zip(sources[:100], sample_lists, strict=True)
        for sample in samples[:20]
    ]
    interleaved_pairs = [pair for offset in range(20) for pair in grouped_pairs[offset::20]]
    grouped_seconds, _ = _time_call(translator.score, *zip(*grouped_pairs, strict=True))
    interleaved_seconds, _ = _time_call(translator.score, *zip(*interleaved_pairs, strict=True))
    yield _build_row(
        "Scoring 100 lists of 20",
        grouped_seconds,
        "encoding each source 20 times",
        interleaved_seconds,
    )

    rng = np.random.default_rng(0)
    candidate_lists = [
        [" ".join(word for word in line.split() if rng.random() > 0.2) for _ in range(100)]
        for line in references
    ]
    statistics_seconds, statistics = _time_call(
        extract_bleu_statistics, candidate_lists, references, "en"
    )
    yield _build_row("BLEU's counts of 1,000 lists of 100", statistics_seconds)
    features = statistics[..., 2:3] + 5 * rng.normal(size=(*statistics.shape[:2], 8))
    mert_seconds, _ = _time_call(run_mert, features, statistics)
    yield _build_row("MERT on those, with 8 features", mert_seconds)
