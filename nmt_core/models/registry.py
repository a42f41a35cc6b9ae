"""The registry of model families, over subwords or words, built-in or from plug-ins."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from nmt_core.errors import UserError
from nmt_core.models.apt import APT
from nmt_core.models.bahdanau import Bahdanau
from nmt_core.models.deeplau import DeepLAU
from nmt_core.models.document_rnn import ContinuousCacheNMT, CrossSentenceNMT
from nmt_core.models.fixed_context import FixedContext
from nmt_core.models.kneser_ney import KneserNey
from nmt_core.models.luong import Luong
from nmt_core.models.non_autoregressive import CMLM, NAT
from nmt_core.models.refnet import BRefNet, MRefNet
from nmt_core.models.semi_autoregressive import SAT, RecoverSAT
from nmt_core.models.transformer import Transformer
from nmt_core.models.transformer_lm import MaskedLM, TransformerLM
from nmt_core.models.word2vec import CBOW, SkipGram
from nmt_core.models.word_model import WordLanguageModel
from nmt_core.settings import models as model_settings
from nmt_core.settings import word_lm as word_settings
from nmt_core.settings.base import get_declared_fields, get_field_names, to_cli_flag
from nmt_core.settings.features import FamilySettings
from nmt_core.settings.presets import PRESETS
from nmt_core.settings.training import SETTINGS_GROUPS


class ModelFamily(NamedTuple):
    """A family's settings class, and the function that builds its model."""

    settings_class: Any
    build_model: Callable[[Any, int], Any]  # (settings, vocab_size) -> model


_BUILT_IN_FAMILIES = (
    ModelFamily(model_settings.TransformerSettings, Transformer),
    ModelFamily(model_settings.FixedContextSettings, FixedContext),
    ModelFamily(model_settings.BahdanauSettings, Bahdanau),
    ModelFamily(model_settings.LuongSettings, Luong),
    ModelFamily(model_settings.DeepLAUSettings, DeepLAU),
    ModelFamily(model_settings.APTSettings, APT),
    ModelFamily(model_settings.MRefNetSettings, MRefNet.from_settings),
    ModelFamily(model_settings.BRefNetSettings, BRefNet.from_settings),
    ModelFamily(model_settings.CrossSentenceSettings, CrossSentenceNMT.from_settings),
    ModelFamily(model_settings.ContinuousCacheSettings, ContinuousCacheNMT.from_settings),
    ModelFamily(model_settings.NATSettings, NAT),
    ModelFamily(model_settings.CMLMSettings, CMLM),
    ModelFamily(model_settings.SATSettings, SAT),
    ModelFamily(model_settings.RecoverSATSettings, RecoverSAT),
    ModelFamily(model_settings.TransformerLMSettings, TransformerLM),
    ModelFamily(model_settings.MaskedLMSettings, MaskedLM),
    ModelFamily(word_settings.WordLMSettings, WordLanguageModel),
    ModelFamily(word_settings.SkipGramSettings, SkipGram),
    ModelFamily(word_settings.CBOWSettings, CBOW),
    ModelFamily(word_settings.NGramSettings, KneserNey),
)
FAMILIES = {family.settings_class.family: family for family in _BUILT_IN_FAMILIES}
_BUILT_IN_NAMES = frozenset(FAMILIES)
_BUILT_IN_FIELDS = get_field_names(*SETTINGS_GROUPS)


def get_model_family(name: str) -> ModelFamily:
    """Return the registered family `name`."""
    if name not in FAMILIES:
        raise UserError(f"unknown model family {name!r}; import its plug-in, or set NMT_PLUGINS")
    return FAMILIES[name]


def build_model(settings: FamilySettings, vocab_size: int) -> Any:
    """Return an untrained model with these `settings`, over `vocab_size` tokens."""
    return get_model_family(settings.family).build_model(settings, vocab_size)


def register(settings: Any, model: Callable[[Any, int], Any]) -> None:
    """Make `settings.family` a preset that trains, saves, loads and translates like any other.

    Registering a name again replaces it.

    Args:
        settings: A subclass of a translation family's settings class, from which the new family
            inherits its sizes, its training recipe and, unless it overrides them, its `features`.
        model: Builds the network as `model(settings, vocab_size)`; usually its class.
    """
    base_classes = [cls for cls in settings.__mro__[1:] if getattr(cls, "family", "") in PRESETS]
    if not base_classes or settings.family in _BUILT_IN_NAMES:
        raise UserError(
            f"{settings.__name__} must subclass a family's settings, and set a new `family` name"
        )
    for spec in get_declared_fields(settings):
        if spec.name in _BUILT_IN_FIELDS:
            raise UserError(f"{to_cli_flag(spec.name)} is already a setting; choose another name")
    other_groups = [g for g in SETTINGS_GROUPS if vars(g).get("family") != settings.family]
    SETTINGS_GROUPS[:] = [*other_groups, settings]
    PRESETS[settings.family] = replace(PRESETS[base_classes[0].family], family=settings)
    FAMILIES[settings.family] = ModelFamily(settings, model)
