"""The overhead of DropConnect on a language model's update, as a ratio within one run."""

from collections.abc import Iterator
from statistics import median
from typing import Any

import numpy as np
import torch

from benchmarks.techniques import time_train_step
from nmt_core.data.bptt import BPTTIterator
from nmt_core.data.vocabulary import Vocabulary, fetch_penn_treebank, tokenize_words
from nmt_core.settings.word_lm_presets import WordLMRunSettings, resolve_lm_settings
from nmt_core.tasks.word_lm import build_word_lm_components
from nmt_core.training.trainer import Trainer

MODELS: dict[str, tuple[dict[str, Any], int]] = {
    "lstm": ({"width": 320}, 20),
    "awd-lstm": ({"variable_window": False}, 4),
}


def measure_drop_connect_overhead() -> Iterator[dict[str, Any]]:
    """Yield the median ratio of update times with and without DropConnect, on the Penn Treebank.

    The two models alternate on the same batches.
    """
    _, ids = Vocabulary.from_words(tokenize_words(fetch_penn_treebank()["train"]), 10_000)
    for preset, (overrides, update_count) in MODELS.items():
        baseline = _build_trainer(preset, ids, overrides | {"weight_dropout": 0.0})
        with_drop_connect = _build_trainer(preset, ids, overrides | {"weight_dropout": 0.5})
        baseline_seconds, ratios = [], []
        for _ in range(update_count):
            baseline_seconds.append(time_train_step(baseline))
            ratios.append(time_train_step(with_drop_connect) / baseline_seconds[-1])
        yield {"model": preset, "seconds": median(baseline_seconds), "drop_connect": median(ratios)}


def _build_trainer(preset: str, ids: np.ndarray, overrides: dict[str, Any]) -> Trainer:
    values = resolve_lm_settings(preset, len(ids), 1e11, overrides)
    settings = WordLMRunSettings.from_values(preset, values)
    token_counts = torch.from_numpy(np.bincount(ids))
    model, objective, hooks = build_word_lm_components(preset, settings, token_counts)
    return Trainer(model, objective, BPTTIterator(ids, settings.bptt, 1), settings.training, hooks)
