"""Semi-autoregressive Transformers: K tokens in each step, conditioned on all earlier steps."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from random import Random

import numpy as np
import torch
from torch import Tensor, nn

from nmt_core.data.batching import CollateContext, TranslationBatch
from nmt_core.data.indexed_dataset import IndexedDataset
from nmt_core.data.segments import build_inputs_and_labels, build_segments
from nmt_core.data.tokenizer import BOS, DEL, EOS, PAD
from nmt_core.layers.embedding import TokenEmbedding
from nmt_core.layers.positions import get_sinusoid_table
from nmt_core.layers.transformer import DecoderLayer
from nmt_core.models.transformer import (
    Transformer,
    TransformerDecoderState,
    build_absolute_positional_embedding,
)
from nmt_core.search.base import Generators, HypothesisLists
from nmt_core.search.logits_processor import LogitsProcessor, retry_blank_outputs
from nmt_core.search.semi_autoregressive import build_hypotheses, decode_semi_autoregressive
from nmt_core.settings.models import RecoverSATSettings, SATSettings
from nmt_core.settings.search import SearchSettings


def build_step_mask(steps: Tensor) -> Tensor:
    """Return the mask [..., T, T] with which an input attends to its own and earlier `steps`."""
    return steps[..., None, :] <= steps[..., :, None]


class SemiAutoregressiveTransformer(Transformer):
    """The base of SAT and RecoverSAT. Its search keeps the tokens as an array [steps, K]."""

    tokens_per_step: int  # K

    def decode_parallel_step(
        self, state: TransformerDecoderState, input_ids: Tensor
    ) -> tuple[Tensor, TransformerDecoderState]:
        """Decode the last step of `input_ids` [B, steps, K]; return [B, K, D] and the new state."""
        tgt_mask = (input_ids != PAD).flatten(1)[:, None, None, :]
        return self.decode(state, input_ids[:, -1], tgt_mask)

    def get_next_inputs(self, tokens: np.ndarray) -> np.ndarray:
        """Return the generated `tokens` [B, K], with PAD wherever generation has ended."""
        raise NotImplementedError

    def flatten_output(self, tokens: np.ndarray) -> list[int]:
        """Return the translation's ids, from all the generated `tokens` [steps, K]."""
        raise NotImplementedError

    def build_logit_mask(self, processor: LogitsProcessor) -> Tensor:
        """Return -inf on suppressed tokens, for the first step and for later ones: [2, K, C].

        C counts the head's active tokens. The first token is never EOS, as in training.
        """
        token_ids = self.head.active_token_ids
        is_suppressed = torch.zeros_like(self.head.bias, dtype=torch.bool)
        is_suppressed[processor.suppressed_token_ids] = True
        logit_mask = self.head.bias.new_zeros(2, self.tokens_per_step, len(token_ids))
        logit_mask.masked_fill_(is_suppressed[token_ids], -math.inf)
        logit_mask[0, 0].masked_fill_(token_ids == EOS, -math.inf)
        return logit_mask

    def generate(
        self,
        source: Tensor,
        max_lengths: Sequence[int],
        processor: LogitsProcessor,
        settings: SearchSettings,
        generators: Generators = (),
    ) -> HypothesisLists:
        """Return the one greedy hypothesis of each sentence, whatever `settings.beam` is."""

        def decode_batch(processor: LogitsProcessor) -> HypothesisLists:
            logit_mask = self.build_logit_mask(processor)
            outputs = decode_semi_autoregressive(self, source, max_lengths, logit_mask)
            return [
                build_hypotheses(self, output, max_length, settings.length_penalty)
                for output, max_length in zip(outputs, max_lengths, strict=True)
            ]

        return retry_blank_outputs(decode_batch, processor)


class SAT(SemiAutoregressiveTransformer):
    """Wang et al. (2018). The K tokens of a step are adjacent in the translation."""

    def __init__(self, settings: SATSettings, vocab_size: int) -> None:
        super().__init__(settings, vocab_size)
        self.tokens_per_step = settings.group
        self.target_embedding.positions = build_absolute_positional_embedding(settings)

    def forward(self, source: Tensor, decoder_input_ids: Tensor) -> Tensor:
        """Return the decoder's output [B, T, D], with its input shifted right by K, not by 1."""
        length, k = decoder_input_ids.size(1), self.tokens_per_step
        input_ids = nn.functional.pad(decoder_input_ids, (k - 1, 0), value=BOS)
        input_ids = input_ids[:, : k * math.ceil(length / k)]  # whole groups
        steps = torch.arange(input_ids.size(1), device=input_ids.device) // k
        hidden, _ = self.decode(self.start(source), input_ids, build_step_mask(steps))
        return hidden[:, :length]

    def get_next_inputs(self, tokens: np.ndarray) -> np.ndarray:
        return np.where((tokens == EOS).any(axis=1, keepdims=True), PAD, tokens)

    def flatten_output(self, tokens: np.ndarray) -> list[int]:
        output_ids = [*tokens.ravel().tolist(), EOS]
        return output_ids[: output_ids.index(EOS)]


