"""The settings of word-level models, which treat their text as one stream of tokens."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from nmt_core.errors import UserError
from nmt_core.settings.base import Settings, setting, to_cli_flag
from nmt_core.settings.features import FamilySettings, Feature
from nmt_core.settings.models import Features, HeadSettings, dropout_setting

Cell = Literal["lstm", "elman", "rhn", "sru", "transformer-xl"]
CELL_SPECIFIC_FIELDS = {  # the cells to which a setting applies
    "weight_dropout": ("lstm", "elman"),
    "state_dropout": ("lstm", "rhn"),
    "depth": ("rhn",),
    "heads": ("transformer-xl",),
    "feed_forward": ("transformer-xl",),
    "memory": ("transformer-xl",),
}


@dataclass(frozen=True)
class VocabularySettings(Settings):
    """Vocabulary"""

    vocab_size: int = setting(
        30_000, "maximum vocabulary size; other words are <unk>", minimum=3, exclusive_maximum=10**6
    )


@dataclass(frozen=True)
class NGramSettings(FamilySettings):
    """Kneser-Ney"""

    family: ClassVar[str] = "kneser-ney"
    features: ClassVar[Features] = frozenset({Feature.PERPLEXITY, Feature.LM_ENSEMBLING})

    order: int = setting(5, "n-gram order", minimum=1, exclusive_maximum=11)


@dataclass(frozen=True)
class Word2VecSettings(FamilySettings):
    """Word embeddings (word2vec)"""

    features: ClassVar[Features] = frozenset(
        {Feature.WORD_EMBEDDINGS, Feature.WORD_GRADIENT_TRAINING}
    )

    width: int = setting(100, "embedding size", minimum=2)
    radius: int = setting(5, "maximum distance of a context word", minimum=1, exclusive_maximum=33)
    negatives: int = setting(
        5, "negative samples for each context word", minimum=1, exclusive_maximum=100
    )
    subsample: float = setting(1e-3, "frequency above which words are subsampled", minimum=1e-9)


@dataclass(frozen=True)
class SkipGramSettings(Word2VecSettings):
    """Skip-gram: a word predicts its context."""

    family: ClassVar[str] = "skip-gram"


@dataclass(frozen=True)
class CBOWSettings(Word2VecSettings):
    """Continuous bag of words: the context predicts the word."""

    family: ClassVar[str] = "cbow"


@dataclass(frozen=True)
class WordLMSettings(HeadSettings):
    """Neural language model"""

    family: ClassVar[str] = "word-model"
    features: ClassVar[Features] = frozenset(
        {
            Feature.PERPLEXITY,
            Feature.LM_ENSEMBLING,
            Feature.TEST_TIME_ADAPTATION,
            Feature.WORD_EMBEDDINGS,
            Feature.WORD_GRADIENT_TRAINING,
            Feature.BPTT_LOSS,
            Feature.WORD_FINE_TUNING,
        }
    )

    cell: Cell = setting("lstm", "layer type")
    width: int = setting(256, "embedding size", minimum=2)
    layers: int = setting(1, "number of layers", minimum=1, exclusive_maximum=1000)
    hidden: int | None = setting(None, "hidden size of inner layers; else --width", minimum=1)
    top: int | None = setting(
        None, "hidden size of the last layer, with --components", minimum=1, requires="components"
    )
    depth: int = setting(4, "recurrence depth of an RHN", minimum=1, exclusive_maximum=100)
    heads: int = setting(4, "number of attention heads", minimum=1)
    feed_forward: int | None = setting(None, "feed-forward size; else 4 times --width", minimum=1)
    memory: int = setting(64, "Transformer-XL memory length, in tokens", exclusive_maximum=4097)
    bidirectional: bool = setting(False, "add a backward language model, as in ELMo")
    tie_embeddings: bool = setting(True, "tie the input and output embeddings")
    normalise: bool = setting(False, "scale embeddings by √width, and end with a LayerNorm")
    init_range: float | None = setting(
        None, "initialize every weight uniformly within ± this", minimum=1e-6
    )
    gate: int = setting(0, "embedding size of an input-to-output gate, added to --init")
    variational: bool = setting(
        True, "variational dropout: one mask for all time steps", architectural=False
    )
    word_dropout: float = dropout_setting(0.0, "embedding dropout, on whole word types")
    input_dropout: float = dropout_setting(0.0, "dropout on the embeddings")
    dropout: float = dropout_setting(0.0, "dropout between layers")
    output_dropout: float = dropout_setting(0.0, "dropout on the last layer's output")
    state_dropout: float = dropout_setting(0.0, "dropout on the recurrent state; slows an LSTM")
    weight_dropout: float = dropout_setting(0.0, "DropConnect on the hidden-to-hidden weights")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, cells in CELL_SPECIFIC_FIELDS.items():
            if self.cell not in cells and getattr(self, name) != getattr(type(self), name):
                raise UserError(
                    f"{to_cli_flag(name)} {getattr(self, name)} requires --cell "
                    f"{' or '.join(cells)}, not {self.cell}"
                )
        requires_equal_sizes = self.cell == "transformer-xl" or self.bidirectional
        if requires_equal_sizes and set(self.layer_sizes) != {self.width}:
            raise UserError(
                "with --cell transformer-xl or --bidirectional, --hidden and --top must equal "
                f"--width {self.width}, but the layer sizes are {self.layer_sizes[1:]}"
            )
        if self.gate and (self.bidirectional or not self.uses_standard_softmax):
            raise UserError(
                f"--gate {self.gate} requires a unidirectional model with a standard softmax, "
                "without --bidirectional, --components or --sigsoftmax"
            )

    @property
    def layer_sizes(self) -> list[int]:
        """The size of the embeddings, and then of each layer's output."""
        inner_sizes = [self.hidden or self.width] * (self.layers - 1)
        return [self.width, *inner_sizes, self.top or self.width]


