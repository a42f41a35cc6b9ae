"""Comparison of decoding methods: latency, throughput, and repeated and missing tokens."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nmt_core.course.measures import timed
from nmt_core.data.corpora import Corpus
from nmt_core.evaluation.repetition import faults
from nmt_core.inference.translator import Translator

DecodingSetup = tuple[Translator, dict[str, Any]]  # a translator and its search settings
Measures = dict[str, dict[str, float]]  # by measure, then by setup name
LATENCY_REPETITIONS = 3


def measure_latencies(
    setups: Mapping[str, DecodingSetup], sources: Sequence[str]
) -> dict[str, np.ndarray]:
    """Return, by setup name, the seconds to translate each of `sources` at batch size 1.

    Setups are interleaved and the minimum over repetitions is taken, so that other load on the
    machine biases none of them.
    """
    latencies = {name: np.full(len(sources), np.inf) for name in setups}
    for _ in range(LATENCY_REPETITIONS):
        for index, source in enumerate(sources):
            for name, (translator, search_settings) in setups.items():
                start_time = time.perf_counter()
                translator(source, batch_size=1, **search_settings)
                seconds = time.perf_counter() - start_time
                latencies[name][index] = min(latencies[name][index], seconds)
    return latencies


def benchmark_decoding(
    setups: Mapping[str, DecodingSetup], corpus: Corpus, split: str, alone: int
) -> tuple[dict[str, list[str]], Measures]:
    """Translate a split of `corpus` with each setup; return the hypotheses and the measures.

    The first setup is the baseline of `speedup`, `speedup_at_32`, `Rep` and `Mis`. `milliseconds`
    and `speedup` are measured at batch size 1, on the first `alone` sentences.
    """
    sources, references = zip(*getattr(corpus, split), strict=True)
    baseline = next(iter(setups))
    hypotheses = {}
    throughputs = {}
    error_rates = {}
    measures: Measures = defaultdict(dict)
    for name, (translator, search_settings) in setups.items():
        translator.warn = lambda message: None
        hypotheses[name], throughputs[name] = timed(
            translator, sources, batch_size=32, **search_settings
        )
        error_rates[name] = faults(hypotheses[name], references, corpus.tgt_lang)
        repeated_increase, missing_increase = error_rates[name].above(error_rates[baseline])
        values = error_rates[name]._asdict() | {
            "steps": float(np.mean(translator.steps(sources, **search_settings))),
            "speedup_at_32": throughputs[name] / throughputs[baseline],
            "Rep": repeated_increase,
            "Mis": missing_increase,
        }
        for measure, value in values.items():
            values_by_setup = measures[measure]  # created even if every value is undefined
            if value is not None:
                values_by_setup[name] = value

    latencies = measure_latencies(setups, sources[:alone])
    for name, seconds in latencies.items():
        measures["milliseconds"][name] = 1000 * seconds.mean()
        measures["speedup"][name] = latencies[baseline].sum() / seconds.sum()
    return hypotheses, measures
