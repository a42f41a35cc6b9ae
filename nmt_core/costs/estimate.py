"""Estimating one training run without running it: its parameters, memory, FLOPs and time."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch

from nmt_core.costs.calibration import calibrate_on_corpus, calibrate_on_random_ids
from nmt_core.data.arguments import PairSource
from nmt_core.data.corpus import CorpusStats, ParallelCorpus
from nmt_core.data.large_corpora import LARGE_CORPORA
from nmt_core.data.preprocessing import compute_repeat_count
from nmt_core.devices import describe_device, estimate_flops_per_second, get_gpu_spec, select_device
from nmt_core.files import PathLike
from nmt_core.inference.loading import is_exported
from nmt_core.models.averaging import ModelPaths
from nmt_core.models.base import SequenceModel
from nmt_core.models.registry import build_model
from nmt_core.models.serialization import ModelBundle, find_system_directory
from nmt_core.settings.cost import GPUS, CostSettings, Gpu
from nmt_core.settings.paper_presets import PAPER_PRESETS
from nmt_core.settings.presets import SizingInputs
from nmt_core.settings.training import DataSettings, RunSettings, load_overrides
from nmt_core.tasks.inputs import load_synthetic_corpus, resolve_corpora
from nmt_core.tasks.pretrained_models import PretrainedModels
from nmt_core.tasks.subword import CorpusArguments, describe_run
from nmt_core.tasks.techniques import count_forward_passes
from nmt_core.training.hooks.validation import DEFAULT_VALIDATION_COUNT
from nmt_core.training.memory import enable_activation_checkpointing, estimate_training_bytes

# Assumed when no corpus is given.
DEFAULT_PAIR_COUNT = 1_000_000
DEFAULT_SENTENCE_LENGTH = 30
DEFAULT_CHARACTER_COUNT = 100


@dataclass(frozen=True)
class DeviceSpec:
    """The device that a run is priced on: a GPU from the table, or the local device."""

    name: str
    device: torch.device
    gpu: Gpu | None  # None for a device that the table lacks

    @classmethod
    def from_settings(cls, cost_settings: CostSettings, device: str | None) -> Self:
        """Return the GPU that `cost_settings` name or, for "here", the local `device`."""
        name = "here" if cost_settings.calibrate else (cost_settings.gpu or "h100").lower()
        if name != "here":
            return cls(name.upper(), torch.device("cuda"), GPUS[name])
        local_device = select_device(device)
        return cls(describe_device(local_device), local_device, get_gpu_spec(local_device))


@dataclass(frozen=True)
class RunEstimate:
    """The resources that one run needs."""

    device_hours: float
    flops: float | None = None
    parameter_count: int | None = None
    gigabytes: float | None = None  # on each device
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class CorpusEstimate:
    """The size of the training data: measured if there is a `corpus`, and otherwise assumed."""

    pair_count: int  # including the synthetic pairs
    mean_length: float  # tokens per sentence
    unique_character_count: int = DEFAULT_CHARACTER_COUNT
    synthetic_pair_count: int = 0
    corpus: ParallelCorpus | None = None
    stats: CorpusStats | None = None
    valid_corpus: ParallelCorpus | None = None


@dataclass(frozen=True)
class FlopsEstimate:
    """A run's FLOPs. ODC counts as always on; a teacher that is exported or a system is omitted."""

    base_step_flops: float  # with one pass and no teacher
    step_flops: float
    teacher_search_flops: float  # for sequence-level distillation of the whole corpus
    frozen_models: list[SequenceModel]  # these also occupy device memory

    @classmethod
    def from_settings(
        cls,
        settings: RunSettings,
        model: SequenceModel,
        pretrained: PretrainedModels,
        data: CorpusEstimate,
    ) -> Self:
        """Count the FLOPs of training `model` on `data`, with the teachers in `pretrained`."""
        techniques, length = settings.techniques, data.mean_length

        def count_pair_flops(counted_model: SequenceModel) -> float:
            return counted_model.count_training_flops(settings.data.vocab_size, length, length)

        teachers = [
            ModelBundle.load(path).model
            for path in pretrained.teachers
            if not is_exported(path) and not find_system_directory(path)
        ]
        word_teachers = teachers if techniques.distil == "word" else []
        sequence_teachers = teachers if techniques.uses_sequence_distillation else []
        uses_odc = techniques.odc != "off"
        passes = count_forward_passes(techniques, model, word_teachers, 1.0 if uses_odc else 0.0)

        weight_copies = []
        if uses_odc:
            weight_copies.append(model)
        if "ema" in (techniques.odc, techniques.average):
            weight_copies.append(model)

        pairs_per_step = settings.training.batch_tokens / length
        pair_flops = sum(count * count_pair_flops(pass_model) for pass_model, count in passes)
        hypothesis_count = data.pair_count * techniques.teacher_beam_size
        teacher_training_flops = sum(map(count_pair_flops, sequence_teachers))
        return cls(
            base_step_flops=pairs_per_step * count_pair_flops(model),
            step_flops=pairs_per_step * pair_flops,
            teacher_search_flops=hypothesis_count * teacher_training_flops / 3,  # forward only
            frozen_models=weight_copies + word_teachers,
        )