@dataclass(frozen=True)
class BPTTSettings(Settings):
    """Truncated backpropagation through time (BPTT)"""

    epochs: float | None = setting(None, "budget in passes over the training text", minimum=1e-6)
    columns: int = setting(32, "batch size: the number of parallel streams", minimum=1)
    window: int = setting(48, "BPTT length, in tokens", minimum=1, exclusive_maximum=4097)
    variable_window: bool = setting(
        False, "sample each BPTT length, and scale the learning rate by it"
    )
    decay_after: int = setting(0, "epochs before the learning rate starts to decay")
    decay_by: float = setting(1.0, "divisor of the learning rate in each later epoch", minimum=1)


@dataclass(frozen=True)
class RegularizerSettings(Settings):
    """Regularization"""

    ar: float = setting(0.0, "α, the weight of activation regularization")
    tar: float = setting(0.0, "β, the weight of temporal activation regularization")
    fraternal: float = setting(0.0, "κ, the weight of fraternal dropout's penalty")
    frage: float = setting(0.0, "λ, the weight of FRAGE's adversarial frequency loss")
    asgd: Literal["off", "triggered", "now"] = setting("off", "when averaged SGD starts")
    asgd_patience: int = setting(
        5, "NT-ASGD's non-monotone interval (nonmono), in validations", minimum=1
    )


@dataclass(frozen=True)
class EvaluationSettings(Settings):
    """Test-time adaptation"""

    samples: int = setting(0, "number of Monte Carlo dropout passes", exclusive_maximum=10_001)
    cache: int = setting(0, "size of the neural cache, in tokens", exclusive_maximum=100_001)
    cache_share: float = setting(
        0.1, "λ, the cache's interpolation weight", exclusive_maximum=1, requires="cache"
    )
    cache_sharpness: float = setting(0.02, "θ, the cache's inverse temperature", requires="cache")
    dynamic: bool = setting(False, "dynamic evaluation: train on the text once it is scored")
    dynamic_rate: float = setting(0.03, "η, its learning rate", requires="dynamic")
    dynamic_decay: float = setting(
        0.005, "λ, its decay towards the trained weights", exclusive_maximum=1, requires="dynamic"
    )
    dynamic_window: int = setting(
        20, "tokens between its updates", minimum=1, exclusive_maximum=4097, requires="dynamic"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.samples and (self.cache or self.dynamic):
            raise UserError(
                f"--samples {self.samples} cannot be combined with --cache or --dynamic"
            )

    @property
    def uses_adaptation(self) -> bool:
        """Whether any method other than static evaluation is enabled."""
        return bool(self.samples or self.cache or self.dynamic)
