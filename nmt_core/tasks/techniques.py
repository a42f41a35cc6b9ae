"""The criterion and the hooks that a run's `TechniqueSettings` ask for."""

from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

from nmt_core.losses.cross_entropy import CrossEntropy, Objective
from nmt_core.losses.distillation import DistillationLoss, Teacher
from nmt_core.losses.divergences import CONSISTENCY_LOSSES
from nmt_core.models.averaging import StateDict
from nmt_core.models.base import SequenceModel
from nmt_core.models.serialization import ModelBundle
from nmt_core.settings.techniques import TechniqueSettings
from nmt_core.training.hooks.averaging import CheckpointRetentionHook, EMAHook
from nmt_core.training.hooks.odc import OnlineDistillationHook
from nmt_core.training.trainer import Hook
from nmt_core.training.usage import ForwardPassCounts

FORWARD_FRACTION = 1 / 3  # of the FLOPs of a forward and a backward pass


class Techniques:
    """Distillation, consistency training and averaging: a `criterion`, and `hooks`.

    The hooks must come after validation.
    """

    def __init__(
        self,
        settings: TechniqueSettings,
        cross_entropy: CrossEntropy,
        bundle: ModelBundle,
        run_directory: Path,
        word_teachers: Sequence[SequenceModel] = (),
        auxiliary_teachers: Sequence[Teacher] = (),
    ) -> None:
        """`word_teachers` replace part of the `cross_entropy`; `auxiliary_teachers` add to it."""
        self.settings = settings
        self.model = bundle.model
        self.teacher_models = [*word_teachers, *(teacher.model for teacher in auxiliary_teachers)]
        self.hooks: dict[str, Hook] = {}
        self.retention = CheckpointRetentionHook(
            bundle, run_directory, settings.kept_checkpoint_count
        )
        if settings.kept_checkpoint_count:
            self.hooks["retention"] = self.retention
        if "ema" in (settings.average, settings.odc):
            self.hooks["ema"] = self.ema = EMAHook(self.model, settings.ema_decay)

        teacher_weight = settings.teacher_share if word_teachers else 0.0
        teachers = [
            Teacher(model, teacher_weight / len(word_teachers), settings.teacher_temperature)
            for model in word_teachers
        ]
        teachers += auxiliary_teachers
        if settings.odc != "off":
            odc_teacher = Teacher(deepcopy(self.model), settings.odc_weight)
            teachers.append(odc_teacher)
            self.hooks["odc"] = self.odc = OnlineDistillationHook(
                odc_teacher,
                self.get_odc_teacher_weights,
                settings.odc_patience,
                settings.odc_warmup,
            )

        self.criterion: Objective = cross_entropy
        if teachers or settings.consistency:
            consistency_loss = CONSISTENCY_LOSSES[settings.consistency_of]
            self.criterion = DistillationLoss(
                cross_entropy, 1 - teacher_weight, teachers, settings.consistency, consistency_loss
            )

    def get_odc_teacher_weights(self) -> StateDict:
        """Return the weights of ODC's next teacher, after a new best validation."""
        if self.settings.odc == "ema":
            return self.ema.weights
        has_k_checkpoints = len(self.retention.scores) >= self.settings.kept_checkpoint_count
        if self.settings.odc == "best-k" and has_k_checkpoints:
            return self.retention.average_checkpoints("best")
        return self.model.state_dict()

    def compute_average(self) -> StateDict:
        """Return the averaged weights that `settings.average` asks for."""
        if self.settings.average == "ema":
            return self.ema.weights
        return self.retention.average_checkpoints(self.settings.average)

    def get_odc_fraction(self, steps: int) -> float:
        """Return the fraction of the run's `steps` in which ODC's teacher was active."""
        return self.odc.distilled_step_count / steps if self.settings.odc != "off" else 0.0

    def count_passes(self, steps: int) -> ForwardPassCounts:
        """Return `count_forward_passes` for this run, after `steps` updates."""
        odc_fraction = self.get_odc_fraction(steps)
        return count_forward_passes(self.settings, self.model, self.teacher_models, odc_fraction)


def count_forward_passes(
    settings: TechniqueSettings,
    model: SequenceModel,
    teachers: Sequence[SequenceModel],
    odc_fraction: float,
) -> ForwardPassCounts:
    """Return `model` and each of the `teachers`, with its cost per batch in training passes.

    ODC's teacher, a copy of `model`, runs in `odc_fraction` of the updates.
    """
    teacher_passes = [(teacher, FORWARD_FRACTION) for teacher in teachers]
    return [(model, settings.student_pass_count + odc_fraction * FORWARD_FRACTION), *teacher_passes]
