"""The settings of a training run, and how a user's overrides are loaded and validated."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, Self

from nmt_core.errors import UserError
from nmt_core.files import PathLike, read_toml
from nmt_core.settings.base import Settings, setting, to_cli_flag, validate_field
from nmt_core.settings.features import Feature
from nmt_core.settings.models import MODEL_SETTINGS_GROUPS, ModelSettings, TransformerSettings
from nmt_core.settings.peer_options import (
    TRAINING_ARGUMENTS,
    describe_equivalents,
    make_unknown_setting_error,
)
from nmt_core.settings.techniques import TechniqueSettings

FINE_TUNE_LR_SCALE = 0.4  # the factor on the learning rate, for pre-trained weights
BUDGET_FIELDS = {"steps", "minutes", "epochs"}
Precision = Literal["auto", "fp32", "bf16", "fp16"]
Schedule = Literal["trapezoid", "linear", "cosine", "inverse-sqrt", "constant"]


@dataclass(frozen=True)
class DataSettings(Settings):
    """Data"""

    vocab_size: int = setting(
        8000,
        "size of the subword vocabulary, shared by both languages",
        minimum=1,
        exclusive_maximum=10**6,
    )
    subword_type: Literal["bpe", "unigram"] = setting("unigram", "SentencePiece's algorithm")
    max_length: int = setting(
        256,
        "maximum sentence length in tokens; longer training pairs are dropped",
        minimum=1,
        exclusive_maximum=4097,
    )
    epochs: float | None = setting(
        None, "budget in epochs: passes over the training data", minimum=1e-6
    )
    max_ratio: float = setting(9.0, "maximum length ratio of a training pair", minimum=1)
    right_to_left: bool = setting(False, "train a right-to-left (R2L) model, on reversed targets")
    tag: bool = setting(True, "tagged back-translation: prefix each --synthetic source with <BT>")
    upsample: int | None = setting(
        None, "copies of each authentic pair (default: enough to balance --synthetic)", minimum=1
    )


@dataclass(frozen=True)
class TrainingSettings(Settings):
    """Training"""

    steps: int | None = setting(None, "budget in updates (optimizer steps)", minimum=1)
    minutes: float | None = setting(
        None, "budget in wall-clock time of the whole command", minimum=0.001
    )
    seed: int = setting(1, "random seed of initialization, batch order and dropout")
    batch_tokens: int = setting(
        1024, "batch size: tokens per update, with padding, over all devices", minimum=1
    )
    device_tokens: int = setting(
        4096, "micro-batch size: maximum tokens per forward pass; gradients accumulate", minimum=1
    )
    checkpoint_activations: bool = setting(
        False, "activation (gradient) checkpointing: recompute layers to save memory"
    )
    optimiser: Literal["muon", "adamw", "sgd"] = setting(
        "muon", "the optimizer; muon uses AdamW for embeddings, biases and norms"
    )
    learning_rate: float = setting(0.006, "peak learning rate (lr)", minimum=1e-12)
    schedule: Schedule = setting(
        "trapezoid", "learning rate schedule after the warm-up; trapezoid is warmup-stable-decay"
    )
    warmup: int = setting(40, "number of learning rate warm-up updates")
    weight_decay: float = setting(0.1, "decoupled weight decay of matrices and embeddings")
    label_smoothing: float = setting(
        0.1, "label smoothing: probability mass spread over the vocabulary", exclusive_maximum=1
    )
    softmax_sample: int = setting(
        0, "sampled softmax: corpus tokens to sample; 0 is the full softmax"
    )
    clip: float = setting(1.0, "gradient clipping: maximum gradient norm; 0 disables it")
    precision: Precision = setting(
        "auto", "mixed precision; auto is bf16 or else fp16 on CUDA, otherwise fp32"
    )
    compile: bool = setting(False, "use torch.compile; it takes a minute or more to start")
    valid_every: int | None = setting(
        None, "updates between validations (default: 5 validations a run)", minimum=1
    )
    patience: int | None = setting(
        None, "early stopping: stop after this many validations below the best", minimum=1
    )
    bleu_tokenizer: str | None = setting(
        None, "sacreBLEU's tokenizer (default: by the target language)"
    )
    checkpoint_every: int | None = setting(
        None, "updates between checkpoints (default: every 20 seconds)", minimum=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps and self.minutes:
            raise UserError(f"give --steps {self.steps} or --minutes {self.minutes}, not both")


@dataclass(frozen=True)
class RunSettings:
    """All settings of a run. Names are unique across the groups, so users give a flat list."""

    data: DataSettings
    model: ModelSettings
    training: TrainingSettings
    techniques: TechniqueSettings

    @classmethod
    def from_flat(cls, values: Mapping[str, Any], family: type = TransformerSettings) -> Self:
        """Build the groups from `values` by name. `family` is the model's settings class."""

        def build_group(group: Any) -> Any:
            names = [spec.name for spec in fields(group) if spec.name in values]
            return group(**{name: values[name] for name in names})

        return cls(
            data=build_group(DataSettings),
            model=build_group(family),
            training=build_group(TrainingSettings),
            techniques=build_group(TechniqueSettings),
        )

    def list_required_features(self, has_teachers: bool) -> list[Feature]:
        """Return the features that the model needs for this run, which `has_teachers` or not."""
        techniques = self.techniques
        is_required = {
            Feature.MIXTURE_OF_SOFTMAXES: not self.model.uses_standard_softmax,
            Feature.RIGHT_TO_LEFT: self.data.right_to_left,
            Feature.ACTIVATION_CHECKPOINTING: self.training.checkpoint_activations,
            Feature.WORD_DISTILLATION: techniques.distil == "word",
            Feature.SEQUENCE_DISTILLATION: has_teachers,
            Feature.CONSISTENCY: techniques.consistency > 0,
            Feature.ONLINE_DISTILLATION: techniques.odc != "off",
            Feature.CHECKPOINT_AVERAGING: bool(techniques.keep) or techniques.average != "off",
            Feature.TEACHER_INITIALIZATION: (
                techniques.distil == "off" or "inherit" in techniques.non_default_fields
            ),
        }
        return [feature for feature, required in is_required.items() if required]

    def to_flat_dict(self) -> dict[str, Any]:
        """Return the settings of all groups, by name."""
        return {name: value for group in asdict(self).values() for name, value in group.items()}


