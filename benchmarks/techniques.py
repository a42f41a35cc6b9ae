"""The overhead of word-level distillation and R-Drop on an update, as ratios within one run."""

import copy
import time
from collections.abc import Iterator
from operator import truediv
from statistics import median
from typing import Any

from nmt_core import load_corpus
from nmt_core.data.indexed_dataset import IndexedDataset
from nmt_core.data.tokenizer import EOS, SentencePieceTokenizer
from nmt_core.devices import select_device
from nmt_core.losses.distillation import DistillationLoss, Teacher
from nmt_core.settings.presets import SizingInputs, resolve_settings
from nmt_core.settings.training import RunSettings
from nmt_core.tasks.components import build_training_components
from nmt_core.training.trainer import Trainer

SMALL = {"width": 96, "feed_forward": 192, "encoder_layers": 2, "decoder_layers": 1}
LARGE = {"width": 256, "feed_forward": 512, "encoder_layers": 4, "decoder_layers": 2}
MODELS = {
    "Transformer 96, 2+1": ("transformer", SMALL, 40),
    "the same, whole softmax": ("transformer", SMALL | {"softmax_sample": 0}, 40),
    "Transformer 256, 4+2": ("transformer", LARGE, 12),
    "Luong 192, 1+1": ("luong", {"width": 192, "encoder_layers": 1, "decoder_layers": 1}, 20),
}


def time_train_step(trainer: Trainer) -> float:
    """Return the seconds that one update of `trainer` takes."""
    start_time = time.perf_counter()
    trainer.train_step()
    return time.perf_counter() - start_time


def measure_technique_overhead() -> Iterator[dict[str, Any]]:
    """Yield the median ratio of update times with and without each technique, on Multi30k.

    The objectives alternate on the same batches.
    """
    pairs = load_corpus("multi30k", "de", "en").train[:10_000]
    tokenizer = SentencePieceTokenizer.train((line for pair in pairs for line in pair), 6000)
    datasets = [
        IndexedDataset.from_lists([[*ids, EOS] for ids in tokenizer.encode(lines)])
        for lines in zip(*pairs, strict=True)
    ]
    for name, (preset, architecture, update_count) in MODELS.items():
        overrides = architecture | {"steps": 1000, "dropout": 0.1, "batch_tokens": 1536}
        settings = resolve_settings(preset, SizingInputs(400_000, 100, 1e11, False), overrides)
        trainers = {
            technique: _build_trainer(technique, settings, datasets, len(tokenizer))
            for technique in ("baseline", "teacher", "consistency")
        }
        seconds: dict[str, list[float]] = {technique: [] for technique in trainers}
        for _ in range(update_count):
            for technique, trainer in trainers.items():
                seconds[technique].append(time_train_step(trainer))
        baseline_seconds = seconds.pop("baseline")
        ratios = {
            technique: median(map(truediv, durations, baseline_seconds))
            for technique, durations in seconds.items()
        }
        yield {"model": name, "seconds": median(baseline_seconds)} | ratios


def _build_trainer(
    technique: str, settings: RunSettings, datasets: list[IndexedDataset], vocab_size: int
) -> Trainer:
    source, target = datasets
    model, criterion, batches = build_training_components(
        settings, source, target, vocab_size, select_device("cpu")
    )
    objective: Any = criterion
    if technique == "teacher":
        objective = DistillationLoss(criterion, teachers=[Teacher(copy.deepcopy(model), 1.0)])
    elif technique == "consistency":
        objective = DistillationLoss(criterion, consistency_weight=1.0)
    return Trainer(model, objective, batches, settings.training)