def compute_segment_positions(input_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return the segment of each of `input_ids` [B, T] and its position there. BOS starts one."""
    is_start = input_ids == BOS
    indices = torch.arange(input_ids.size(1), device=input_ids.device)
    start_indices = torch.where(is_start, indices, 0).cummax(dim=1).values
    return is_start.cumsum(dim=1) - 1, indices - start_indices


class SegmentEmbedding(TokenEmbedding):
    """The sum of a token's embedding, its position in its segment and that segment's embedding."""

    def __init__(self, settings: RecoverSATSettings, vocab_size: int) -> None:
        super().__init__(vocab_size, settings.width, settings.dropout, None, settings.word_dropout)
        self.segments = nn.Embedding(settings.segments, settings.width)
        self.scale = settings.position_scale

    def forward(self, tokens: Tensor, position_offset: int = 0) -> Tensor:
        """Embed concatenated segments [B, T]; or, after `position_offset`, one step [B, K]."""
        x = super().forward(tokens)
        if position_offset:
            step = position_offset // self.segments.num_embeddings
            encoding = get_sinusoid_table(step + 1, x)[step]
            return (x + self.segments.weight).add(encoding, alpha=self.scale)
        segment_ids, positions = compute_segment_positions(tokens)
        encodings = get_sinusoid_table(x.size(1), x)[positions]
        return x + self.segments(segment_ids) + self.scale * encodings


class RecoverSAT(SemiAutoregressiveTransformer):
    """Ran et al. (2020). Each of K segments gains one token in each step.

    A segment ends with EOS, which keeps it, or with DEL, which deletes it.
    """

    settings: RecoverSATSettings
    extra_output_token_ids = (DEL,)

    def __init__(self, settings: RecoverSATSettings, vocab_size: int) -> None:
        super().__init__(settings, vocab_size)
        self.tokens_per_step = settings.segments
        self.target_embedding = SegmentEmbedding(settings, vocab_size)
        # Relative and rotary positions are meaningless across segments.
        decoder_settings = replace(settings, positions="sinusoidal")
        self.decoder = nn.ModuleList(DecoderLayer(decoder_settings) for _ in self.decoder)
        if settings.tie_embeddings:
            self.tie_embeddings()

    def forward(self, source: Tensor, decoder_input_ids: Tensor) -> Tensor:
        """Return the output [B, T, D] for the concatenated segments `decoder_input_ids` [B, T]."""
        _, steps = compute_segment_positions(decoder_input_ids)
        tgt_mask = build_step_mask(steps) & (decoder_input_ids != PAD)[:, None, :]  # [B, T, T]
        hidden, _ = self.decode(self.start(source), decoder_input_ids, tgt_mask[:, None])
        return hidden

    def collate(
        self, source: np.ndarray, target: np.ndarray, context: CollateContext
    ) -> TranslationBatch:
        """Return a batch in which each `target` is split into K segments, differently each time."""
        settings = self.settings
        p = settings.random_cuts * (1 - context.progress if settings.anneal_cuts else 1)
        position = f"{context.seed} {context.epoch} {context.pairs_seen}"
        generator = Random(position.encode() + source.tobytes())
        examples = []
        for row in target.tolist():
            tokens = row[: row.index(EOS)]
            segments = build_segments(tokens, settings.segments, p, settings.repeat_rate, generator)
            examples.append(build_inputs_and_labels(segments))
        input_ids, labels = zip(*examples, strict=True)
        rows = np.arange(len(examples))
        return TranslationBatch.from_arrays(
            source,
            IndexedDataset.from_lists(input_ids).pad_batch(rows),
            IndexedDataset.from_lists(labels).pad_batch(rows),
        )

    def build_logit_mask(self, processor: LogitsProcessor) -> Tensor:
        """Return the logit mask [2, K, C], with DEL allowed in every segment but the first."""
        logit_mask = super().build_logit_mask(processor)
        logit_mask[:, 1:].masked_fill_(self.head.active_token_ids == DEL, 0)
        return logit_mask

    def generate_segments(
        self,
        source: Tensor,
        max_length: int,
        processor: LogitsProcessor,
        forced_prefixes: Mapping[int, Sequence[int]],
    ) -> list[list[int]]:
        """Return the ids of each segment for one sentence `source` [1, S], with its EOS or DEL.

        Segment i starts with `forced_prefixes[i]`. The other arguments are those of `generate`.
        """
        logit_mask = self.build_logit_mask(processor)
        (output,) = decode_semi_autoregressive(
            self, source, [max_length], logit_mask, forced_prefixes
        )
        return [segment[segment != PAD].tolist() for segment in output.tokens.T]

    def get_next_inputs(self, tokens: np.ndarray) -> np.ndarray:
        return np.where((tokens == EOS) | (tokens == DEL), PAD, tokens)

    def flatten_output(self, tokens: np.ndarray) -> list[int]:
        kept_segments = [segment for segment in tokens.T.tolist() if DEL not in segment]
        return [token for segment in kept_segments for token in segment if token not in (EOS, PAD)]
