"""The models that a system needs, their settings and budgets, and their estimated cost."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

from tabulate import tabulate

from nmt_core.costs.estimate import DEFAULT_CHARACTER_COUNT, DeviceSpec, compute_upsampling_factor
from nmt_core.costs.totals import Cost, cost, describe_pricing, sum_costs
from nmt_core.devices import estimate_flops_per_second
from nmt_core.errors import UserError
from nmt_core.pipelines.system.inputs import CorpusSizes
from nmt_core.settings.base import get_field_names
from nmt_core.settings.cost import CostSettings
from nmt_core.settings.features import Feature, require_feature
from nmt_core.settings.models import HeadSettings
from nmt_core.settings.paper_presets import PAPER_PRESETS
from nmt_core.settings.presets import SUBWORD_LM_PRESETS, SizingInputs, get_preset
from nmt_core.settings.system import BACK_TRANSLATION_SEARCHES, SystemSettings
from nmt_core.settings.training import BUDGET_FIELDS, RunSettings, TrainingSettings
from nmt_core.tasks.inputs import MIXING_FIELDS, validate_mixing_options
from nmt_core.tasks.pretrained_models import TOKENIZER_FIELDS, PretrainedModels
from nmt_core.training.usage import format_duration

# Weights in the division of --minutes. Training one member has weight 1.
BACK_TRANSLATION_BUDGET_WEIGHT = 1.0
RERANKING_BUDGET_WEIGHT = 1.5

# "backward" is authentic pairs with their sides swapped; "mixed" is authentic and synthetic pairs.
TrainingData = Literal["authentic", "backward", "mixed", "monolingual"]


@dataclass(frozen=True)
class TrainingJob:
    """A model to train."""

    stage: str
    name: str  # part of its directory's name in the cache
    data: TrainingData
    budget_weight: float = 1.0  # relative to a member of the ensemble
    options: dict[str, Any] = field(default_factory=dict)  # these override the user's
    is_member: bool = False  # of the ensemble


class CostItem(NamedTuple):
    """One row of the printed plan."""

    stage: str
    name: str
    cost: Cost


@dataclass(frozen=True)
class SystemPlan:
    """The jobs of a system, as its settings and the sizes of its corpora determine them."""

    system: SystemSettings
    sizes: CorpusSizes
    preset: str
    overrides: dict[str, Any]  # the user's settings for `train`
    baseline: RunSettings
    device: str | None
    cost_settings: CostSettings

    @classmethod
    def from_options(
        cls,
        settings: SystemSettings,
        sizes: CorpusSizes,
        preset: str,
        overrides: dict[str, Any],
        device: str | None,
        gpu: str,
        gpu_count: int,
    ) -> Self:
        """Validate `overrides`, and size the baseline for `gpu_count` devices of type `gpu`."""
        if overrides.get("right_to_left"):
            raise UserError(
                "nmt system does not accept --right-to-left; "
                "set the number of right-to-left models with --reversed-members"
            )
        if not sizes.mono_lines:
            validate_mixing_options(overrides, "--mono")
        cost_settings = CostSettings(gpu=gpu, gpus=gpu_count)
        torch_device = DeviceSpec.from_settings(cost_settings, device).device
        sizing_inputs = SizingInputs(
            round(sizes.authentic_pairs * sizes.mean_length),
            DEFAULT_CHARACTER_COUNT,
            gpu_count * estimate_flops_per_second(torch_device),
            torch_device.type != "cpu",
        )
        baseline = PretrainedModels().resolve_settings(preset, sizing_inputs, overrides)
        require_feature(baseline.model, Feature.SYSTEM)
        return cls(settings, sizes, preset, overrides, baseline, device, cost_settings)

    @cached_property
    def jobs(self) -> dict[str, TrainingJob]:
        """The jobs by name, in stage order. Without monolingual text, the baseline is a member."""
        seed = self.baseline.training.seed
        scorer_weight = self.system.helper_share
        has_mono = self.sizes.mono_lines > 0
        data: TrainingData = "mixed" if has_mono else "authentic"
        right_to_left = {"right_to_left": True}

        jobs = [TrainingJob("a", "baseline", "authentic", is_member=not has_mono)]
        if has_mono:
            jobs.append(TrainingJob("b", "backward", "backward"))
            jobs.append(TrainingJob("b", "member-1", data, is_member=True))
        for number in range(2, self.system.members + 1):
            options = {"seed": seed + number}
            jobs.append(TrainingJob("d", f"member-{number}", data, options=options, is_member=True))
        if not has_mono:
            jobs.append(TrainingJob("e", "backward", "backward", scorer_weight))
        for number in range(1, self.system.reversed_members + 1):
            options = right_to_left | {"seed": seed + number}
            jobs.append(TrainingJob("e", f"reversed-{number}", data, scorer_weight, options))
        jobs.append(TrainingJob("e", "backward-reversed", "backward", scorer_weight, right_to_left))
        for preset in SUBWORD_LM_PRESETS:
            jobs.append(TrainingJob("e", preset, "monolingual", scorer_weight, {"preset": preset}))
        return {job.name: job for job in jobs}

    @property
    def member_jobs(self) -> list[TrainingJob]:
        """The jobs of the ensemble."""
        return [job for job in self.jobs.values() if job.is_member]

    @property
    def scorer_jobs(self) -> list[TrainingJob]:
        """The jobs whose models score the ensemble's n-best lists."""
        return [job for job in self.jobs.values() if not job.is_member and job.name != "baseline"]

    def is_fine_tuned(self, job: TrainingJob) -> bool:
        """Return whether `job` is a translation model of the final system, given in-domain data."""
        is_in_final_system = job.is_member or job.name != "baseline"
        return self.sizes.in_domain_pairs > 0 and job.data != "monolingual" and is_in_final_system

    def allocate_minutes(self, budget_weight: float) -> float | None:
        """Return the part of --minutes for `budget_weight`; None for another kind of budget."""
        total_minutes = self.baseline.training.minutes
        if not total_minutes:
            return None
        fine_tuned_scale = 1 + self.system.fine_tune_share
        training_weight = sum(
            job.budget_weight * (fine_tuned_scale if self.is_fine_tuned(job) else 1)
            for job in self.jobs.values()
        )
        decoding_weight = RERANKING_BUDGET_WEIGHT
        if self.sizes.mono_lines:
            decoding_weight += BACK_TRANSLATION_BUDGET_WEIGHT
        total_weight = training_weight + decoding_weight
        return max(0.001, round(total_minutes * budget_weight / total_weight, 3))

    def get_training_options(self, job: TrainingJob) -> dict[str, Any]:
        """Return the options of `train` for `job`, except its data. The cache hashes them."""
        if job.data == "monolingual":
            options = self._get_lm_options(job.options["preset"])
        else:
            options = self.overrides | {"preset": self.preset}
        excluded_names = set(BUDGET_FIELDS)
        if job.data != "mixed":
            excluded_names |= MIXING_FIELDS
        if job.name != "baseline":
            excluded_names |= TOKENIZER_FIELDS
        if job.data == "backward":
            excluded_names.add("bleu_tokenizer")
        options = {name: value for name, value in options.items() if name not in excluded_names}
        return options | self._get_budget_options(job) | job.options

    def estimate_cost_items(self) -> list[CostItem]:
        """Return the cost of each job, and of fine-tuning and decoding, in stage order."""
        sizes, settings = self.sizes, self.system
        costs = {name: self._estimate_job_cost(job) for name, job in self.jobs.items()}
        items = [CostItem(job.stage, name, costs[name]) for name, job in self.jobs.items()]
        fine_tuned = {name: costs[name] for name in costs if self.is_fine_tuned(self.jobs[name])}
        if fine_tuned:
            fine_tuning_cost = sum_costs(fine_tuned).scale_totals(settings.fine_tune_share)
            items.append(CostItem("c", f"fine-tuning {len(fine_tuned)} models", fine_tuning_cost))

        def estimate_decoding_cost(budget_weight: float, token_count: float) -> Cost:
            training = self.baseline.training
            if not training.steps:
                return costs["baseline"].scale_totals(budget_weight)
            # A forward pass takes a third of the FLOPs of training on the same tokens.
            factor = token_count / 3 / training.steps / training.batch_tokens
            return costs["baseline"].scale_totals(factor)

        if sizes.mono_lines:
            beam_size = BACK_TRANSLATION_SEARCHES[settings.back_translation].get("beam", 1)
            token_count = sizes.mono_lines * sizes.mean_length * beam_size
            decoding_cost = estimate_decoding_cost(BACK_TRANSLATION_BUDGET_WEIGHT, token_count)
            items.append(CostItem("b", "back-translating", decoding_cost))
        pass_count = len(self.jobs) + sizes.mean_length / 4  # a masked LM scores token by token
        token_count = sizes.held_out_pairs * sizes.mean_length * settings.candidates * pass_count
        decoding_cost = estimate_decoding_cost(RERANKING_BUDGET_WEIGHT, token_count)
        items.append(CostItem("e", "tuning and testing", decoding_cost))
        return sorted(items, key=lambda item: item.stage)

    def estimate_total_cost(self) -> Cost:
        """Return the cost of the whole system, with the plan as its notes."""
        sizes, items = self.sizes, self.estimate_cost_items()
        table = []
        for item in items:
            row = {
                "stage": f"({item.stage})",
                "job": item.name,
                "parameters": f"{item.cost.parameters:,}" if item.name in self.jobs else "",
                "wall time": format_duration(item.cost.wall_hours),
            }
            if item.cost.usd is not None:
                row["USD"] = f"{item.cost.usd:,.2f}"
            table.append(row)
        total = sum_costs({item.name: item.cost for item in items})
        baseline_notes = items[0].cost.notes
        device_spec = DeviceSpec.from_settings(self.cost_settings, self.device)
        notes = [
            f"data: {sizes.authentic_pairs:,} authentic pairs ({sizes.in_domain_pairs:,} "
            f"in-domain), {sizes.mono_lines:,} monolingual lines, {sizes.held_out_pairs:,} pairs "
            "for tuning and testing",
            tabulate(table, "keys", disable_numparse=True),
            f"memory: about {total.gigabytes:.2f} GB on each device, for the largest model",
            *(note for note in baseline_notes if note.startswith(("speed", "warning"))),
            describe_pricing(replace(self.cost_settings, models=len(self.jobs)), device_spec),
        ]
        return replace(total, notes=notes)

    def _get_lm_options(self, lm_preset: str) -> dict[str, Any]:
        """Return those of the translation models' settings that `lm_preset` can use."""
        options = self.overrides
        if self.preset in PAPER_PRESETS:
            options = PAPER_PRESETS[self.preset].settings | options
        names = get_field_names(get_preset(lm_preset).family, TrainingSettings)
        names -= get_field_names(HeadSettings) | {"decoder_layers"}
        return {name: value for name, value in options.items() if name in names}

    def _get_budget_options(self, job: TrainingJob) -> dict[str, Any]:
        """Return the budget of `job`, in the unit of the user's budget."""
        training = self.baseline.training
        if epochs := self.baseline.data.epochs:
            return {"epochs": max(1e-6, job.budget_weight * epochs)}
        if training.steps:
            steps = max(1, round(job.budget_weight * training.steps))
            return {"steps": steps, "batch_tokens": training.batch_tokens}
        return {"minutes": self.allocate_minutes(job.budget_weight)}

    def _estimate_job_cost(self, job: TrainingJob) -> Cost:
        sizes = self.sizes
        pair_count = sizes.authentic_pairs
        if job.data == "mixed":
            pair_count += sizes.mono_lines
        elif job.data == "monolingual" and sizes.mono_lines:
            pair_count = sizes.mono_lines
        options: dict[str, Any] = {"vocab_size": self.baseline.data.vocab_size}
        job_cost = cost(
            pairs=pair_count,
            length=sizes.mean_length,
            device=self.device,
            gpu=self.cost_settings.gpu,
            gpus=self.cost_settings.gpus,
            **options | self.get_training_options(job),
        )
        data = self.baseline.data
        if data.epochs and job.data == "mixed":
            factor = compute_upsampling_factor(sizes.authentic_pairs, sizes.mono_lines, data)
            return job_cost.scale_totals(factor)
        return job_cost
