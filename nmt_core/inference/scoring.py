"""Forced decoding: a model's log-probabilities and attention for given translations."""

from collections.abc import Callable, Iterable, Sequence
from itertools import batched, groupby
from typing import NamedTuple

import numpy as np
import torch

from nmt_core.data.batching import TranslationBatch, batch_by_size
from nmt_core.data.indexed_dataset import IndexedDataset
from nmt_core.data.tokenizer import EOS
from nmt_core.devices import wrap_oom_error
from nmt_core.models.base import SequenceModel, TranslationModel
from nmt_core.settings.features import Feature, require_feature

IdPair = tuple[list[int], list[int]]  # a source and a target, without EOS
SourceWithTargets = tuple[list[int], Sequence[list[int]]]
MAX_TARGETS_PER_SOURCE = 128  # that share one pass of the encoder
TYPICAL_LENGTH = 32  # tokens; a batch of longer sentences has fewer than `batch_size`


class Likelihood(NamedTuple):
    """A model's score of one translation."""

    log_prob: float  # log p(translation | source), in nats
    tokens: int  # the number that it is summed over, including EOS


def score_pairs(model: SequenceModel, pairs: Sequence[IdPair], batch_size: int) -> list[Likelihood]:
    """Return the sum of `model.score_targets` for each of the `pairs`, about `batch_size` at once.

    Consecutive pairs with one source, as in an n-best list, share one pass of the encoder.
    """

    def score_batch(
        batch: TranslationBatch, source_lengths: np.ndarray, target_lengths: np.ndarray
    ) -> list[Likelihood]:
        log_probs = model.score_targets(batch).cpu().double().numpy()
        by_sentence = np.split(log_probs, target_lengths.cumsum(dtype=int)[:-1])
        return [Likelihood(float(values.sum()), len(values)) for values in by_sentence]

    groups: list[SourceWithTargets] = []
    for source, same_source in groupby(pairs, key=lambda pair: pair[0]):
        targets = [target for _, target in same_source]
        groups += [(source, chunk) for chunk in batched(targets, MAX_TARGETS_PER_SOURCE)]
    return _map_batches(score_batch, model, groups, batch_size)


def score_texts(model: SequenceModel, texts: Sequence[list[int]]) -> list[Likelihood]:
    """Return the language model's log-likelihood of each of the `texts`, as ids without EOS.

    For a masked language model it is the pseudo-log-likelihood.
    """
    return score_pairs(model, [(text, text) for text in texts], batch_size=64)


def compute_attention_maps(
    model: TranslationModel, pairs: Sequence[IdPair], batch_size: int
) -> list[np.ndarray]:
    """Return the cross-attention [layers, H, T, S] of each of the `pairs`. T and S count EOS."""
    require_feature(model.settings, Feature.ATTENTION)

    def compute_batch_maps(
        batch: TranslationBatch, source_lengths: np.ndarray, target_lengths: np.ndarray
    ) -> list[np.ndarray]:
        weights = model.compute_cross_attention(batch.source, batch.decoder_input_ids).cpu().numpy()
        rows = zip(weights, source_lengths, target_lengths, strict=True)
        return [padded_map[..., :t, :s].copy() for padded_map, s, t in rows]

    groups = [(source, [target]) for source, target in pairs]
    return _map_batches(compute_batch_maps, model, groups, batch_size)


@torch.inference_mode()
def _map_batches[T](
    function: Callable[[TranslationBatch, np.ndarray, np.ndarray], Iterable[T]],
    model: SequenceModel,
    groups: Sequence[SourceWithTargets],
    batch_size: int,
) -> list[T]:
    """Return the result of `function` for each target in `groups`, in their order.

    `function` gets a batch of B sources and B·K targets, and the lengths of each. All groups in
    one batch have the same number K of targets.
    """
    target_counts = np.array([len(targets) for _, targets in groups], int)
    lengths = np.array([1 + max(map(len, [source, *targets])) for source, targets in groups], int)
    order = np.lexsort((lengths, target_counts))[::-1]
    results: dict[int, tuple[T, ...]] = {}
    for k in np.unique(target_counts).tolist():
        indices = order[target_counts[order] == k]
        for rows in batch_by_size(indices, k * lengths, TYPICAL_LENGTH * batch_size):
            sources = IndexedDataset.from_lists([[*groups[i][0], EOS] for i in rows])
            targets = IndexedDataset.from_lists([[*y, EOS] for i in rows for y in groups[i][1]])
            batch = TranslationBatch.collate(
                sources.pad_batch(np.arange(len(sources))),
                targets.pad_batch(np.arange(len(targets))),
            )
            with wrap_oom_error("--batch-size"):
                batch = batch.to(model.head.weight.device)
                outputs = function(batch, sources.lengths, targets.lengths)
            results.update(zip(rows.tolist(), batched(outputs, k), strict=True))
    return [result for index in range(len(groups)) for result in results[index]]
