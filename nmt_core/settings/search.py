"""The settings of decoding: beam search, sampling and parallel decoding."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from nmt_core.errors import UserError
from nmt_core.settings.base import Settings, setting
from nmt_core.settings.features import FamilySettings, Feature, require_feature
from nmt_core.settings.peer_options import make_unknown_setting_error

MAX_LINE_CHARACTERS = 100_000  # in a line to translate
MAX_SCORED_TOKENS = 1000  # in a line that is scored or aligned
LARGE_BEAM_SIZE = 10  # above this, the batch size shrinks in proportion
MAX_NBEST = 1000
DEFAULT_MASK_PREDICT_PASSES = 4
MBR_EPSILON = 0.02  # Freitag et al. 2023


@dataclass(frozen=True)
class SearchSettings(Settings):
    """Decoding"""

    beam: int = setting(
        5,
        "beam size: hypotheses kept at each step; 1 is greedy search",
        minimum=1,
        exclusive_maximum=1001,
    )
    length_penalty: float = setting(
        1.0, "length penalty α: the score is log-probability / length^α", exclusive_maximum=10
    )
    batch_size: int = setting(64, "sentences per batch", minimum=1)
    max_output_ratio: float = setting(
        3.0,
        "maximum output length: this many tokens per source token, plus 10",
        exclusive_maximum=100,
    )
    split_sentences: bool = setting(
        True, "split each line into sentences, and translate them separately"
    )
    sample: bool = setting(
        False, "ancestral sampling instead of beam search; the next five imply it"
    )
    temperature: float | None = setting(
        None, "sampling temperature, which divides the logits", minimum=0.001
    )
    top_k: int | None = setting(None, "top-k sampling: the k most probable tokens", minimum=1)
    top_p: float | None = setting(
        None, "nucleus sampling: the fewest tokens with this total probability", minimum=1e-9
    )
    epsilon: float | None = setting(
        None, "epsilon sampling: tokens with at least this probability", exclusive_maximum=1
    )
    mbr: int | None = setting(
        None, "minimum Bayes risk (MBR) decoding over N samples", minimum=2, exclusive_maximum=1001
    )
    seed: int = setting(1, "random seed of sampling")
    passes: int | None = setting(
        None,
        f"mask-predict iterations of a CMLM (default: {DEFAULT_MASK_PREDICT_PASSES})",
        minimum=1,
        exclusive_maximum=1001,
    )
    noisy: bool = setting(
        False, "noisy parallel decoding: a NAT or CMLM samples --beam target lengths"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_p is not None and self.top_p > 1:
            raise UserError(f"--top-p must be at most 1, not {self.top_p}")

    @property
    def sampling(self) -> bool:
        """Whether translations are sampled, by `sample` or a setting that implies it."""
        sampling_values = (self.temperature, self.top_k, self.top_p, self.epsilon, self.mbr)
        return self.sample or any(value is not None for value in sampling_values)

    def validate_for_family(self, model: FamilySettings, model_name: str = "the model") -> None:
        """Raise `UserError` if a model with the settings `model` would ignore one of these."""
        if self.passes:
            require_feature(model, Feature.ITERATIVE_REFINEMENT, model_name)
        if self.noisy:
            require_feature(model, Feature.NOISY_PARALLEL_DECODING, model_name)
        if self.sampling:
            require_feature(model, Feature.SAMPLING, model_name)

    def with_beam_size(self, beam: int) -> "SearchSettings":
        """Return a copy with `beam`. A large one shrinks the batch, to keep memory constant."""
        batch_size = self.batch_size * max(self.beam, LARGE_BEAM_SIZE) // max(beam, LARGE_BEAM_SIZE)
        return replace(self, beam=beam, batch_size=min(self.batch_size, max(2, batch_size)))

    def get_max_output_length(self, source_length: int) -> int:
        """Return the maximum number of output tokens for a source of `source_length` tokens."""
        return int(self.max_output_ratio * source_length) + 10


def build_search_settings(options: Mapping[str, Any], nbest: int = 1) -> SearchSettings:
    """Validate the user's `options`, and return settings with a beam of at least `nbest`.

    When sampling, `beam` in the result is the number of samples for each sentence.
    """
    known_names = [spec.name for spec in fields(SearchSettings)]
    for name in options:
        if name not in known_names:
            raise make_unknown_setting_error(name, known_names, "search setting")
    if not 1 <= nbest <= MAX_NBEST:
        raise UserError(f"--nbest must be from 1 to {MAX_NBEST}, not {nbest}")
    settings = SearchSettings(**options)
    if settings.sampling and options.get("beam", 1) > 1:
        raise UserError(
            f"sampling has no --beam, but got {settings.beam}; --nbest N samples N translations"
        )
    if settings.mbr and not replace(settings, mbr=None).sampling:
        settings = replace(settings, epsilon=MBR_EPSILON)
    hypothesis_count = (settings.mbr or 1) if settings.sampling else settings.beam
    beam = max(nbest, hypothesis_count)
    if "batch_size" in options:
        return replace(settings, beam=beam)
    return replace(settings, beam=1).with_beam_size(beam)
