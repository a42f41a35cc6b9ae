"""The hyperparameters of each model family, and the features that it supports."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from nmt_core.errors import UserError
from nmt_core.settings.base import setting, to_cli_flag
from nmt_core.settings.features import FamilySettings, Feature

Positions = Literal["sinusoidal", "learnt", "relative", "rotary"]
Cell = Literal["gru", "lstm", "lau"]
AttentionScore = Literal["dot", "general", "concat"]
Features = frozenset[Feature]

# These need only some search that turns each source sentence into hypotheses.
GENERATION_FEATURES = frozenset(
    {Feature.TRANSLATION, Feature.SHARDED_OUTPUT, Feature.RERANKING, Feature.SEQUENCE_TEACHER}
)
# These need p(y_t | y_<t, x).
AUTOREGRESSIVE_FEATURES = frozenset(
    {
        Feature.SAMPLING,
        Feature.FORCED_SCORING,
        Feature.ATTENTION,
        Feature.ENSEMBLING,
        Feature.CANDIDATE_SCORING,
        Feature.WORD_TEACHER,
    }
)
# These change the data or the training loop, and work with any loss.
TRAINING_FEATURES = frozenset(
    {
        Feature.SEQUENCE_DISTILLATION,
        Feature.CHECKPOINT_AVERAGING,
        Feature.RIGHT_TO_LEFT,
        Feature.SYNTHETIC_DATA,
        Feature.ACTIVATION_CHECKPOINTING,
    }
)
# These add a term to the cross-entropy that compares the logits of a standard softmax.
DISTILLATION_LOSS_FEATURES = frozenset(
    {Feature.WORD_DISTILLATION, Feature.CONSISTENCY, Feature.ONLINE_DISTILLATION}
)
STANDARD_FEATURES = (
    GENERATION_FEATURES
    | AUTOREGRESSIVE_FEATURES
    | TRAINING_FEATURES
    | DISTILLATION_LOSS_FEATURES
    | {Feature.MIXTURE_OF_SOFTMAXES, Feature.SYSTEM}
)


def dropout_setting(default: float, help: str, requires: str | None = None) -> Any:
    """Return the `setting` of a dropout probability, which lies in [0, 1)."""
    return setting(default, help, exclusive_maximum=1, architectural=False, requires=requires)


@dataclass(frozen=True, kw_only=True)
class HeadSettings(FamilySettings):
    """The output layer"""

    components: int = setting(
        0, "components of a mixture of softmaxes; 0 is one softmax", exclusive_maximum=1000
    )
    lower_components: int = setting(
        0,
        "further components, from the layer below the last (DOC)",
        exclusive_maximum=1000,
        requires="components",
    )
    sigsoftmax: bool = setting(False, "use sigsoftmax: weight each exp(z) by sigmoid(z)")
    component_dropout: float = dropout_setting(
        0.0, "dropout on each component's latent vector", requires="components"
    )
    balance: float = setting(
        0.0, "weight of the load-balancing loss", architectural=False, requires="components"
    )

    @property
    def uses_standard_softmax(self) -> bool:
        """Whether the output layer is one linear projection and one softmax."""
        return not (self.components or self.sigsoftmax)

    def get_feature_conflicts(self) -> dict[Feature, str]:
        if self.uses_standard_softmax:
            return {}
        features = {Feature.WORD_TEACHER, Feature.EXPORT, Feature.WEIGHT_SOURCE}
        cause = "components" if self.components else "sigsoftmax"
        return dict.fromkeys(features | DISTILLATION_LOSS_FEATURES, cause)


@dataclass(frozen=True)
class ModelSettings(HeadSettings):
    """Every model"""

    features: ClassVar[Features] = STANDARD_FEATURES
    is_document_level: ClassVar[bool] = False  # if so, see `DocumentContextSettings`
    requires_pretrained_lm: ClassVar[bool] = False

    width: int = setting(128, "size of the embeddings and hidden states (d_model)", minimum=2)
    encoder_layers: int = setting(3, "number of encoder layers", minimum=1, exclusive_maximum=1000)
    decoder_layers: int = setting(2, "number of decoder layers", minimum=1, exclusive_maximum=1000)
    tie_embeddings: bool = setting(True, "share the source, target and output embeddings")
    dropout: float = dropout_setting(0.1, "dropout on embeddings and on each layer's output")
    word_dropout: float = dropout_setting(0.0, "probability of zeroing an input token's embedding")

    @classmethod
    def get_settings_from_base(cls, base: "ModelSettings") -> dict[str, Any] | None:
        """Return the settings with which this family extends `base`, a model of another family.

        The result is None if the family cannot start from such a model.
        """
        return None

    @classmethod
    def get_settings_from_lm(cls, side: str, lm: "TransformerLMSettings") -> dict[str, Any]:
        """Return the settings that a pre-trained `lm` on `side`, "source" or "target", dictates.

        A family that lists `Feature.LM_INITIALIZATION` implements this.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class TransformerSettings(ModelSettings):
    """The Transformer"""

    family: ClassVar[str] = "transformer"
    features: ClassVar[Features] = STANDARD_FEATURES | {
        Feature.EXPORT,
        Feature.WEIGHT_SOURCE,
        Feature.LM_INITIALIZATION,
    }

    feed_forward: int = setting(512, "inner size of the feed-forward networks (d_ff)", minimum=1)
    heads: int = setting(4, "number of attention heads; must divide --width", minimum=1)
    activation: Literal["relu", "gelu", "swiglu"] = setting(
        "relu", "activation function of the feed-forward networks"
    )
    norm: Literal["layer", "rms"] = setting("layer", "LayerNorm or RMSNorm")
    norm_position: Literal["pre", "post"] = setting("pre", "pre-LN or post-LN")
    positions: Positions = setting("sinusoidal", "the positional encoding")
    position_scale: float = setting(
        1.0, "factor on sinusoidal or learnt positional encodings; the paper has 1"
    )
    attention_dropout: float = dropout_setting(0.0, "dropout on attention weights")
    activation_dropout: float = dropout_setting(0.0, "dropout inside the feed-forward networks")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % self.heads:
            raise UserError(f"--heads {self.heads} must divide --width {self.width}")
        head_width = self.width // self.heads
        if self.positions == "rotary" and head_width % 2:
            raise UserError(
                f"--positions rotary requires an even --width / --heads, not {head_width}"
            )

    def get_feature_conflicts(self) -> dict[Feature, str]:
        conflicts = super().get_feature_conflicts()
        if self.family != TransformerSettings.family:
            # These two copy weights into a standard Transformer, so a subclass cannot inherit them.
            conflicts |= dict.fromkeys((Feature.EXPORT, Feature.WEIGHT_SOURCE), "family")
        return conflicts

    @classmethod
    def get_settings_from_lm(cls, side: str, lm: "TransformerLMSettings") -> dict[str, Any]:
        depth_name = "encoder_layers" if side == "source" else "decoder_layers"
        return lm.layer_settings | {depth_name: lm.encoder_layers}


