"""What a model family can be used for. Each family's settings class lists its features."""

from dataclasses import dataclass, fields
from enum import Enum
from typing import Any, ClassVar

from nmt_core.errors import UserError
from nmt_core.settings.base import Settings

_AUTOREGRESSIVE = "an autoregressive translation model"
_SENTENCE_LEVEL = "a sentence-level translation model"
_SINGLE_STAGE = "a translation model that trains in one stage"
_STANDARD_SOFTMAX = "an autoregressive translation model with a standard softmax"
_STANDARD_TRAINING = f"{_STANDARD_SOFTMAX} that trains in one stage"
_TRANSFORMER = "family='transformer' with a standard softmax"
_NEURAL_WORD_LM = "a neural word-level language model"
_NEURAL_WORD_MODEL = "a neural word-level model"


class Feature(Enum):
    """A use of a model: how messages and the manual name it, and what it requires."""

    # Using a trained model
    TRANSLATION = "translating", "a translation model"
    SAMPLING = "sampling (--sample, --mbr)", _AUTOREGRESSIVE
    ITERATIVE_REFINEMENT = "iterative refinement (--passes)", "a conditional masked LM"
    NOISY_PARALLEL_DECODING = "noisy parallel decoding (--noisy)", "a non-autoregressive model"
    SEGMENTS = "decoding by segment (Translator.segments)", "a RecoverSAT model"
    FORCED_SCORING = "scoring a given translation (--given)", _AUTOREGRESSIVE
    ATTENTION = (
        "word alignment (--alignments, --attention)",
        "an autoregressive, sentence-level model with attention",
    )
    ENSEMBLING = "ensembling", "an autoregressive, sentence-level translation model"
    SHARDED_OUTPUT = "translating in shards (--output; redirect with > instead)", _SENTENCE_LEVEL
    RERANKING = "generating candidates for reranking", _SENTENCE_LEVEL
    CANDIDATE_SCORING = (
        "scoring candidates (--scorers, --rescore)",
        "an autoregressive, sentence-level translation model or a subword language model",
    )
    EXPORT = "exporting to CTranslate2", _TRANSFORMER
    PERPLEXITY = "measuring perplexity", "a language model"
    TEST_TIME_ADAPTATION = (
        "test-time adaptation (--samples, --cache, --dynamic)",
        _NEURAL_WORD_LM,
    )
    LM_ENSEMBLING = "ensembling language models", "word-level language models"
    WORD_EMBEDDINGS = "looking up word embeddings (WordFolder.vector)", _NEURAL_WORD_MODEL

    # Using a trained model to train another
    SEQUENCE_TEACHER = "teaching by sequence-level distillation", _SENTENCE_LEVEL
    WORD_TEACHER = "teaching by word-level distillation (--distil word)", _STANDARD_SOFTMAX
    WEIGHT_SOURCE = "initializing a parallel student", _TRANSFORMER
    PRETRAINED_LM = (
        "serving as --source-lm or --target-lm",
        "a subword language model with tied embeddings",
    )

    # Training
    SEQUENCE_DISTILLATION = "learning from a --teacher", _SINGLE_STAGE
    WORD_DISTILLATION = "word-level distillation (--distil word)", _STANDARD_TRAINING
    CONSISTENCY = "consistency training (--consistency)", _STANDARD_TRAINING
    ONLINE_DISTILLATION = "online distillation (--odc)", _STANDARD_TRAINING
    CHECKPOINT_AVERAGING = "keeping and averaging checkpoints (--keep, --average)", _SINGLE_STAGE
    TEACHER_INITIALIZATION = (
        "starting from the teacher's weights (--inherit, --distil off)",
        "a parallel decoding model",
    )
    LM_INITIALIZATION = "pre-training (--source-lm, --target-lm)", "a Transformer or APT"
    MIXTURE_OF_SOFTMAXES = (
        "a mixture of softmaxes (--components, --sigsoftmax)",
        "an autoregressive Transformer or a recurrent model",
    )
    RIGHT_TO_LEFT = "right-to-left training (--right-to-left)", "a model that trains in one stage"
    SYNTHETIC_DATA = "training on back-translations (--synthetic)", "a sentence-level model"
    ACTIVATION_CHECKPOINTING = (
        "activation checkpointing (--checkpoint-activations)",
        "a subword model without DropConnect",
    )
    SYSTEM = "building a system (nmt system)", f"{_AUTOREGRESSIVE} that trains in one stage"

    # Training a word-level model
    WORD_GRADIENT_TRAINING = "word-level gradient descent (objective=, hooks=)", _NEURAL_WORD_MODEL
    BPTT_LOSS = "truncated BPTT and its regularizers (--ar, --tar, --frage)", _NEURAL_WORD_LM
    WORD_FINE_TUNING = "fine-tuning a word-level model (--init)", _NEURAL_WORD_LM

    def __init__(self, description: str, requirement: str) -> None:
        self.description = description
        self.requirement = requirement


@dataclass(frozen=True)
class FamilySettings(Settings):
    """The base of every model family's settings.

    `features` is an allow-list: a family can be used only for what it lists.
    """

    family: ClassVar[str]
    features: ClassVar[frozenset[Feature]] = frozenset()

    @property
    def architecture(self) -> dict[str, Any]:
        """The settings that trained weights depend on, by name."""
        specs = [spec for spec in fields(self) if spec.metadata["architectural"]]
        return {spec.name: getattr(self, spec.name) for spec in specs}

    def get_feature_conflicts(self) -> dict[Feature, str]:
        """Return the `features` that these values rule out, each with the setting responsible."""
        return {}

    def supports_feature(self, feature: Feature) -> bool:
        """Return whether a model with these settings can be used for `feature`."""
        return feature in self.features and feature not in self.get_feature_conflicts()


def require_feature(
    settings: FamilySettings | type[FamilySettings],
    feature: Feature,
    model_name: object = "the model",
) -> None:
    """Raise `UserError` unless a model supports `feature`.

    Args:
        settings: The model's settings, or its family's settings class.
        feature: What the model is about to be used for.
        model_name: How the message refers to the model, usually its path.
    """
    conflicts = {} if isinstance(settings, type) else settings.get_feature_conflicts()
    if feature in settings.features and feature not in conflicts:
        return
    cause = conflicts[feature] if feature in settings.features else "family"
    raise UserError(
        f"{feature.description} requires {feature.requirement}, "
        f"but {model_name} has {cause}={getattr(settings, cause)!r}"
    )
