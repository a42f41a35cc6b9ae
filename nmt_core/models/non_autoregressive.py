"""Non-autoregressive Transformers: predict the target's length, then all its tokens at once."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nmt_core.data.batching import TranslationBatch
from nmt_core.data.tokenizer import EOS, MASK, PAD
from nmt_core.losses.cross_entropy import CrossEntropy
from nmt_core.models.transformer import (
    Transformer,
    TransformerDecoderState,
    build_absolute_positional_embedding,
)
from nmt_core.search.base import Generators, HypothesisLists
from nmt_core.search.logits_processor import LogitsProcessor, retry_blank_outputs
from nmt_core.search.mask_predict import MAX_LENGTH_OFFSET, decode_non_autoregressive
from nmt_core.settings.models import ParallelDecodingSettings
from nmt_core.settings.search import DEFAULT_MASK_PREDICT_PASSES, SearchSettings

LENGTH_LOSS_WEIGHT = 0.1  # of a sentence's length loss, relative to its mean token loss


class NonAutoregressiveTransformer(Transformer):
    """p(y | x) = p(T | x) Π p(y_t | x, T). Every length here includes the final EOS."""

    token_loss_weight = 1
    default_iterations = 1

    def __init__(self, settings: ParallelDecodingSettings, vocab_size: int) -> None:
        super().__init__(settings, vocab_size)
        self.target_embedding.positions = build_absolute_positional_embedding(settings)
        self.length_head = nn.Linear(settings.width, 2 * MAX_LENGTH_OFFSET)

    def predict_length_offset(self, state: TransformerDecoderState) -> Tensor:
        """Return log p(T - S + MAX_LENGTH_OFFSET | x), [B, 2 MAX_LENGTH_OFFSET].

        The input is the mean of the first decoder layer's cross-attention values in `state`.
        """
        src_mask = state.src_mask.mT  # [B, 1, S, 1]
        mean = (state.encoder_kv[0].values * src_mask).sum(dim=2) / src_mask.sum(dim=2)
        return self.length_head(mean.flatten(1)).log_softmax(dim=-1)

    def initialize_output_tokens(
        self, source: Tensor, lengths: Tensor, max_length: int, jitter: Tensor | float
    ) -> Tensor:
        """Return the decoder's first input [B, C, max_length] for candidate `lengths` [B, C].

        `jitter` perturbs the positions that are copied from `source` [B, S], if any are.
        """
        raise NotImplementedError

    def build_training_inputs(self, batch: TranslationBatch, target: Tensor) -> TranslationBatch:
        """Return `batch` with this model's decoder inputs and labels, for `target` [B, T]."""
        raise NotImplementedError

    def forward_decoder(self, state: TransformerDecoderState, input_ids: Tensor) -> Tensor:
        """Return the decoder's output [B·C, T, D] for `input_ids` [B·C, T], with no causal mask."""
        hidden, _ = self.decode(state, input_ids, tgt_mask=(input_ids != PAD)[:, None, None, :])
        return hidden

    def forward(self, source: Tensor, decoder_input_ids: Tensor) -> Tensor:
        """Return the decoder's output [B, T, D]. Here `decoder_input_ids` are not shifted."""
        return self.forward_decoder(self.start(source), decoder_input_ids)

    def compute_loss(self, batch: TranslationBatch, criterion: CrossEntropy) -> Tensor:
        """Return the loss of the tokens of `batch`, given the true lengths, plus that of those."""
        target = batch.pad_labels(batch.labels)  # [B, T]
        batch = self.build_training_inputs(batch, target)
        state = self.start(batch.source)
        hidden = self.forward_decoder(state, batch.decoder_input_ids)
        token_loss = self.head.compute_candidate_loss(
            criterion.select_candidates(self, batch),
            hidden.flatten(0, 1).index_select(0, batch.label_indices),
            criterion.label_smoothing,
        )

        target_lengths = (target != PAD).sum(dim=1, keepdim=True)
        offsets = target_lengths - (batch.source != PAD).sum(dim=1, keepdim=True)
        length_labels = (offsets + MAX_LENGTH_OFFSET).clamp(0, 2 * MAX_LENGTH_OFFSET - 1)
        length_log_probs = self.predict_length_offset(state).gather(1, length_labels)
        length_loss = -(target_lengths * length_log_probs).sum()
        return self.token_loss_weight * token_loss + LENGTH_LOSS_WEIGHT * length_loss

    def generate(
        self,
        source: Tensor,
        max_lengths: Sequence[int],
        processor: LogitsProcessor,
        settings: SearchSettings,
        generators: Generators = (),
    ) -> HypothesisLists:
        """Return one hypothesis for each of `settings.beam` candidate lengths, best first."""
        iterations = settings.passes or self.default_iterations

        def decode_batch(processor: LogitsProcessor) -> HypothesisLists:
            return decode_non_autoregressive(
                self, source, max_lengths, processor, settings, iterations, generators
            )

        return retry_blank_outputs(decode_batch, processor)