@dataclass(frozen=True)
class TransformerLMSettings(TransformerSettings):
    """A Transformer language model: one stack of `encoder_layers` self-attention layers."""

    family: ClassVar[str] = "transformer-lm"
    features: ClassVar[Features] = frozenset(
        {
            Feature.PERPLEXITY,
            Feature.CANDIDATE_SCORING,
            Feature.PRETRAINED_LM,
            Feature.RIGHT_TO_LEFT,
            Feature.SYNTHETIC_DATA,
            Feature.ACTIVATION_CHECKPOINTING,
        }
    )
    is_masked: ClassVar[bool] = False

    decoder_layers: int = setting(0, "a language model has no cross-attention", exclusive_maximum=1)

    @property
    def layer_settings(self) -> dict[str, Any]:
        """The settings that a model must share with this one to reuse its layers."""
        names = (
            "width",
            "feed_forward",
            "heads",
            "activation",
            "norm",
            "norm_position",
            "positions",
            "position_scale",
        )
        return {name: getattr(self, name) for name in names}

    def get_feature_conflicts(self) -> dict[Feature, str]:
        conflicts = super().get_feature_conflicts()
        if not self.tie_embeddings:
            conflicts[Feature.PRETRAINED_LM] = "tie_embeddings"
        return conflicts


@dataclass(frozen=True)
class MaskedLMSettings(TransformerLMSettings):
    family: ClassVar[str] = "masked-lm"
    is_masked: ClassVar[bool] = True


