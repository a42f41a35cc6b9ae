"""The task of training a word-level model: a neural or n-gram language model, or word2vec."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nmt_core.data.arguments import TextSource
from nmt_core.data.bptt import BPTTIterator, batchify
from nmt_core.data.corpus import describe_first_line
from nmt_core.data.vocabulary import EOS_ID, UNK_ID
from nmt_core.data.word_corpus import WordCorpus, load_word_corpus
from nmt_core.devices import describe_device, estimate_flops_per_second, wrap_oom_error
from nmt_core.distributed import DistributedContext
from nmt_core.files import PathLike, hash_file
from nmt_core.log import log
from nmt_core.losses.cross_entropy import CrossEntropy, Objective, SampledCrossEntropy
from nmt_core.models.registry import build_model
from nmt_core.models.serialization import WEIGHTS_FILE
from nmt_core.models.word_bundle import WordFolder
from nmt_core.settings.base import to_cli_flag
from nmt_core.settings.features import Feature, require_feature
from nmt_core.settings.word_lm import RegularizerSettings, VocabularySettings
from nmt_core.settings.word_lm_presets import (
    WordLMRunSettings,
    merge_init_settings,
    resolve_lm_settings,
)
from nmt_core.tasks.components import ModelLoss
from nmt_core.training.hooks.asgd import NTASGDHook
from nmt_core.training.hooks.bptt import BPTTLoss, EpochLRDecayHook, GradMeanSquareHook
from nmt_core.training.hooks.frage import FRAGEHook
from nmt_core.training.hooks.validation import ValidationHook
from nmt_core.training.lifecycle import RunTrainer, TrainingComponents
from nmt_core.training.run import ADJUSTABLE_FIELDS, Run
from nmt_core.training.trainer import Hook

MAX_VALID_STREAMS = 10
MIN_VALID_STREAM_TOKENS = 1000
MAX_LOSS_NATS = 700  # math.exp overflows a little above this


def build_word_lm_components(
    preset: str, settings: WordLMRunSettings, token_counts: Tensor, init: WordFolder | None = None
) -> tuple[Any, Objective, dict[str, Hook]]:
    """Return a seeded neural word-level model, its objective, and the hooks that this needs.

    Args:
        preset: The name of the preset, for error messages.
        settings: The settings of the run.
        token_counts: Each word's count in the training text, [V], on the model's device.
        init: A model whose weights to start from.
    """
    torch.manual_seed(settings.training.seed)
    with wrap_oom_error(f"--width, --hidden or --layers of --preset {preset}"):
        model = build_model(settings.model, len(token_counts)).to(token_counts.device)
    if init:
        model.init_from_model(init.model)
    else:
        model.init_from_counts(token_counts)

    hooks: dict[str, Hook] = {}
    criterion: Any = None
    if settings.model.supports_feature(Feature.BPTT_LOSS):
        cross_entropy = CrossEntropy()
        if sample_size := settings.training.softmax_sample:
            cross_entropy = SampledCrossEntropy(0.0, token_counts, sample_size)
        criterion = hooks["bptt_loss"] = BPTTLoss(cross_entropy, settings.regularizers)
        if frage_weight := settings.regularizers.frage:
            embeddings = model.embed_tokens.weight
            criterion = FRAGEHook(criterion, embeddings, token_counts, frage_weight)
            hooks["frage"] = criterion
    return model, ModelLoss(criterion), hooks


@dataclass
class WordLMTask:
    """A `Task` over a stream of words. The text is held in memory, so nothing is preprocessed."""

    train_text: TextSource
    valid_text: TextSource | None
    language: str | None
    preset: str
    overrides: dict[str, Any]  # the settings that the user gave
    init_path: PathLike | None
    device: torch.device
    started: float

    @cached_property
    def init(self) -> WordFolder | None:
        """The model to fine-tune, if any."""
        if self.init_path is None:
            return None
        bundle = WordFolder.load(self.init_path)
        require_feature(bundle.model.settings, Feature.WORD_FINE_TUNING, self.init_path)
        return bundle

    @cached_property
    def corpus(self) -> WordCorpus:
        """The encoded text, which each rank loads once."""
        return load_word_corpus(
            self.train_text,
            self.valid_text,
            self.language,
            self.overrides.get("vocab_size", VocabularySettings.vocab_size),
            self.init.vocabulary if self.init else None,
        )

    def build_request(self) -> dict[str, Any]:
        """Load the text and resolve the settings, so that any error shows before a write."""
        init_settings = self.init.model.settings if self.init else None
        overrides = merge_init_settings(init_settings, self.overrides)
        corpus = self.corpus
        world_size = DistributedContext.get_current().world_size
        flops_per_second = world_size * estimate_flops_per_second(self.device)
        self.planned_values = resolve_lm_settings(
            self.preset, len(corpus.train_ids), flops_per_second, overrides
        )
        WordLMRunSettings.from_values(self.preset, self.planned_values)  # validates them
        init_sha256 = hash_file(Path(self.init_path, WEIGHTS_FILE)) if self.init_path else None
        return {
            "preset": self.preset,
            **self.overrides,
            "init_sha256": init_sha256,
            "train_sha256": corpus.hash_ids(corpus.train_ids),
            "valid_sha256": corpus.hash_ids(corpus.valid_ids),
        }

    def log_inputs(self) -> None:
        """Log the first line and the token counts, and warn of train-validation overlap."""
        corpus = self.corpus
        log.info(describe_first_line(corpus.first_line))
        log.info(
            f"data: {len(corpus.train_ids):,} words ({(corpus.train_ids == UNK_ID).mean():.1%} "
            f"<unk>), {len(corpus.valid_ids):,} for validation, "
            f"vocabulary size {len(corpus.vocabulary):,}"
        )
        if leak_count := corpus.count_leaked_lines():
            log.warning(
                f"{leak_count:,} of {corpus.valid_line_count:,} validation lines also occur in the "
                "training data, so validation perplexity will be too low"
            )

    def prepare_data(self, run: Run) -> dict[str, Any]:
        """Return the flat settings to record."""
        return self.planned_values

    def train(self, run: Run, record: Mapping[str, Any], run_trainer: RunTrainer) -> dict[str, Any]:
        """Train the model, save it in `run` and return the result."""
        adjusted = {k: value for k, value in self.overrides.items() if k in ADJUSTABLE_FIELDS}
        settings = WordLMRunSettings.from_values(self.preset, record["settings"] | adjusted)
        if settings.model.supports_feature(Feature.WORD_GRADIENT_TRAINING):
            return self._train_by_gradient_descent(run, settings, run_trainer)
        distributed = DistributedContext.get_current()
        return distributed.run_on_main_process(lambda: self._train_in_closed_form(run, settings))

    def describe_result(self, result: Mapping[str, Any]) -> str:
        """Return the validation perplexity in `result`; for word embeddings, the loss."""
        metric_name = "perplexity" if "perplexity" in result else "loss"
        return f"validation {metric_name} {result[metric_name]:.2f}"

    def _train_in_closed_form(self, run: Run, settings: WordLMRunSettings) -> dict[str, Any]:
        corpus = self.corpus
        model = build_model(settings.model, len(corpus.vocabulary))
        model.estimate_parameters(corpus.train_ids)
        WordFolder(model, corpus.vocabulary).save(run.directory)
        return {
            "perplexity": math.exp(-model.score_text(corpus.valid_ids, self.device).mean()),
            "parameters": model.count_parameters(),
            "seconds": time.monotonic() - self.started,
        }

    def _train_by_gradient_descent(
        self, run: Run, settings: WordLMRunSettings, run_trainer: RunTrainer
    ) -> dict[str, Any]:
        corpus = self.corpus
        counts = np.bincount(corpus.train_ids, minlength=len(corpus.vocabulary))
        token_counts = torch.from_numpy(counts).clamp(min=1).to(self.device)
        model, objective, hooks = build_word_lm_components(
            self.preset, settings, token_counts, self.init
        )
        batches = BPTTIterator(corpus.train_ids, settings.bptt, settings.training.seed)
        mean_square_hook = GradMeanSquareHook(model)
        hooks["grad_mean_squares"] = mean_square_hook
        hooks["lr_decay"] = EpochLRDecayHook(batches)
        is_adaptable = settings.model.supports_feature(Feature.TEST_TIME_ADAPTATION)
        mean_squares = mean_square_hook.grad_mean_squares if is_adaptable else {}
        bundle = WordFolder(model, corpus.vocabulary, mean_squares)
        validation = self._build_validation_hook(bundle, run, settings.regularizers)
        parameter_count = model.count_parameters()
        hardware = describe_device(self.device)
        log.info(f"model: {self.preset}, {parameter_count:,} parameters, on {hardware}")

        trainer = run_trainer(
            TrainingComponents(
                model,
                objective,
                batches,
                settings.training,
                validation,
                hooks_before_validation=hooks,
                objective_required_by=_find_loss_regularizer(settings.regularizers),
                validate_at_start=self.init is not None,
            )
        )
        return validation.best | {
            "loss": -validation.best["log_prob"],
            "steps": trainer.state.step,
            "epochs": batches.epochs,
            "parameters": parameter_count,
            "device": hardware,
            "seconds": trainer.budget.seconds,
        }

    def _build_validation_hook(
        self, bundle: WordFolder, run: Run, regularizers: RegularizerSettings
    ) -> ValidationHook:
        valid_ids = self.corpus.valid_ids
        stream_count = min(MAX_VALID_STREAMS, 1 + len(valid_ids) // MIN_VALID_STREAM_TOKENS)
        streams = batchify(np.insert(valid_ids, 0, EOS_ID), stream_count)
        text = torch.from_numpy(streams).long().to(self.device)
        distributed = DistributedContext.get_current()

        def compute_scores() -> dict[str, float]:
            log_prob = distributed.broadcast_object(bundle.model.compute_validation_log_prob(text))
            if not bundle.model.settings.supports_feature(Feature.PERPLEXITY):
                return {"log_prob": log_prob}
            return {"perplexity": math.exp(min(MAX_LOSS_NATS, -log_prob)), "log_prob": log_prob}

        def save_bundle() -> None:
            distributed.run_on_main_process(lambda: bundle.save(run.directory))

        if regularizers.asgd == "off":
            return ValidationHook(compute_scores, "log_prob", save_bundle)
        return NTASGDHook(
            compute_scores,
            "log_prob",
            save_bundle,
            nonmono=regularizers.asgd_patience,
            start_immediately=regularizers.asgd == "now",
        )


def _find_loss_regularizer(regularizers: RegularizerSettings) -> str | None:
    """Return the flag and value of the first of `regularizers` that adds a term to the loss."""
    for name in ("ar", "tar", "fraternal", "frage"):
        if weight := getattr(regularizers, name):
            return f"{to_cli_flag(name)} {weight}"
    return None
