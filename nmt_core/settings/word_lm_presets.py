"""The presets of `nmt lm`. docs/language-models.md gives their sources."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from nmt_core.errors import UserError, make_unknown_name_error
from nmt_core.files import PathLike
from nmt_core.settings.base import get_field_names, to_cli_flag
from nmt_core.settings.features import Feature
from nmt_core.settings.presets import (
    DEFAULT_EPOCHS,
    DEFAULT_MINUTES,
    SUBWORD_LM_PRESETS,
    SettingValues,
)
from nmt_core.settings.techniques import TechniqueSettings
from nmt_core.settings.training import (
    BUDGET_FIELDS,
    SETTINGS_GROUPS,
    DataSettings,
    TrainingSettings,
    load_overrides,
    merge_overrides,
)
from nmt_core.settings.word_lm import (
    CELL_SPECIFIC_FIELDS,
    BPTTSettings,
    CBOWSettings,
    NGramSettings,
    RegularizerSettings,
    SkipGramSettings,
    VocabularySettings,
    Word2VecSettings,
    WordLMSettings,
)

SUBWORD_ONLY_FIELDS = {
    "batch_tokens",
    "device_tokens",
    "checkpoint_activations",
    "compile",
    "bleu_tokenizer",
    "label_smoothing",
}
AUTOSIZED_WIDTHS = (64, 96, 128, 192, 256, 320, 384, 512, 768, 1024)


def _build_sgd_values(
    lr: float, clip: float, bptt_length: int, sum_reduction: bool = False
) -> SettingValues:
    """Return SGD's settings. With `sum_reduction`, convert from a loss summed over time steps."""
    scale = bptt_length if sum_reduction else 1
    return {
        **{"optimiser": "sgd", "schedule": "constant", "warmup": 0, "weight_decay": 0.0},
        **{"learning_rate": lr * scale, "clip": clip / scale, "window": bptt_length},
    }


def _build_zaremba_values(
    width: int, dropout: float, init_range: float, epochs: int, decay_after: int, decay_by: float
) -> SettingValues:
    return {
        **{"width": width, "layers": 2, "tie_embeddings": False, "init_range": init_range},
        **{"variational": False, "input_dropout": dropout},
        **{"dropout": dropout, "output_dropout": dropout},
        **{"columns": 20, "epochs": epochs, "decay_after": decay_after, "decay_by": decay_by},
    }


_AWD = _build_sgd_values(30, 0.25, 70) | {
    **{"width": 400, "hidden": 1150, "layers": 3, "weight_decay": 1.2e-6},
    **{"word_dropout": 0.1, "input_dropout": 0.4, "dropout": 0.25, "output_dropout": 0.4},
    **{"weight_dropout": 0.5, "ar": 2.0, "tar": 1.0, "asgd": "triggered"},
    **{"columns": 20, "variable_window": True, "epochs": 500},
}
_MOS = _AWD | {
    **{"width": 280, "hidden": 960, "top": 620, "components": 15, "component_dropout": 0.29},
    **{"dropout": 0.225, "learning_rate": 20.0, "columns": 12, "epochs": 1000},
}
_DOC = {"lower_components": 5, "component_dropout": 0.6, "balance": 0.019, "asgd_patience": 60}
LM_PAPER_PRESETS: dict[str, SettingValues] = {
    "zaremba-small": _build_sgd_values(1, 5, 20, sum_reduction=True)
    | _build_zaremba_values(200, 0.0, 0.1, 13, 4, 2.0),
    "zaremba-medium": _build_sgd_values(1, 5, 35, sum_reduction=True)
    | _build_zaremba_values(650, 0.5, 0.05, 39, 6, 1.25),
    "zaremba-large": _build_sgd_values(1, 10, 35, sum_reduction=True)
    | _build_zaremba_values(1500, 0.65, 0.04, 55, 14, 1.15),
    "awd-lstm": _AWD,
    "mos": _MOS,
    "doc": _MOS | _DOC | {"epochs": 500},
}
# These are sized to the text and the budget.
LM_AUTOSIZED_PRESETS: dict[str, SettingValues] = {
    "lstm": {},
    "elman": {"cell": "elman"},
    "rhn": {"cell": "rhn"},
    "sru": {"cell": "sru", "layers": 3},
    "transformer-xl": {"cell": "transformer-xl", "layers": 3},
    "elmo": {"bidirectional": True, "layers": 2},
}
WORD2VEC_PRESETS = {"skip-gram": SkipGramSettings, "cbow": CBOWSettings}
_WORD2VEC_VALUES = {"learning_rate": 0.02, "weight_decay": 0.0, "clip": 0.0, "optimiser": "adamw"}
_WORD2VEC_EPOCHS = 5
WORD_PRESET_CLASSES: dict[str, Any] = {  # the model settings class of each word-level preset
    **dict.fromkeys(LM_AUTOSIZED_PRESETS, WordLMSettings),
    NGramSettings.family: NGramSettings,
    **dict.fromkeys(LM_PAPER_PRESETS, WordLMSettings),
    **WORD2VEC_PRESETS,
}
LM_PRESETS = [*WORD_PRESET_CLASSES, *SUBWORD_LM_PRESETS]
LM_SETTINGS_GROUPS: tuple[Any, ...] = (
    VocabularySettings,
    NGramSettings,
    Word2VecSettings,
    WordLMSettings,
    BPTTSettings,
    RegularizerSettings,
    TrainingSettings,
)
# The settings whose default depends on the preset.
LM_PRESET_FIELDS = {
    name for values in (LM_PAPER_PRESETS | LM_AUTOSIZED_PRESETS).values() for name in values
} - BUDGET_FIELDS | {"normalise", "softmax_sample"}


