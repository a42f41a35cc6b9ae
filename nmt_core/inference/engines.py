"""Engines run a search over many sentences: they batch them and keep the hardware busy."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from nmt_core.data.batching import batch_by_size
from nmt_core.data.indexed_dataset import IndexedDataset
from nmt_core.data.tokenizer import EOS
from nmt_core.devices import wrap_oom_error
from nmt_core.inference.ensemble import Ensemble
from nmt_core.models.base import TranslationModel
from nmt_core.models.serialization import TextConfig
from nmt_core.search.base import HypothesisLists
from nmt_core.search.logits_processor import LogitsProcessor
from nmt_core.settings.features import Feature, require_feature
from nmt_core.settings.search import SearchSettings

TYPICAL_SOURCE_LENGTH = 64  # tokens; a batch of longer sentences has fewer than `batch_size`


class SourceSentence(NamedTuple):
    """One sentence to translate. Its line number and index seed its random search."""

    ids: list[int]  # without EOS
    line: int = 0
    sentence_index: int = 0  # within the line
    context_ids: Sequence[int] = ()  # the preceding sentences, for a document model


class Engine(Protocol):
    """Anything that turns source ids into hypotheses."""

    def translate_batch(
        self, sentences: Sequence[SourceSentence], settings: SearchSettings
    ) -> HypothesisLists:
        """Return the hypotheses of each of the `sentences`, best first."""


class TorchEngine:
    """Calls a model's `generate` on batches of sentences of similar length.

    `model_names` says how errors refer to the model, or to each member of an ensemble.
    """

    def __init__(
        self, model: TranslationModel | Ensemble, text: TextConfig, model_names: Sequence[str] = ()
    ) -> None:
        self.model = model
        self.members: list[TranslationModel] = (
            list(model.members) if isinstance(model, Ensemble) else [model]
        )
        self.model_names = model_names or ["the model"] * len(self.members)
        self.device = next(model.parameters()).device
        self.apply_direction = text.apply_direction
        tokenizer = text.tokenizer
        self.processor = LogitsProcessor(
            len(tokenizer),
            tokenizer.suppressed_token_ids,
            tokenizer.whitespace_token_ids,
            text.right_to_left,
        )

    def require_feature(self, feature: Feature) -> None:
        """Raise `UserError`, naming the model, unless every member supports `feature`."""
        for member, name in zip(self.members, self.model_names, strict=True):
            require_feature(member.settings, feature, name)

    def translate_batch(
        self, sentences: Sequence[SourceSentence], settings: SearchSettings
    ) -> HypothesisLists:
        """Return the hypotheses of each of the `sentences`, best first, in reading order."""
        for member, name in zip(self.members, self.model_names, strict=True):
            settings.validate_for_family(member.settings, name)
        sources = IndexedDataset.from_lists(
            [
                [*sentence.context_ids, *self.apply_direction(sentence.ids), EOS]
                for sentence in sentences
            ]
        )
        order = np.argsort(sources.lengths, kind="stable")[::-1]
        lengths = np.maximum(sources.lengths, TYPICAL_SOURCE_LENGTH)
        batches = batch_by_size(order, lengths, TYPICAL_SOURCE_LENGTH * settings.batch_size)

        def search_batch(rows: np.ndarray) -> HypothesisLists:
            source = torch.from_numpy(sources.pad_batch(rows)).to(self.device)
            batch = [sentences[row] for row in rows]
            max_lengths = [settings.get_max_output_length(len(sentence.ids)) for sentence in batch]
            generators = []
            if settings.sampling or settings.noisy:
                seeds = [
                    [settings.seed, sentence.line, sentence.sentence_index] for sentence in batch
                ]
                generators = [np.random.default_rng(seed) for seed in seeds]
            with wrap_oom_error("--batch-size or --beam"):
                return self.model.generate(
                    source, max_lengths, self.processor, settings, generators
                )

        batch_results = map_in_threads(search_batch, batches, self.device)
        sorted_results = [
            [h._replace(tokens=self.apply_direction(h.tokens)) for h in hypotheses]
            for batch_result in batch_results
            for hypotheses in batch_result
        ]
        return [sorted_results[index] for index in np.argsort(order)]

    def generate_segments(
        self, ids: list[int], forced_prefixes: Mapping[int, list[int]], settings: SearchSettings
    ) -> list[list[int]]:
        """Return the segments of the source `ids`, for a model with `Feature.SEGMENTS`.

        Segment i starts with `forced_prefixes[i]`, and `settings` limit the output's length.
        """
        model: Any = self.model
        source = torch.tensor([[*self.apply_direction(ids), EOS]], device=self.device)
        max_length = settings.get_max_output_length(len(ids))
        return model.generate_segments(source, max_length, self.processor, forced_prefixes)


def map_in_threads[T, R](
    function: Callable[[T], R], items: Sequence[T], device: torch.device
) -> list[R]:
    """Return `function` of each of the `items`; if `device` is a CPU, two at a time.

    A decoding step is too small to parallelize well over cores, so each of two threads gets half
    of them. More threads would only wait for Python's global interpreter lock.
    """
    thread_count = torch.get_num_threads()
    if device.type != "cpu" or min(thread_count, len(items)) < 2:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(2, initializer=torch.set_num_threads, initargs=(thread_count // 2,))
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)