@dataclass(frozen=True)
class APTSettings(TransformerSettings):
    """APT"""

    family: ClassVar[str] = "apt"
    features: ClassVar[Features] = (STANDARD_FEATURES - {Feature.MIXTURE_OF_SOFTMAXES}) | {
        Feature.LM_INITIALIZATION
    }
    requires_pretrained_lm: ClassVar[bool] = True

    fused: int = setting(
        0, "number of fused LM layers; --source-lm sets it", exclusive_maximum=1000
    )
    fused_masked: bool = setting(True, "whether the fused LM is masked; --source-lm sets it")
    word_weight: float = setting(
        0.5, "β, the weight of distilling the --target-lm's probabilities", architectural=False
    )
    state_weight: float = setting(
        0.5, "η, the weight of distilling its hidden states", architectural=False
    )

    @classmethod
    def get_settings_from_lm(cls, side: str, lm: TransformerLMSettings) -> dict[str, Any]:
        if side == "target":
            return lm.layer_settings
        return lm.layer_settings | {"fused": lm.encoder_layers, "fused_masked": lm.is_masked}


@dataclass(frozen=True)
class ParallelDecodingSettings(TransformerSettings):
    """A Transformer that generates several tokens in one decoder pass."""

    features: ClassVar[Features] = (
        GENERATION_FEATURES | TRAINING_FEATURES | {Feature.TEACHER_INITIALIZATION}
    )


@dataclass(frozen=True)
class NATSettings(ParallelDecodingSettings):
    family: ClassVar[str] = "nat"
    features: ClassVar[Features] = ParallelDecodingSettings.features | {
        Feature.NOISY_PARALLEL_DECODING
    }


@dataclass(frozen=True)
class CMLMSettings(ParallelDecodingSettings):
    family: ClassVar[str] = "cmlm"
    features: ClassVar[Features] = NATSettings.features | {Feature.ITERATIVE_REFINEMENT}


@dataclass(frozen=True)
class SATSettings(ParallelDecodingSettings):
    """SAT"""

    family: ClassVar[str] = "sat"

    group: int = setting(
        2, "K, the number of adjacent tokens generated per step", minimum=1, exclusive_maximum=65
    )


