"""Timing a few training steps, to predict a long run on the local machine."""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from nmt_core.data.corpus import CorpusStats, ParallelCorpus
from nmt_core.data.indexed_dataset import IndexedDataset
from nmt_core.data.preprocessing import PreprocessedCorpus, preprocess_corpus
from nmt_core.data.tokenizer import EOS
from nmt_core.devices import wrap_oom_error
from nmt_core.distributed import DistributedContext
from nmt_core.evaluation.scores import Scorer
from nmt_core.inference.translator import Translator
from nmt_core.models.base import TranslationModel
from nmt_core.models.serialization import ModelBundle, TextConfig
from nmt_core.settings.training import RunSettings
from nmt_core.tasks.components import ModelLoss, build_training_components
from nmt_core.tasks.translation import validate_translator
from nmt_core.training.trainer import Trainer

WARMUP_SECONDS = 1.0
TIMED_SECONDS = 4.0
MAX_CALIBRATION_PAIRS = 50_000
MAX_VALIDATION_PAIRS = 512


@dataclass(frozen=True)
class Timing:
    """Measured durations, in device-seconds."""

    step_seconds: float
    preprocessing_seconds: float = 0.0  # of the whole corpus
    validation_seconds: float = 0.0  # per sentence


def calibrate_on_corpus(
    settings: RunSettings, corpus: ParallelCorpus, stats: CorpusStats, device: torch.device
) -> Timing:
    """Time preprocessing, training and validation on a sample of `corpus`, which has `stats`."""
    start_time = time.monotonic()
    pairs = corpus.sample_pairs(MAX_CALIBRATION_PAIRS, stats.pairs)
    sample = replace(corpus, source=pairs)
    sample_stats = replace(stats, pairs=len(pairs))
    with TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        preprocess_corpus(sample, sample_stats, [], settings.data, Path(directory))
        data = PreprocessedCorpus.load(Path(directory))
        remaining_encoding_seconds = data.encoding_seconds * (stats.pairs / len(pairs) - 1)
        preprocessing_seconds = time.monotonic() - start_time + remaining_encoding_seconds
        step_seconds, model = _time_training_steps(
            settings, data.source, data.target, len(data.tokenizer), device
        )

    # An untrained model emits EOS at random, so suppress it and decode to the targets' mean length.
    model.head.bias[EOS] = -1e4
    length_ratio = max(0, data.target.lengths.mean() - 10) / data.source.lengths.mean()
    text = TextConfig(data.tokenizer, corpus.src_lang, corpus.tgt_lang, settings.data.max_length)
    translator = Translator.from_bundle(ModelBundle(model.eval(), text), quiet=True)
    valid_pairs = pairs[:: 1 + len(pairs) // MAX_VALIDATION_PAIRS]
    references = [target for _, target in valid_pairs]
    scorer = Scorer(references, corpus.tgt_lang, settings.training.bleu_tokenizer)
    start_time = time.monotonic()
    validate_translator(translator, valid_pairs, scorer, max_output_ratio=float(length_ratio))
    device_seconds = (time.monotonic() - start_time) * DistributedContext.get_current().world_size
    return Timing(step_seconds, preprocessing_seconds, device_seconds / len(valid_pairs))


def calibrate_on_random_ids(
    settings: RunSettings, mean_length: float, device: torch.device
) -> Timing:
    """Time training on random sentences of `mean_length` tokens, whose ids follow Zipf's law."""
    rng = np.random.default_rng(0)
    vocab_size = max(settings.data.vocab_size, EOS + 2)
    lengths = (1 + rng.poisson(mean_length - 1, int(1e6 / mean_length))).astype(np.uint16)
    token_ids = EOS + ((vocab_size - EOS) ** rng.random(lengths.sum())).astype(np.int64)
    dataset = IndexedDataset(token_ids, lengths)
    step_seconds, _ = _time_training_steps(settings, dataset, dataset, vocab_size, device)
    return Timing(step_seconds)


def _time_training_steps(
    settings: RunSettings,
    source: IndexedDataset,
    target: IndexedDataset,
    vocab_size: int,
    device: torch.device,
) -> tuple[float, TranslationModel]:
    """Return the device-seconds per step, and the model.

    A batch of more than four micro-batches per rank is timed on four, and the time is scaled.
    """
    training, distributed = settings.training, DistributedContext.get_current()
    batch_tokens = min(training.batch_tokens, 4 * training.device_tokens * distributed.world_size)
    timed_training = replace(training, batch_tokens=batch_tokens, steps=10**9, minutes=None)
    model, criterion, batches = build_training_components(
        replace(settings, training=timed_training), source, target, vocab_size, device
    )
    trainer = Trainer(model, ModelLoss(criterion), batches, timed_training)

    def measure_step_seconds(duration: float) -> float:
        start_time = time.monotonic()
        steps = 0
        while steps < 2 or distributed.broadcast_object(time.monotonic() - start_time < duration):
            with wrap_oom_error("--device-tokens"):
                trainer.train_step()
            steps += 1
        trainer.last_metrics.loss.item()  # synchronize with the GPU
        return (time.monotonic() - start_time) / steps

    measure_step_seconds(WARMUP_SECONDS)
    device_seconds = measure_step_seconds(TIMED_SECONDS) * distributed.world_size
    return device_seconds * training.batch_tokens / batch_tokens, model
