"""Datasets for the chapters on language models, and the cost of the papers' training runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from nmt_core.costs.totals import cost
from nmt_core.data.text_io import read_lines
from nmt_core.data.toy import corpus as toy
from nmt_core.data.vocabulary import fetch_penn_treebank
from nmt_core.devices import estimate_flops_per_second
from nmt_core.models.word_model import WordLanguageModel
from nmt_core.settings.word_lm_presets import WordLMRunSettings, resolve_lm_settings

PTB_TOKEN_COUNT = 929_589
PTB_VOCAB_SIZE = 10_000
TOY_SPLIT_SIZES = {"train": 1500, "valid": 80, "test": 80}
# The best model of chapter 11, which chapter 12 adapts.
LONG_RUN_SETTINGS = {
    "preset": "transformer-xl",
    "width": 192,
    "feed_forward": 512,
    "epochs": 10,
    "columns": 24,
    "window": 64,
    "memory": 48,
    "learning_rate": 0.006,
    "input_dropout": 0.25,
    "output_dropout": 0.25,
    "dropout": 0.1,
    "word_dropout": 0.05,
}


@dataclass(frozen=True)
class Texts:
    """The lines of a language-modelling dataset, by split."""

    pair: str  # the dataset's name, which a record stores where a corpus has its language pair
    train: list[str]
    valid: list[str]
    test: list[str]

    def cut(self, train_size: int | None, held_out_size: int | None) -> "Texts":
        """Return the first `train_size` lines of train, and `held_out_size` of valid and test."""
        valid = self.valid[:held_out_size]
        test = self.test[:held_out_size]
        return Texts(self.pair, self.train[:train_size], valid, test)


def load_texts(name: str) -> Texts:
    """Load the Penn Treebank if `name` is "ptb", and otherwise the toy grammar's German."""
    if name == "ptb":
        return Texts("PTB", *map(read_lines, fetch_penn_treebank().values()))
    splits = {
        split: [" ".join(example.german_words).lower() for example in toy.examples(size, split)]
        for split, size in TOY_SPLIT_SIZES.items()
    }
    return Texts("German", **splits)


def estimate_paper_cost(runs: Mapping[str, Mapping[str, Any]]) -> str:
    """Return a rough estimate of the size, memory and GPU time of runs on the Penn Treebank.

    `runs` holds the options of `train_lm` by run name.
    """
    flops_per_second = estimate_flops_per_second(torch.device("cuda"))
    lines = []
    total_seconds = 0.0
    for name, options in runs.items():
        overrides = {key: value for key, value in options.items() if key != "preset"}
        preset = options.get("preset", "lstm")
        values = resolve_lm_settings(preset, PTB_TOKEN_COUNT, flops_per_second, overrides)
        settings = WordLMRunSettings.from_values(preset, values)
        with torch.device("meta"):
            model = WordLanguageModel(settings.model, PTB_VOCAB_SIZE)
        parameter_count = sum(parameter.numel() for parameter in model.parameters())

        # Each further softmax of a mixture multiplies by the output embedding again.
        extra_softmaxes = max(0, settings.model.components + settings.model.lower_components - 1)
        multiply_adds = parameter_count + extra_softmaxes * settings.model.width * PTB_VOCAB_SIZE
        batch_tokens = settings.bptt.columns * settings.bptt.window
        steps = settings.training.steps or 0
        total_seconds += 6 * multiply_adds * batch_tokens * steps / flops_per_second
        activation_count = 3 * batch_tokens * (1 + extra_softmaxes / 4) * PTB_VOCAB_SIZE
        gigabytes = 4 * (6 * parameter_count + activation_count) / 1e9
        lines.append(f"{name}: {parameter_count:,} parameters, about {gigabytes:.1f} GB")
    mean_gpu_days = total_seconds / 86_400 / len(runs)
    return "\n".join([*lines, str(cost(gpu="h100", gpu_days=mean_gpu_days, models=len(runs)))])