class TimeEstimate(NamedTuple):
    """A run's durations, in device-seconds."""

    step_seconds: float
    overhead_seconds: float  # preprocessing, validation and the teachers' search
    method: str  # how `step_seconds` was obtained


def compute_upsampling_factor(
    authentic_count: int, synthetic_count: int, settings: DataSettings
) -> float:
    """Return the factor by which upsampling the authentic pairs lengthens an epoch."""
    copy_count = compute_repeat_count(authentic_count, synthetic_count, settings)
    return (copy_count * authentic_count + synthetic_count) / (authentic_count + synthetic_count)


def estimate_run(
    cost_settings: CostSettings,
    device_spec: DeviceSpec,
    train: PairSource | None = None,
    valid: PairSource | None = None,
    data: str | None = None,
    src_lang: str | None = None,
    tgt_lang: str | None = None,
    preset: str | None = None,
    synthetic: PairSource | None = None,
    subwords: PathLike | None = None,
    init: PathLike | None = None,
    general: PairSource | None = None,
    teacher: ModelPaths | None = None,
    source_lm: PathLike | None = None,
    target_lm: PathLike | None = None,
    config: PathLike | None = None,
    encoding: str | None = None,
    **options: Any,
) -> RunEstimate:
    """Return the estimate of one run on `device_spec`, under `cost_settings`.

    The other arguments are those of `nmt_core.train`.
    """
    overrides = load_overrides(config, options)
    pretrained = PretrainedModels.load(init, teacher, subwords, source_lm, target_lm)
    if train is None and (data is None or data in LARGE_CORPORA):
        size = _assume_corpus_size(cost_settings, data, preset)
    else:
        arguments = CorpusArguments(train, valid, synthetic, data, src_lang, tgt_lang, encoding)
        size = _measure_corpus_size(cost_settings, arguments, overrides, pretrained)
    corpus_tokens = size.pair_count * size.mean_length
    gpu_count = cost_settings.gpus
    sizing_inputs = SizingInputs(
        round(corpus_tokens),
        size.unique_character_count,
        gpu_count * estimate_flops_per_second(device_spec.device),
        device_spec.device.type != "cpu",
    )
    settings = pretrained.resolve_settings(preset, sizing_inputs, overrides)
    if settings.data.epochs and size.synthetic_pair_count:
        settings = _add_upsampled_steps(settings, size)
    training = settings.training

    with torch.device("meta"):  # allocates no memory
        model = build_model(settings.model, settings.data.vocab_size)
    if training.checkpoint_activations:
        enable_activation_checkpointing(model)
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    flops = FlopsEstimate.from_settings(settings, model, pretrained, size)
    memory_bytes = estimate_training_bytes(
        model,
        training,
        round(size.mean_length),
        gpu_count,
        settings.techniques.student_pass_count,
        flops.frozen_models,
    )
    timing = _estimate_time(cost_settings, device_spec, settings, size, flops)
    budget_seconds = 60 * (training.minutes or 0) * gpu_count - timing.overhead_seconds
    steps = training.steps or max(1, budget_seconds / timing.step_seconds)

    gigabytes = sum(memory_bytes.values()) / 1e9
    breakdown = ", ".join(f"{name} {count / 1e9:.2f}" for name, count in memory_bytes.items())
    epochs = settings.data.epochs or steps * training.batch_tokens / corpus_tokens
    throughput = training.batch_tokens / timing.step_seconds
    notes = [
        f"data: {'' if size.corpus else 'assuming '}{size.pair_count:,} pairs of about "
        f"{size.mean_length:.0f} tokens, for {epochs:,.1f} epochs",
        *describe_run(settings, parameter_count, f"{gpu_count:,} x {device_spec.name}").split("\n"),
        f"memory: about {gigabytes:.2f} GB on each device, in fp32 ({breakdown})",
        f"speed: {throughput:,.0f} tokens per second on each device ({timing.method})",
    ]
    if size.corpus is not None and train is not None:
        notes.insert(0, size.corpus.describe_first_pair())
    if device_spec.gpu and gigabytes > device_spec.gpu.gigabytes:
        notes.append(
            f"warning: the GPU has only {device_spec.gpu.gigabytes} GB; lower --device-tokens, "
            "or use --checkpoint-activations"
        )
    device_hours = (steps * timing.step_seconds + timing.overhead_seconds) / 3600
    total_flops = steps * flops.step_flops + flops.teacher_search_flops
    return RunEstimate(device_hours, total_flops, parameter_count, gigabytes, notes)


