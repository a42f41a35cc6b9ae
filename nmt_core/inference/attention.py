"""The cross-attention of whole lines, labelled with tokens and word alignments."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from nmt_core.data.tokenizer import EOS
from nmt_core.inference.alignment import (
    Link,
    extract_alignments,
    link_copied_words,
    map_tokens_to_words,
)
from nmt_core.inference.input_lines import InputLine
from nmt_core.inference.scoring import IdPair, compute_attention_maps
from nmt_core.models.base import TranslationModel
from nmt_core.models.serialization import TextConfig

ATTENTION_READ_AHEAD_BATCHES = 4  # fewer than for translating, because the weights are large


@dataclass(frozen=True)
class AttentionResult:
    """The weights with which each target token of a line attends to each source token."""

    source: list[str]  # S tokens, with an EOS after each sentence
    target: list[str]  # T tokens, likewise
    weights: np.ndarray  # [layers, H, T, S]
    translation: str
    links: list[Link]  # for each word of the translation, the source word most attended to


def iter_attention_results(
    model: TranslationModel,
    text: TextConfig,
    lines: Sequence[InputLine],
    pairs_by_line: Sequence[Sequence[IdPair]],
    batch_size: int,
) -> Iterator[AttentionResult]:
    """Yield the attention of `model` for each of the `lines`.

    Args:
        model: The model whose cross-attention is computed.
        text: Its tokenizer, languages and direction.
        lines: The normalized sources, with their translations.
        pairs_by_line: For each line, the ids of its sentences in reading order; none if the line
            is blank or copied.
        batch_size: The approximate number of sentences in one forward pass.
    """
    all_pairs = [pair for pairs in pairs_by_line for pair in pairs]
    maps = _iter_maps_in_reading_order(model, text, all_pairs, batch_size)
    for line, pairs in zip(lines, pairs_by_line, strict=True):
        weights = build_block_diagonal(list(islice(maps, len(pairs))))
        source_ids = [token for ids, _ in pairs for token in (*ids, EOS)]
        target_ids = [token for _, ids in pairs for token in (*ids, EOS)]
        source_tokens = text.tokenizer.convert_ids_to_tokens(source_ids)
        target_tokens = text.tokenizer.convert_ids_to_tokens(target_ids)
        if pairs:
            source_membership = map_tokens_to_words(source_tokens, line.source, text.src_lang)
            target_membership = map_tokens_to_words(target_tokens, line.translation, text.tgt_lang)
            links = extract_alignments(weights, source_membership, target_membership)
        else:
            links = link_copied_words(line.translation, text.src_lang, text.tgt_lang)
        yield AttentionResult(source_tokens, target_tokens, weights, line.translation, links)


def build_block_diagonal(maps: Sequence[np.ndarray]) -> np.ndarray:
    """Return the weights [layers, H, T, S] of a line, with its sentences' `maps` as blocks."""
    if not maps:
        return np.zeros((1, 1, 0, 0), np.float32)
    block_ends = np.cumsum([block.shape[2:] for block in maps], axis=0)
    weights = np.zeros((*maps[0].shape[:2], *block_ends[-1]), maps[0].dtype)
    for block, (target_end, source_end) in zip(maps, block_ends, strict=True):
        target_start = target_end - block.shape[2]
        source_start = source_end - block.shape[3]
        weights[..., target_start:target_end, source_start:source_end] = block
    return weights


def _iter_maps_in_reading_order(
    model: TranslationModel, text: TextConfig, pairs: Sequence[IdPair], batch_size: int
) -> Iterator[np.ndarray]:
    """Yield the weights [layers, H, T, S] of each pair, in reading order and with EOS last."""
    model_pairs = [(text.apply_direction(x), text.apply_direction(y)) for x, y in pairs]
    maps = compute_attention_maps(model, model_pairs, batch_size)
    for (source_ids, target_ids), weights in zip(pairs, maps, strict=True):
        source_order = text.apply_direction(list(range(len(source_ids))))
        target_order = text.apply_direction(list(range(len(target_ids))))
        yield weights[..., [*target_order, -1], :][..., [*source_order, -1]]
