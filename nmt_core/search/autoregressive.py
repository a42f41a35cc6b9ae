"""The default `generate` of a model: beam search, or sampling if the settings ask for it."""

from collections.abc import Sequence

from torch import Tensor

from nmt_core.search.base import Generators, HypothesisLists, IncrementalDecoder
from nmt_core.search.beam import beam_search
from nmt_core.search.logits_processor import LogitsProcessor
from nmt_core.search.sampling import sample_translations
from nmt_core.settings.search import SearchSettings


def decode_autoregressive(
    model: IncrementalDecoder,
    source: Tensor,
    max_lengths: Sequence[int],
    processor: LogitsProcessor,
    settings: SearchSettings,
    generators: Generators = (),
) -> HypothesisLists:
    """Return the hypotheses of each sentence. The arguments are those of a model's `generate`."""
    if settings.sampling:
        return sample_translations(model, source, max_lengths, processor, settings, generators)
    return beam_search(
        model, source, max_lengths, processor, settings.beam, settings.length_penalty
    )
