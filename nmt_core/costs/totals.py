"""The cost of a run or of several, before they start: GPU-hours, wall time, money and energy."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from nmt_core.costs.estimate import DeviceSpec, RunEstimate, estimate_run
from nmt_core.errors import UserError
from nmt_core.files import PathLike, read_toml
from nmt_core.settings.base import to_cli_flag
from nmt_core.settings.cost import CostSettings
from nmt_core.settings.training import merge_overrides
from nmt_core.training.usage import format_duration

CostPlan = Mapping[str, Mapping[str, Any]]  # job name -> its options

SUMMED_FIELDS = ("gpu_hours", "wall_hours", "usd", "kwh", "flops")
PEAK_FIELDS = ("parameters", "gigabytes")


@dataclass(frozen=True)
class Cost:
    """Totals over all the models. An unknown value is None."""

    gpu_hours: float
    wall_hours: float
    usd: float | None
    kwh: float | None
    flops: float | None
    parameters: int | None  # of the largest model
    gigabytes: float | None  # on each device
    notes: list[str]  # the plan and the assumptions

    def scale_totals(self, factor: float) -> "Cost":
        """Return this cost with its time, money, energy and FLOPs multiplied by `factor`."""
        totals = {name: getattr(self, name) for name in SUMMED_FIELDS}
        scaled = {name: factor * value for name, value in totals.items() if value is not None}
        return replace(self, **scaled)

    def __str__(self) -> str:
        totals = [f"{self.flops:.2g} FLOP"] if self.flops else []
        decimal_count = 0 if self.gpu_hours >= 100 else 3
        totals.append(f"{self.gpu_hours:,.{decimal_count}f} device-hours")
        totals.append(f"{format_duration(self.wall_hours)} of wall time")
        if self.usd is not None:
            totals.append(f"{self.usd:,.2f} USD")
        if self.kwh is not None:
            totals.append(f"up to {self.kwh:,.1f} kWh")
        return "\n".join([*self.notes, f"cost: {', '.join(totals)}"])


def cost(plan: PathLike | CostPlan | None = None, **options: Any) -> Cost:
    """Return the estimated cost of `train(**options)`, without training.

    Args:
        plan: Several jobs that run one after another: a dict, or a TOML file with one table of
            options for each job. A job's options override `options`.
        **options: The arguments of `train` except `out`, and the options of `nmt cost`, such as
            `gpu="a100"`, `gpus=8` or `models=4`. A budget in `steps`, `epochs` or `minutes`
            applies to each model.
    """
    if plan is not None:
        return _estimate_plan_cost(plan, options)

    cost_names = [spec.name for spec in fields(CostSettings) if spec.name in options]
    settings = CostSettings(**{name: options.pop(name) for name in cost_names})
    device_spec = DeviceSpec.from_settings(settings, options.pop("device", None))
    if settings.gpu_days is None:
        estimate = estimate_run(settings, device_spec, **options)
    elif options:
        flags = ", ".join(map(to_cli_flag, options))
        raise UserError(f"--gpu-days replaces the estimate of a run, so leave out {flags}")
    else:
        estimate = RunEstimate(device_hours=24 * settings.gpu_days)

    gpu_hours = settings.models * estimate.device_hours
    usd_per_hour = _get_usd_per_hour(settings, device_spec)
    watts = settings.watts
    if watts is None and device_spec.gpu:
        watts = device_spec.gpu.watts
    return Cost(
        gpu_hours=gpu_hours,
        wall_hours=gpu_hours / settings.gpus,
        usd=None if usd_per_hour is None else gpu_hours * usd_per_hour,
        kwh=None if watts is None else gpu_hours * watts / 1000,
        flops=None if estimate.flops is None else settings.models * estimate.flops,
        parameters=estimate.parameter_count,
        gigabytes=estimate.gigabytes,
        notes=[*estimate.notes, describe_pricing(settings, device_spec)],
    )


def describe_pricing(settings: CostSettings, device_spec: DeviceSpec) -> str:
    """Return a line with the model and device counts in `settings`, and the hourly price."""
    noun = "model" if settings.models == 1 else "models"
    line = f"pricing: {settings.models:,} {noun} on {settings.gpus:,} x {device_spec.name}"
    usd_per_hour = _get_usd_per_hour(settings, device_spec)
    return line if usd_per_hour is None else f"{line}, at {usd_per_hour:g} USD per device-hour"


def sum_costs(costs: Mapping[str, Cost]) -> Cost:
    """Return the total of `costs`, whose keys label their notes. It is None where any part is."""
    totals: dict[str, Any] = {}
    for name in SUMMED_FIELDS + PEAK_FIELDS:
        values = [getattr(part, name) for part in costs.values()]
        if None in values:
            totals[name] = None
        else:
            totals[name] = max(values) if name in PEAK_FIELDS else sum(values)
    notes = [f"[{name}]\n{part}".replace("\n", "\n  ") for name, part in costs.items()]
    return Cost(**totals, notes=notes)


def _get_usd_per_hour(settings: CostSettings, device_spec: DeviceSpec) -> float | None:
    if settings.usd_per_gpu_hour is None and device_spec.gpu:
        return device_spec.gpu.usd_per_hour
    return settings.usd_per_gpu_hour


def _estimate_plan_cost(plan: PathLike | CostPlan, options: Mapping[str, Any]) -> Cost:
    jobs = plan if isinstance(plan, Mapping) else read_toml(plan)
    expected = "expected one table for each job, such as [baseline]"
    if not jobs:
        raise UserError(f"--plan is empty; {expected}")
    for name, job in jobs.items():
        if not isinstance(job, Mapping):
            raise UserError(f"--plan has {name}={job!r} outside a table; {expected}")
    # Every job reads the shared options, and an iterator can be read only once.
    options = {
        name: list(value) if isinstance(value, Iterator) else value
        for name, value in options.items()
    }
    return sum_costs({name: cost(**merge_overrides(options, job)) for name, job in jobs.items()})