SETTINGS_GROUPS: list[Any] = [
    DataSettings,
    *MODEL_SETTINGS_GROUPS,
    TrainingSettings,
    TechniqueSettings,
]


def load_overrides(
    config: PathLike | None, options: Mapping[str, Any], groups: Iterable[Any] = SETTINGS_GROUPS
) -> dict[str, Any]:
    """Return the settings that the user gave, validated, by name.

    Args:
        config: A TOML file of settings, or None.
        options: Settings that override the file's. A value of None means not given.
        groups: The settings classes that declare the valid names.
    """
    argument_names = []
    if groups is SETTINGS_GROUPS:
        argument_names = [option.name for option in TRAINING_ARGUMENTS]
    overrides = {name: value for name, value in options.items() if value is not None}
    _validate_overrides(overrides, groups, argument_names)
    if config is None:
        return overrides
    file_settings = read_toml(config)
    try:
        _validate_overrides(file_settings, groups, argument_names)
    except UserError as error:
        raise UserError(f"{config}: {error}") from error
    return merge_overrides(file_settings, overrides)


def merge_overrides(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base | overrides`, in which a budget in any unit replaces the budget of `base`."""
    if overrides.keys() & BUDGET_FIELDS:
        base = {name: value for name, value in base.items() if name not in BUDGET_FIELDS}
    return {**base, **overrides}


def _validate_overrides(
    overrides: Mapping[str, Any], groups: Iterable[Any], argument_names: Collection[str]
) -> None:
    """Raise `UserError` unless `overrides` are valid fields of `groups`.

    `argument_names` are the command's options that are not settings, for the error to suggest.
    """
    specs = {spec.name: spec for group in groups for spec in fields(group)}
    for name, value in overrides.items():
        if isinstance(value, dict):
            raise UserError(f"settings are one flat list; remove the heading [{name}]")
        if name in specs:
            validate_field(specs[name], value)
        elif equivalent := describe_equivalents(name, argument_names, _format_argument):
            raise UserError(f"unknown setting {name!r}; use {equivalent}")
        else:
            raise make_unknown_setting_error(name, specs)


def _format_argument(name: str) -> str:
    return f"the flag {to_cli_flag(name)} or the Python argument {name!r}"