def _assume_corpus_size(
    cost_settings: CostSettings, corpus_name: str | None, preset: str | None
) -> CorpusEstimate:
    """Return the size in `cost_settings`, or else that of `corpus_name` or the paper's corpus."""
    if not corpus_name and preset and preset in PAPER_PRESETS:
        corpus_name = PAPER_PRESETS[preset].corpus
    info = LARGE_CORPORA.get(corpus_name or "")
    return CorpusEstimate(
        pair_count=cost_settings.pairs or (info.pairs if info else DEFAULT_PAIR_COUNT),
        mean_length=cost_settings.length or (info.length if info else DEFAULT_SENTENCE_LENGTH),
    )


def _measure_corpus_size(
    cost_settings: CostSettings,
    arguments: CorpusArguments,
    overrides: dict[str, Any],
    pretrained: PretrainedModels,
) -> CorpusEstimate:
    """Read the corpora that `arguments` name, and return their size."""
    corpus, valid_corpus = resolve_corpora(
        arguments.train,
        arguments.valid,
        arguments.data,
        arguments.src_lang,
        arguments.tgt_lang,
        overrides.get("max_length", DataSettings.max_length),
        pretrained.resolve_languages,
        arguments.encoding,
    )
    stats = corpus.compute_stats()
    synthetic = load_synthetic_corpus(
        arguments.synthetic, corpus, overrides, bool(pretrained.teachers), arguments.encoding
    )
    synthetic_pair_count = synthetic[1].pairs if synthetic else 0
    return CorpusEstimate(
        pair_count=stats.pairs + synthetic_pair_count,
        mean_length=cost_settings.length or max(1, stats.tokens / stats.pairs),
        unique_character_count=stats.unique_character_count,
        synthetic_pair_count=synthetic_pair_count,
        corpus=corpus,
        stats=stats,
        valid_corpus=valid_corpus,
    )


def _add_upsampled_steps(settings: RunSettings, data: CorpusEstimate) -> RunSettings:
    """Return `settings` with the steps that its epochs take once authentic pairs are upsampled."""
    authentic_count = data.pair_count - data.synthetic_pair_count
    factor = compute_upsampling_factor(authentic_count, data.synthetic_pair_count, settings.data)
    steps = round(factor * (settings.training.steps or 0))
    return replace(settings, training=replace(settings.training, steps=steps))


def _estimate_time(
    cost_settings: CostSettings,
    device_spec: DeviceSpec,
    settings: RunSettings,
    data: CorpusEstimate,
    flops: FlopsEstimate,
) -> TimeEstimate:
    """Return a run's durations: measured under --calibrate, and otherwise derived from `flops`."""
    gpu, utilization = device_spec.gpu, cost_settings.utilisation
    if cost_settings.calibrate:
        timing = _calibrate_time(cost_settings, device_spec.device, settings, data, flops)
    else:
        if gpu:
            flops_per_second = gpu.teraflops * 1e12 * utilization
            method = f"assuming {utilization:.0%} of the peak"
        else:
            flops_per_second = estimate_flops_per_second(device_spec.device)
            method = "a rough estimate"
        step_seconds = flops.step_flops / flops_per_second
        if settings.training.checkpoint_activations:
            step_seconds *= 4 / 3  # the forward pass runs twice
        timing = TimeEstimate(step_seconds, 0.0, method)

    if gpu:  # a teacher decodes in fp32, which is slower than training in 16 bits
        search_seconds = flops.teacher_search_flops / (gpu.fp32_teraflops * 1e12 * utilization)
    else:
        search_seconds = flops.teacher_search_flops * timing.step_seconds / flops.step_flops
    return timing._replace(overhead_seconds=timing.overhead_seconds + search_seconds)


def _calibrate_time(
    cost_settings: CostSettings,
    device: torch.device,
    settings: RunSettings,
    data: CorpusEstimate,
    flops: FlopsEstimate,
) -> TimeEstimate:
    """Return a run's durations, extrapolated from a few steps on `device`."""
    if data.corpus is None or data.stats is None:
        timing = calibrate_on_random_ids(settings, data.mean_length, device)
    else:
        timing = calibrate_on_corpus(settings, data.corpus, data.stats, device)
    valid_pair_count = min(1000, data.pair_count // 20)
    if data.valid_corpus:
        valid_pair_count = data.valid_corpus.compute_stats().pairs
    validation_count = DEFAULT_VALIDATION_COUNT
    if settings.training.valid_every:
        validation_count = (settings.training.steps or 0) // settings.training.valid_every

    method = "measured on this machine"
    if flops.step_flops != flops.base_step_flops:
        method += ", without the extra passes, and scaled"
    step_seconds = timing.step_seconds * flops.step_flops / flops.base_step_flops
    overhead_seconds = cost_settings.gpus * timing.preprocessing_seconds
    overhead_seconds += valid_pair_count * validation_count * timing.validation_seconds
    return TimeEstimate(step_seconds, overhead_seconds, method)
