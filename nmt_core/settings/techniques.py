"""The settings of optional training techniques. Each is disabled by default."""

from dataclasses import dataclass
from typing import Any, Literal

from nmt_core.errors import UserError
from nmt_core.settings.base import Settings, setting, to_cli_flag

AveragingMethod = Literal["off", "last", "best", "ema"]
DistillationMethod = Literal["sequence", "word", "interpolation", "off"]
InheritedWeights = Literal["all", "encoder", "off"]
OnlineTeacher = Literal["off", "plain", "ema", "best-k"]
DEFAULT_KEPT_CHECKPOINT_COUNT = 5
DENSE_VALIDATION_COUNT = 20  # per run, if checkpoints are kept or distilled


@dataclass(frozen=True)
class TechniqueSettings(Settings):
    """Consistency, averaging and distillation"""

    consistency: float = setting(
        0.0, "weight of the consistency loss between two dropout passes (R-Drop)"
    )
    consistency_of: Literal["probabilities", "logits"] = setting(
        "probabilities", "probabilities give R-Drop, and logits fraternal dropout"
    )
    keep: int | None = setting(None, "keep the last N and the best N checkpoints", minimum=1)
    average: AveragingMethod = setting(
        "off", "checkpoint averaging of the last or best N, or an exponential moving average"
    )
    ema_decay: float = setting(
        0.999, "decay of the exponential moving average (EMA)", exclusive_maximum=1
    )
    distil: DistillationMethod = setting(
        "sequence",
        "knowledge distillation from --teacher: sequence-level, word-level or interpolation",
    )
    inherit: InheritedWeights = setting(
        "all", "the weights of --teacher that initialize a parallel decoding model"
    )
    teacher_beam: int | None = setting(
        None,
        "the teacher's beam size (default: 5, or 35 for interpolation)",
        minimum=1,
        exclusive_maximum=1001,
    )
    teacher_share: float = setting(
        0.5, "α, the weight of the word-level distillation loss; the NLL has 1 - α"
    )
    teacher_temperature: float = setting(
        1.0, "τ, the softmax temperature of word-level distillation", minimum=0.001
    )
    odc: OnlineTeacher = setting(
        "off", "online distillation from the best checkpoint (ODC), while BLEU is below it"
    )
    odc_weight: float = setting(1.0, "weight of ODC's distillation loss; the NLL has 1")
    odc_patience: int = setting(1, "validations below the best before ODC starts", minimum=1)
    odc_warmup: float = setting(1.0, "initial epochs whose validations --odc-patience ignores")

    def __post_init__(self) -> None:
        super().__post_init__()
        # For each dependent setting: the option that it requires, and whether that is given.
        word_distillation = ("--distil word", self.distil == "word")
        online_distillation = ("--odc", self.odc != "off")
        requirements = {
            "consistency_of": ("--consistency", self.consistency > 0),
            "teacher_beam": ("--distil sequence or interpolation", self.uses_sequence_distillation),
            "teacher_share": word_distillation,
            "teacher_temperature": word_distillation,
            "odc_weight": online_distillation,
            "odc_patience": online_distillation,
            "odc_warmup": online_distillation,
        }
        values = self.non_default_fields
        for name, (required_option, is_given) in requirements.items():
            if name in values and not is_given:
                raise UserError(
                    f"{to_cli_flag(name)} {values[name]} has no effect without {required_option}"
                )
        if self.teacher_share > 1:
            raise UserError(f"--teacher-share must be at most 1, not {self.teacher_share}")

    @property
    def non_default_fields(self) -> dict[str, Any]:
        """The settings that differ from their defaults; `ema_decay` only if an EMA is in use."""
        values = {
            name: value for name, value in vars(self).items() if value != getattr(type(self), name)
        }
        if "ema" not in (self.average, self.odc):
            values.pop("ema_decay", None)
        return values

    @property
    def uses_sequence_distillation(self) -> bool:
        """Whether a teacher's translations would replace the training targets."""
        return self.distil in ("sequence", "interpolation")

    @property
    def kept_checkpoint_count(self) -> int:
        """The number of last checkpoints that are kept, which is also that of best ones."""
        if self.keep:
            return self.keep
        if self.average in ("last", "best") or self.odc == "best-k":
            return DEFAULT_KEPT_CHECKPOINT_COUNT
        return 0

    @property
    def validation_count(self) -> int | None:
        """The number of validations that these techniques need; None if they need none."""
        return DENSE_VALIDATION_COUNT if self.kept_checkpoint_count or self.odc != "off" else None

    @property
    def student_pass_count(self) -> int:
        """The number of forward passes of the trained model over each batch."""
        return 2 if self.consistency else 1

    @property
    def teacher_beam_size(self) -> int:
        """The beam size with which the teacher translates the training sources."""
        return self.teacher_beam or (35 if self.distil == "interpolation" else 5)
