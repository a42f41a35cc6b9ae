"""Skip-gram and CBOW with negative sampling (Mikolov et al. 2013)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from nmt_core.data.bptt import BPTTBatch
from nmt_core.data.vocabulary import EOS_ID
from nmt_core.models.word_base import EVAL_BPTT_LENGTH, WordModel
from nmt_core.settings.word_lm import Word2VecSettings

NOISE_EXPONENT = 0.75  # negatives are sampled in proportion to count ** NOISE_EXPONENT


class SkipGram(WordModel):
    """Maximizes u · v for a word's embedding v and its context words' u, against negatives."""

    settings: Word2VecSettings
    counts: Tensor

    def __init__(self, settings: Word2VecSettings, vocab_size: int) -> None:
        super().__init__()
        self.settings = settings
        self.embed_tokens = nn.Embedding(vocab_size, settings.width)
        self.context_embedding = nn.Embedding(vocab_size, settings.width)
        nn.init.uniform_(self.embed_tokens.weight, -0.5 / settings.width, 0.5 / settings.width)
        nn.init.zeros_(self.context_embedding.weight)
        self.register_buffer("counts", torch.ones(vocab_size))

    def init_from_counts(self, token_counts: Tensor) -> None:
        self.counts.copy_(token_counts)

    def build_context_mask(self, input_ids: Tensor) -> Tensor:
        """Return [B, T, T], True where token j of `input_ids` [B, T] is in the context of token i.

        Frequent words are subsampled, and no context crosses a sentence boundary. Each token
        samples its window radius, which weights near context words more.
        """
        max_radius = self.settings.radius
        is_eos = input_ids == EOS_ID
        ratio = self.settings.subsample * self.counts.sum() / self.counts[input_ids]
        keep_mask = (torch.rand_like(ratio) < ratio.sqrt() + ratio) & ~is_eos
        positions = keep_mask.cumsum(dim=1) + is_eos.cumsum(dim=1) * max_radius
        distances = (positions[:, :, None] - positions[:, None, :]).abs()
        radii = 1 + torch.randint_like(input_ids, max_radius)[:, :, None]
        in_window = (distances > 0) & (distances <= radii)
        return in_window & keep_mask[:, :, None] & keep_mask[:, None, :]

    def compute_negative_sampling_loss(self, v: Tensor) -> Tensor:
        """Return -Σ log sigmoid(-u · v) [B, T] over sampled negatives u, for `v` [B, T, D]."""
        batch_shape = v.shape[:2]
        sample_count = batch_shape.numel() * self.settings.negatives
        negative_ids = (self.counts**NOISE_EXPONENT).multinomial(sample_count, replacement=True)
        u = self.context_embedding(negative_ids.view(*batch_shape, -1))
        return -logsigmoid(-(u * v[:, :, None]).sum(dim=3)).sum(dim=2)

    def forward(self, input_ids: Tensor) -> Tensor:
        """Return the mean loss of the (word, context word) pairs in `input_ids` [B, T].

        All pairs of one word use the same negatives.
        """
        context_mask = self.build_context_mask(input_ids)
        v = self.embed_tokens(input_ids)
        negative_losses = self.compute_negative_sampling_loss(v)[:, :, None]
        losses = negative_losses - logsigmoid(v @ self.context_embedding(input_ids).mT)
        return losses.where(context_mask, 0).sum() / context_mask.sum().clamp(min=1)

    def compute_loss(self, batch: BPTTBatch, criterion: Any) -> Tensor:
        return batch.tokens * self(batch.text)

    @torch.no_grad()
    def compute_validation_log_prob(self, text: Tensor) -> float:
        torch.manual_seed(0)  # the same contexts and negatives in every validation
        losses = [self(segment) for segment in text.split(EVAL_BPTT_LENGTH, dim=1)]
        return -float(torch.stack(losses).mean())


class CBOW(SkipGram):
    """Continuous bag of words: the mean embedding of the context predicts the word."""

    def forward(self, input_ids: Tensor) -> Tensor:
        """Return the mean loss of the tokens in `input_ids` [B, T] that have a context."""
        context_mask = self.build_context_mask(input_ids)
        x = self.embed_tokens(input_ids)
        v = context_mask.to(x.dtype) @ x / context_mask.sum(dim=2, keepdim=True).clamp(min=1)
        negative_losses = self.compute_negative_sampling_loss(v)
        losses = negative_losses - logsigmoid((v * self.context_embedding(input_ids)).sum(dim=2))
        has_context = context_mask.any(dim=2)
        return losses.where(has_context, 0).sum() / has_context.sum().clamp(min=1)