class NAT(NonAutoregressiveTransformer):
    """Gu et al. (2018), with their uniform copy of the source as the decoder's input."""

    def initialize_output_tokens(
        self, source: Tensor, lengths: Tensor, max_length: int, jitter: Tensor | float
    ) -> Tensor:
        """Copy source token round(t (S - 1) / (T - 1) + jitter) to each position t of T."""
        t, lengths = torch.arange(max_length, device=source.device), lengths[:, :, None]
        last_position = (source != PAD).sum(dim=1)[:, None, None] - 1
        scaled_positions = t * last_position / (lengths - 1).clamp(min=1)
        positions = (scaled_positions + jitter + 0.5).long().minimum(last_position)
        copied_tokens = source.gather(1, positions.flatten(1)).view_as(positions)
        return copied_tokens.masked_fill(t >= lengths, PAD)

    def build_training_inputs(self, batch: TranslationBatch, target: Tensor) -> TranslationBatch:
        """Return the copied source as the input, with every token of `target` as a label."""
        lengths = (target != PAD).sum(dim=1, keepdim=True)
        input_ids = self.initialize_output_tokens(batch.source, lengths, target.size(1), 0.0)[:, 0]
        return TranslationBatch(batch.source, input_ids, batch.label_indices, batch.labels)


def apply_random_mask(target: Tensor) -> Tensor:
    """Mask n tokens of each row of `target` [B, T], with n uniform from one to all of them."""
    is_maskable = (target != PAD) & (target != EOS)
    priorities = torch.rand(target.shape, device=target.device).masked_fill(~is_maskable, 2)
    fractions = torch.rand_like(priorities[:, :1])
    mask_counts = 1 + (fractions * is_maskable.sum(dim=1, keepdim=True)).long()
    return target.masked_fill(priorities.argsort().argsort() < mask_counts, MASK)


class CMLM(NonAutoregressiveTransformer):
    """The conditional masked language model (Ghazvininejad et al. 2019)."""

    token_loss_weight = 2  # on average, half of the tokens are masked and have a loss
    default_iterations = DEFAULT_MASK_PREDICT_PASSES

    def initialize_output_tokens(
        self, source: Tensor, lengths: Tensor, max_length: int, jitter: Tensor | float
    ) -> Tensor:
        """Return <mask> at every position but the last, which is EOS."""
        t, eos_position = torch.arange(max_length, device=source.device), lengths[:, :, None] - 1
        return torch.where(t < eos_position, MASK, torch.where(t == eos_position, EOS, PAD))

    def build_training_inputs(self, batch: TranslationBatch, target: Tensor) -> TranslationBatch:
        """Return the randomly masked `target` as the input, with its masked tokens as labels."""
        input_ids = apply_random_mask(target)
        label_indices = (input_ids == MASK).flatten().nonzero().flatten()
        return TranslationBatch(batch.source, input_ids, label_indices, target.take(label_indices))