@dataclass(frozen=True)
class RecoverSATSettings(ParallelDecodingSettings):
    """RecoverSAT"""

    family: ClassVar[str] = "recoversat"
    features: ClassVar[Features] = ParallelDecodingSettings.features | {Feature.SEGMENTS}

    segments: int = setting(
        5, "K, the number of segments generated in parallel", minimum=1, exclusive_maximum=65
    )
    random_cuts: float = setting(
        1.0, "p, the probability of splitting a target at random, not equally", architectural=False
    )
    anneal_cuts: bool = setting(True, "anneal p to 0 over the budget", architectural=False)
    repeat_rate: float = setting(
        0.5, "q, the probability of inserting a repeated segment to delete", architectural=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("random_cuts", "repeat_rate"):
            probability = getattr(self, name)
            if probability > 1:
                raise UserError(f"{to_cli_flag(name)} must be at most 1, not {probability}")


@dataclass(frozen=True)
class RecurrentSettings(ModelSettings):
    """Recurrent models"""

    cell: Cell = setting("gru", "the recurrent cell")
    residual: bool = setting(False, "residual connections, from the second layer on")
    weight_dropout: float = dropout_setting(0.0, "DropConnect on the hidden-to-hidden weights")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % 2:
            raise UserError(f"a recurrent model needs an even --width, not {self.width}")

    def get_feature_conflicts(self) -> dict[Feature, str]:
        conflicts = super().get_feature_conflicts()
        if self.weight_dropout:  # the recomputed forward pass would use the unmasked weights
            conflicts[Feature.ACTIVATION_CHECKPOINTING] = "weight_dropout"
        return conflicts


@dataclass(frozen=True)
class FixedContextSettings(RecurrentSettings):
    family: ClassVar[str] = "rnn-fixed"
    features: ClassVar[Features] = STANDARD_FEATURES - {Feature.ATTENTION}


@dataclass(frozen=True)
class BahdanauSettings(RecurrentSettings):
    family: ClassVar[str] = "bahdanau"


@dataclass(frozen=True)
class LuongSettings(RecurrentSettings):
    """Luong's model"""

    family: ClassVar[str] = "luong"

    attention_score: AttentionScore = setting("general", "the attention score function")
    input_feeding: bool = setting(True, "feed the previous attentional state into each step")


@dataclass(frozen=True)
class DeepLAUSettings(RecurrentSettings):
    family: ClassVar[str] = "deeplau"


@dataclass(frozen=True)
class AugmentedRNNSettings(RecurrentSettings):
    """Reference networks and document models"""

    features: ClassVar[Features] = frozenset(
        {Feature.MIXTURE_OF_SOFTMAXES, Feature.ACTIVATION_CHECKPOINTING}
    )

    base: Literal["bahdanau", "deeplau"] = setting("bahdanau", "the base model that is extended")
    base_share: float = setting(
        0.7,
        "fraction of the budget that trains the base model, without --init",
        minimum=0.01,
        exclusive_maximum=1,
        architectural=False,
    )

    @classmethod
    def get_settings_from_base(cls, base: ModelSettings) -> dict[str, Any] | None:
        if base.family not in (BahdanauSettings.family, DeepLAUSettings.family):
            return None
        return base.architecture | {"base": base.family}


@dataclass(frozen=True)
class RefNetSettings(AugmentedRNNSettings):
    """RefNet"""

    features: ClassVar[Features] = (
        AugmentedRNNSettings.features
        | GENERATION_FEATURES
        | AUTOREGRESSIVE_FEATURES
        | {Feature.SYNTHETIC_DATA}
    )

    anchors: int | None = setting(
        None,
        "number of anchors; else 100 for m-refnet and 30 for b-refnet",
        minimum=1,
        exclusive_maximum=10_001,
    )


@dataclass(frozen=True)
class MRefNetSettings(RefNetSettings):
    """M-RefNet"""

    family: ClassVar[str] = "m-refnet"

    fit_anchors: bool = setting(True, "fit the anchors to the source sentences, not random ones")


@dataclass(frozen=True)
class BRefNetSettings(RefNetSettings):
    """B-RefNet"""

    family: ClassVar[str] = "b-refnet"

    anchor_width: int = setting(24, "size of an anchor", minimum=1)
    guess_weight: float = setting(
        1.0, "λ, the weight of the loss on the predicted next embedding", architectural=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weight_dropout:
            raise UserError(f"b-refnet requires --weight-dropout 0, not {self.weight_dropout}")


@dataclass(frozen=True)
class DocumentContextSettings(AugmentedRNNSettings):
    """Document models"""

    features: ClassVar[Features] = AugmentedRNNSettings.features | {
        Feature.TRANSLATION,
        Feature.SAMPLING,
        Feature.FORCED_SCORING,
        Feature.WORD_TEACHER,
    }
    is_document_level: ClassVar[bool] = True  # each source row starts with the preceding sentences
    context_includes_targets: ClassVar[bool] = False

    history: int = setting(
        3, "number of preceding sentences used as context", minimum=1, exclusive_maximum=33
    )


@dataclass(frozen=True)
class CrossSentenceSettings(DocumentContextSettings):
    family: ClassVar[str] = "cs-nmt"


@dataclass(frozen=True)
class ContinuousCacheSettings(DocumentContextSettings):
    """The continuous cache"""

    family: ClassVar[str] = "cc-nmt"
    context_includes_targets: ClassVar[bool] = True

    slots: int = setting(25, "number of cache slots", minimum=1, exclusive_maximum=1001)


AUGMENTED_RNN_SETTINGS: tuple[Any, ...] = (
    MRefNetSettings,
    BRefNetSettings,
    CrossSentenceSettings,
    ContinuousCacheSettings,
)

# Each declares settings of its own, which `nmt train --help` lists under its docstring.
MODEL_SETTINGS_GROUPS = (
    ModelSettings,
    HeadSettings,
    TransformerSettings,
    SATSettings,
    RecoverSATSettings,
    APTSettings,
    RecurrentSettings,
    LuongSettings,
    AugmentedRNNSettings,
    RefNetSettings,
    MRefNetSettings,
    BRefNetSettings,
    DocumentContextSettings,
    ContinuousCacheSettings,
)
