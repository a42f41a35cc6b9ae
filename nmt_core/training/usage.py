"""The time, compute, memory and money that a finished run used."""

from collections.abc import Mapping
from typing import Any

from nmt_core.data.preprocessing import PreprocessedCorpus
from nmt_core.devices import get_gpu_spec, get_peak_memory_gb
from nmt_core.losses.cross_entropy import Objective, SampledCrossEntropy
from nmt_core.models.base import SequenceModel
from nmt_core.training.trainer import Trainer

ForwardPassCounts = list[tuple[SequenceModel, float]]  # each model, and its passes per batch
HOURS_PER_UNIT = {"years": 24 * 365.25, "days": 24, "hours": 1, "minutes": 1 / 60}


def measure_usage(
    trainer: Trainer,
    model: SequenceModel,
    criterion: Objective,
    data: PreprocessedCorpus,
    pass_counts: ForwardPassCounts,
) -> dict[str, Any]:
    """Return the usage entries of run.json, after `trainer` has trained `model` on `data`.

    Time and tokens are measured. FLOPs are estimated from `pass_counts`, the mean sentence lengths
    and the number of logits that `criterion` computes. Money and energy come from the GPU table.
    """
    source_length = len(data.source.ids) / len(data.source)
    target_length = len(data.target.ids) / len(data.target)
    logit_count: float = len(model.head.active_token_ids)
    if isinstance(criterion, SampledCrossEntropy):
        logit_count = float(criterion.inclusion_prob.sum())
    flops_per_pair = sum(
        pass_count * pass_model.count_training_flops(logit_count, source_length, target_length)
        for pass_model, pass_count in pass_counts
    )
    pair_count = trainer.state.tokens / target_length
    device_hours = trainer.budget.device_seconds / 3600
    gpu = get_gpu_spec(trainer.device)
    return {
        "seconds": trainer.budget.seconds,
        "device_hours": device_hours,
        "tokens": trainer.state.tokens,
        "flops": pair_count * flops_per_pair,
        "peak_gigabytes": get_peak_memory_gb(trainer.device),
        "usd": device_hours * gpu.usd_per_hour if gpu else None,
        "kwh": device_hours * gpu.watts / 1000 if gpu else None,
    }


def describe_usage(result: Mapping[str, Any]) -> str:
    """Return a one-line summary of `result`, which has the entries of `measure_usage`."""
    parts = [
        format_duration(result["seconds"] / 3600),
        f"{result['device_hours']:.3g} device-hours",
        f"{result['tokens']:,} target tokens",
        f"{result['flops']:.2g} FLOP",
    ]
    if result["peak_gigabytes"]:
        parts.append(f"{result['peak_gigabytes']:.1f} GB on a GPU")
    if result["usd"]:
        parts.append(f"about {result['usd']:,.2f} USD and up to {result['kwh']:.3g} kWh")
    return ", ".join(parts)


def format_duration(hours: float) -> str:
    """Format `hours` in the largest unit for which the number is at least 2."""
    for unit, unit_hours in HOURS_PER_UNIT.items():
        if hours >= 2 * unit_hours:
            return f"{hours / unit_hours:,.1f} {unit}"
    return f"{hours * 3600:.0f} seconds"