@dataclass(frozen=True)
class WordLMRunSettings:
    """All settings of a word-level training run."""

    model: Any  # the settings of a word-level family
    bptt: BPTTSettings
    regularizers: RegularizerSettings
    training: TrainingSettings

    @classmethod
    def from_values(cls, preset: str, values: Mapping[str, Any]) -> Self:
        """Group and validate the flat `values` that `resolve_lm_settings` gave for `preset`."""

        def build_group(group: Any) -> Any:
            return group(**{name: values[name] for name in get_field_names(group) & values.keys()})

        model = build_group(get_word_settings_class(preset))
        regularizers = build_group(RegularizerSettings)
        if regularizers.fraternal and (not model.uses_standard_softmax or model.gate):
            raise UserError(
                f"--fraternal {regularizers.fraternal} compares logits, so it requires a standard "
                "softmax, without --components, --sigsoftmax or --gate"
            )
        return cls(model, build_group(BPTTSettings), regularizers, build_group(TrainingSettings))


def get_word_settings_class(preset: str) -> Any:
    """Return the model settings class of the word-level `preset`."""
    if preset not in WORD_PRESET_CLASSES:
        raise make_unknown_name_error("preset", preset, LM_PRESETS)
    return WORD_PRESET_CLASSES[preset]


def validate_lm_overrides(preset: str, overrides: Mapping[str, Any]) -> None:
    """Raise `UserError` if `overrides` hold a setting that the word-level `preset` lacks."""
    settings_class = get_word_settings_class(preset)
    groups = [VocabularySettings, settings_class]
    if Feature.WORD_GRADIENT_TRAINING in settings_class.features:
        groups += [BPTTSettings, TrainingSettings]
    if Feature.BPTT_LOSS in settings_class.features:
        groups.append(RegularizerSettings)
    valid_names = get_field_names(*groups) - SUBWORD_ONLY_FIELDS
    if invalid_names := overrides.keys() - valid_names:
        raise UserError(f"--preset {preset} has no {to_cli_flag(min(invalid_names))}")
    budget_flags = sorted(map(to_cli_flag, BUDGET_FIELDS & overrides.keys()))
    if len(budget_flags) > 1:
        raise UserError(
            f"give only one of --steps, --minutes and --epochs, not {' and '.join(budget_flags)}"
        )


def load_subword_lm_options(
    preset: str, config: PathLike | None, options: Mapping[str, Any]
) -> dict[str, Any]:
    """Convert the `config` file and `options` of `nmt lm train` to those of `nmt train`.

    `preset` is a subword language model. Options that are not settings are returned unchanged.
    """
    family = SUBWORD_LM_PRESETS[preset].family
    subword_groups = (DataSettings, family, TrainingSettings, TechniqueSettings)
    groups = (*SETTINGS_GROUPS, *LM_SETTINGS_GROUPS, *subword_groups)  # the last definition wins
    setting_names = get_field_names(*groups)
    settings = {name: value for name, value in options.items() if name in setting_names}
    overrides = load_overrides(config, settings, groups)
    if "layers" in overrides:
        layer_count = overrides.pop("layers")
        overrides["encoder_layers"] = settings.get("encoder_layers") or layer_count
    word_only_names = get_field_names(*LM_SETTINGS_GROUPS) - get_field_names(*subword_groups)
    if invalid_names := overrides.keys() & word_only_names:
        raise UserError(
            f"--preset {preset} has no {to_cli_flag(min(invalid_names))}, "
            "which applies only to word-level presets"
        )
    return overrides | {name: value for name, value in options.items() if name not in setting_names}


