"""Presets: a model family, sized to the corpus and the budget. Sizing never measures time.

The rule, which docs/training.md explains:

1. Select the largest model for which both the corpus and the budget have enough tokens.
2. Larger budgets get larger batches and less weight decay; wider models get lower learning rates.
3. More epochs get more dropout.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from nmt_core.errors import UserError, make_unknown_name_error
from nmt_core.settings import models
from nmt_core.settings.base import to_cli_flag
from nmt_core.settings.paper_presets import PAPER_PRESETS
from nmt_core.settings.techniques import DENSE_VALIDATION_COUNT
from nmt_core.settings.training import BUDGET_FIELDS, RunSettings, merge_overrides

SettingValues = dict[str, Any]
DEFAULT_PRESET = "transformer"
# With no budget given, the smaller of these two applies.
DEFAULT_EPOCHS = 30
DEFAULT_MINUTES = 10
# The work per token outside matrix products costs as much as this many parameters.
OVERHEAD_PARAMETER_COUNT = 250_000
MAX_PARAMETERS_PER_CORPUS_TOKEN = 20
MIN_TRAINING_TOKENS_PER_PARAMETER = 2.5
MIN_ROTARY_CORPUS_TOKENS = 150_000


@dataclass(frozen=True)
class SizingInputs:
    """The properties of the corpus and the hardware that sizing depends on."""

    tokens: int  # estimated, for one side of the corpus
    unique_character_count: int
    flops: float  # the expected sustained FLOP/s
    gpu: bool


@dataclass(frozen=True)
class Preset:
    """A model family, and how to size it."""

    family: type[models.ModelSettings]
    shapes: list[SettingValues]  # the candidate widths and depths, from small to large
    count_layer_parameters: Callable[[SettingValues], int]  # of a shape, without embeddings
    defaults: SettingValues = field(default_factory=dict)  # these replace the dataclass's
    # Returns the settings that follow from the shape; see `_derive_transformer_settings`.
    derive_settings: Callable[[SettingValues, int, Mapping[str, Any]], SettingValues] | None = None
    # A family that extends a base model is sized by the preset that its --base selects.
    base_presets: Mapping[str, "Preset"] = field(default_factory=dict)

    def estimate_parameter_count(self, settings: SettingValues) -> int:
        """Estimate the parameters that each training token uses, at 6 FLOPs each."""
        # A sampled softmax uses only some rows of the output projection.
        output_parameters = settings["width"] * min(3000, settings["vocab_size"] // 2)
        return output_parameters + self.count_layer_parameters(settings)


def _count_transformer_parameters(shape: SettingValues) -> int:
    """Return the number of parameters in the attention and feed-forward matrices of `shape`."""
    width = shape["width"]
    attention = (4 * shape["encoder_layers"] + 8 * shape["decoder_layers"]) * width**2
    layer_count = shape["encoder_layers"] + shape["decoder_layers"]
    return attention + layer_count * 2 * width * shape["feed_forward"]


def _count_rnn_parameters(shape: SettingValues) -> int:
    """Return 8 width² for each layer of `shape`, and once more for attention and read-out."""
    return (shape["encoder_layers"] + shape["decoder_layers"] + 1) * 8 * shape["width"] ** 2


def _derive_transformer_settings(
    shape: SettingValues, corpus_tokens: int, overrides: Mapping[str, Any]
) -> SettingValues:
    """Return the settings that follow from the width, which `overrides` or else `shape` gives.

    Rotary positions converge faster than sinusoids, but only given enough `corpus_tokens`.
    """
    width = overrides.get("width", shape["width"])
    heads = overrides.get("heads", math.gcd(width, 4 if width < 512 else 8))
    use_rotary = (
        corpus_tokens >= MIN_ROTARY_CORPUS_TOKENS
        and width // heads % 2 == 0
        and "position_scale" not in overrides
    )
    return {
        "feed_forward": width * shape["feed_forward"] // shape["width"],
        "heads": heads,
        "positions": "rotary" if use_rotary else "sinusoidal",
    }


def _build_shapes(names: tuple[str, ...], *rows: tuple[int, ...]) -> list[SettingValues]:
    return [dict(zip(names, row, strict=True)) for row in rows]


TRANSFORMER_SHAPES = _build_shapes(
    ("width", "feed_forward", "encoder_layers", "decoder_layers"),
    (64, 128, 2, 1),
    (96, 192, 2, 1),
    (96, 192, 3, 2),
    (128, 256, 3, 2),
    (128, 512, 4, 2),
    (256, 512, 4, 2),
    (256, 1024, 6, 3),
    (512, 2048, 6, 3),
    (512, 2048, 6, 6),
)
_RNN_SHAPE_FIELDS = ("width", "encoder_layers", "decoder_layers")
SHALLOW_RNN_SHAPES = _build_shapes(
    _RNN_SHAPE_FIELDS, (128, 1, 1), (192, 1, 1), (256, 1, 1), (512, 2, 2), (1024, 2, 2)
)
DEEP_RNN_SHAPES = _build_shapes(
    _RNN_SHAPE_FIELDS, (128, 2, 2), (128, 4, 4), (256, 4, 4), (512, 4, 4)
)
_ENCODER_ONLY_SHAPES = [shape | {"decoder_layers": 0} for shape in TRANSFORMER_SHAPES]

_TRANSFORMER = Preset(
    models.TransformerSettings,
    TRANSFORMER_SHAPES,
    _count_transformer_parameters,
    {"position_scale": 2.0},
    _derive_transformer_settings,
)
_BAHDANAU = Preset(models.BahdanauSettings, SHALLOW_RNN_SHAPES, _count_rnn_parameters)
_DEEPLAU = Preset(models.DeepLAUSettings, DEEP_RNN_SHAPES, _count_rnn_parameters, {"cell": "lau"})

PARALLEL_DECODING_PRESETS = {
    "nat": replace(_TRANSFORMER, family=models.NATSettings),
    "cmlm": replace(_TRANSFORMER, family=models.CMLMSettings),
    "sat": replace(_TRANSFORMER, family=models.SATSettings),
    "recoversat": replace(_TRANSFORMER, family=models.RecoverSATSettings),
}
AUGMENTED_RNN_PRESETS = {
    settings_class.family: replace(
        _BAHDANAU, family=settings_class, base_presets={"bahdanau": _BAHDANAU, "deeplau": _DEEPLAU}
    )
    for settings_class in models.AUGMENTED_RNN_SETTINGS
}
PRESETS = {
    "transformer": _TRANSFORMER,
    "rnn-fixed": replace(_BAHDANAU, family=models.FixedContextSettings),
    "bahdanau": _BAHDANAU,
    "luong": replace(_BAHDANAU, family=models.LuongSettings, defaults={"cell": "lstm"}),
    "deeplau": _DEEPLAU,
    "apt": replace(_TRANSFORMER, family=models.APTSettings),
    **PARALLEL_DECODING_PRESETS,
    **AUGMENTED_RNN_PRESETS,
}
SUBWORD_LM_PRESETS = {
    settings_class.family: replace(_TRANSFORMER, family=settings_class, shapes=_ENCODER_ONLY_SHAPES)
    for settings_class in (models.TransformerLMSettings, models.MaskedLMSettings)
}

# The settings that presets choose; the dataclasses' defaults hold for all others.
PRESET_FIELDS = {"heads", "vocab_size", "learning_rate", "weight_decay", "warmup", "dropout"}
PRESET_FIELDS |= {"batch_tokens", "device_tokens", "softmax_sample", "positions", "ema_decay"}
PRESET_FIELDS |= {
    name for preset in PRESETS.values() for name in preset.shapes[0] | preset.defaults
}


def autosize_settings(
    preset: Preset, inputs: SizingInputs, overrides: Mapping[str, Any]
) -> SettingValues:
    """Return `overrides`, and a value for each other setting that `preset` sizes to `inputs`.

    Each value takes `overrides` and the values before it into account.
    """
    settings = preset.defaults | dict(overrides)
    vocab_size = int(round(9 * inputs.tokens**0.5 + inputs.unique_character_count + 300, -2))
    settings.setdefault("vocab_size", min(32_000, vocab_size))

    shape = _select_shape(preset, inputs, settings)
    settings = shape | settings
    if preset.derive_settings:
        settings |= preset.derive_settings(shape, inputs.tokens, overrides) | dict(overrides)

    tokens = _estimate_training_tokens(preset.estimate_parameter_count(settings), inputs, settings)
    batch_tokens = settings["batch_tokens"] = _select_batch_tokens(tokens, inputs, settings)
    settings.setdefault("device_tokens", 16_384 if inputs.gpu else 4096)
    settings.setdefault("softmax_sample", 0 if inputs.gpu else max(4096, 4 * batch_tokens))
    if "epochs" in settings:  # an estimate, which is replaced once the corpus has been encoded
        steps = math.ceil(tokens / batch_tokens)
    else:
        steps = settings.get("steps") or max(300, int(round(tokens / batch_tokens, -2)))
    if "minutes" not in settings:
        settings["steps"] = steps
    epochs = steps * batch_tokens / inputs.tokens
    return _derive_optimization_settings(settings, steps, epochs) | settings


def _select_shape(preset: Preset, inputs: SizingInputs, settings: SettingValues) -> SettingValues:
    """Return the largest shape that the corpus and the budget allow, or else the smallest."""
    for shape in reversed(preset.shapes):
        parameters = preset.estimate_parameter_count(shape | {"vocab_size": settings["vocab_size"]})
        training_tokens = _estimate_training_tokens(parameters, inputs, settings)
        if (
            parameters <= MAX_PARAMETERS_PER_CORPUS_TOKEN * inputs.tokens
            and parameters <= training_tokens / MIN_TRAINING_TOKENS_PER_PARAMETER
        ):
            return shape
    return preset.shapes[0]


def _select_batch_tokens(
    training_tokens: float, inputs: SizingInputs, settings: SettingValues
) -> int:
    """Return the batch size in `settings`, or else about the square root of `training_tokens`."""
    minimum = 4096 if inputs.gpu else 1024
    return settings.get("batch_tokens", max(minimum, 256 * round(training_tokens**0.5 / 256)))


def _estimate_training_tokens(
    parameter_count: int, inputs: SizingInputs, settings: SettingValues
) -> float:
    """Estimate the tokens that a model of `parameter_count` trains on within the budget."""
    if "steps" in settings:
        return settings["steps"] * _select_batch_tokens(settings["steps"] ** 2, inputs, settings)
    if "epochs" in settings:
        return settings["epochs"] * inputs.tokens
    pass_count = 2 if settings.get("consistency") else 1
    flops_per_token = 6 * (parameter_count + OVERHEAD_PARAMETER_COUNT) * pass_count
    tokens = 60 * settings.get("minutes", DEFAULT_MINUTES) * inputs.flops / flops_per_token
    return tokens if "minutes" in settings else min(tokens, DEFAULT_EPOCHS * inputs.tokens)


def _derive_optimization_settings(
    settings: SettingValues, steps: int, epochs: float
) -> SettingValues:
    """Return the optimizer's and regularizers' settings for a run of `steps` and `epochs`."""
    uses_muon = settings.get("optimiser", "muon") == "muon"
    min_warmup = min(30, steps // 5) if "epochs" in settings else 30
    ema_steps = min(settings.get("valid_every") or steps, steps // DENSE_VALIDATION_COUNT, 10_000)
    dropout = 0.0  # a small probability would cost as much time as a large one
    if epochs >= 4:
        dropout = min(0.3, round(0.07 * math.log2(epochs / 2.5), 2))
    return {
        "learning_rate": round(min(0.012, 0.9 / settings["width"]) / (1 if uses_muon else 3), 5),
        "weight_decay": round(min(0.2, 10 / steps**0.5), 3),
        "warmup": min(4000, max(min_warmup, steps // (50 if uses_muon else 10))),
        "ema_decay": round(1 - 1 / max(1, ema_steps), 7),
        "dropout": dropout,
    }


def get_preset(name: str) -> Preset:
    """Return the preset `name`. A paper's preset overrides the settings of the default one."""
    if name in PAPER_PRESETS:
        return PRESETS[DEFAULT_PRESET]
    if name not in PRESETS | SUBWORD_LM_PRESETS:
        raise make_unknown_name_error("preset", name, PRESETS | PAPER_PRESETS)
    return (PRESETS | SUBWORD_LM_PRESETS)[name]


def resolve_settings(name: str, inputs: SizingInputs, overrides: Mapping[str, Any]) -> RunSettings:
    """Return the user's `overrides`, completed by the preset `name` as sized to `inputs`."""
    preset = get_preset(name)
    if base_preset := preset.base_presets.get(overrides.get("base", "")):
        preset = replace(base_preset, family=preset.family)
    budgets = [
        f"{to_cli_flag(unit)} {overrides[unit]}" for unit in overrides if unit in BUDGET_FIELDS
    ]
    if len(budgets) > 1:
        raise UserError(
            f"give only one of --steps, --minutes and --epochs, not {' and '.join(budgets)}"
        )
    if name in PAPER_PRESETS:
        overrides = merge_overrides(PAPER_PRESETS[name].settings, overrides)
    settings = RunSettings.from_flat(autosize_settings(preset, inputs, overrides), preset.family)
    if unsupported_names := overrides.keys() - settings.to_flat_dict().keys():
        raise UserError(f"--preset {name} has no {to_cli_flag(min(unsupported_names))}")
    return settings