def merge_init_settings(init: WordLMSettings | None, overrides: SettingValues) -> SettingValues:
    """Return `overrides` on top of the settings of `init`, the model to fine-tune, if any.

    Fine-tuning keeps the vocabulary and the architecture, except that it may add a gate.
    """
    if init is None:
        if gate := overrides.get("gate"):
            raise UserError(f"--gate {gate} is added to a trained model, so it requires --init")
        return overrides
    if "vocab_size" in overrides:
        raise UserError(
            f"--vocab-size {overrides['vocab_size']} would change the vocabulary of --init; omit it"
        )
    for name, value in sorted(init.architecture.items()):
        is_new_gate = name == "gate" and not init.gate
        if overrides.get(name, value) != value and not is_new_gate:
            raise UserError(
                f"{to_cli_flag(name)} {overrides[name]} would change the architecture of --init, "
                f"which has {name}={value!r}; omit it"
            )
    return {"vocab_size": None} | asdict(init) | overrides


def resolve_lm_settings(
    preset: str, token_count: int, flops_per_second: float, overrides: Mapping[str, Any]
) -> SettingValues:
    """Return the flat settings of a word-level run.

    Args:
        preset: The preset that supplies the defaults.
        token_count: The number of tokens in the training text.
        flops_per_second: The estimated throughput of all devices.
        overrides: The settings that the user gave.
    """
    if Feature.WORD_GRADIENT_TRAINING not in get_word_settings_class(preset).features:
        return dict(overrides)
    values = merge_overrides((LM_PAPER_PRESETS | LM_AUTOSIZED_PRESETS).get(preset, {}), overrides)
    values.setdefault("window", BPTTSettings.window)
    max_columns = token_count // (20 * values["window"])  # at least 20 updates an epoch
    values.setdefault("columns", max(1, min(BPTTSettings.columns, max_columns)))
    batch_tokens = values["columns"] * values["window"]
    if preset in WORD2VEC_PRESETS:
        values = _WORD2VEC_VALUES | values
        if not BUDGET_FIELDS & values.keys():
            values["epochs"] = _WORD2VEC_EPOCHS
    elif preset in LM_AUTOSIZED_PRESETS:
        values = _autosize_settings(values, token_count, flops_per_second, batch_tokens)
    if "epochs" in values:
        values["steps"] = max(1, round(values["epochs"] * token_count / batch_tokens))
    if preset in LM_PAPER_PRESETS:
        values.setdefault("valid_every", max(1, token_count // batch_tokens))
    return values


def _autosize_settings(
    values: SettingValues, token_count: int, flops_per_second: float, batch_tokens: int
) -> SettingValues:
    """Complete `values` with the widest model that the text and the budget support.

    Dropout grows with the number of epochs.
    """

    def estimate_parameter_count(width: int) -> int:
        direction_count = 2 if values.get("bidirectional") else 1
        return (8 * width * values.get("layers", 1) + 3000) * width * direction_count

    def estimate_training_tokens(width: int) -> float:
        if "steps" in values:
            return values["steps"] * batch_tokens
        if "epochs" in values:
            return values["epochs"] * token_count
        total_flops = 60 * values.get("minutes", DEFAULT_MINUTES) * flops_per_second
        tokens = total_flops / (6 * estimate_parameter_count(width))
        return tokens if "minutes" in values else min(tokens, DEFAULT_EPOCHS * token_count)

    def is_trainable(width: int) -> bool:
        max_parameter_count = min(4 * token_count, estimate_training_tokens(width) / 4)
        return estimate_parameter_count(width) <= max_parameter_count

    trainable_widths = filter(is_trainable, AUTOSIZED_WIDTHS)
    width = values.get("width") or max(trainable_widths, default=AUTOSIZED_WIDTHS[0])
    epochs = estimate_training_tokens(width) / token_count
    steps = max(1, round(estimate_training_tokens(width) / batch_tokens))
    dropout = round(min(0.5, max(0.0, 0.09 * math.log2(max(epochs, 1)))), 2)
    defaults = {
        "width": width,
        "normalise": True,
        "input_dropout": dropout,
        "output_dropout": dropout,
        "dropout": dropout / 2,
        "word_dropout": dropout / 4,
        "learning_rate": round(min(0.012, 2 / width), 5),
        "warmup": min(30, steps // 5),
        "weight_decay": round(min(0.25, 16 / steps**0.5), 3),
        "softmax_sample": 0 if flops_per_second > 1e12 else 4096,
    }
    if values.get("cell", WordLMSettings.cell) in CELL_SPECIFIC_FIELDS["weight_dropout"]:
        defaults["weight_dropout"] = dropout / 2
    if not BUDGET_FIELDS & values.keys():
        defaults["steps"] = steps
    return defaults | values
