"""Transformer language models over subwords: a causal one and a masked one.

They train on the same batches as a translation model, and ignore the source.
"""

from typing import Any

import torch
from torch import Tensor, nn

from nmt_core.data.batching import TranslationBatch
from nmt_core.data.tokenizer import MASK, PAD
from nmt_core.layers.attention import causal_mask
from nmt_core.layers.output import SoftmaxHead
from nmt_core.layers.transformer import EncoderLayer
from nmt_core.models.base import SequenceModel
from nmt_core.models.transformer import (
    build_final_norm,
    build_token_embedding,
    count_transformer_flops,
)
from nmt_core.settings.models import TransformerLMSettings

MLM_PROBABILITY = 0.25  # BERT has 0.15; a short run needs more labels (Wettig et al. 2023)
MASKING_STRIDE = 7  # as a teacher, a masked LM masks every seventh token in each pass
MAX_SCORING_TOKENS = 4096  # in one forward pass of the pseudo-log-likelihood


class TransformerLM(SequenceModel):
    """A causal language model, p(y_t | y_<t), as in GPT (Radford et al. 2018)."""

    settings: TransformerLMSettings
    layers: Any  # a ModuleList of EncoderLayer
    perplexity_name = "perplexity"  # of exp(-mean `score_targets`)

    def __init__(self, settings: TransformerLMSettings, vocab_size: int) -> None:
        super().__init__()
        self.settings = settings
        self.target_embedding = build_token_embedding(settings, vocab_size)
        self.layers = nn.ModuleList(EncoderLayer(settings) for _ in range(settings.encoder_layers))
        self.norm = build_final_norm(settings)
        self.head = SoftmaxHead(vocab_size, settings.width)
        if settings.tie_embeddings:
            self.target_embedding.embed_tokens.weight = self.head.weight

    def build_attention_mask(self, tokens: Tensor) -> Tensor:
        """Return the self-attention mask for `tokens` [B, T]: here, the causal mask [T, T]."""
        return causal_mask(tokens.size(1), tokens.device)

    def compute_hidden_states(self, tokens: Tensor) -> list[Tensor]:
        """Return each layer's output [B, T, D] for the ids `tokens` [B, T]."""
        x, mask = self.target_embedding(tokens), self.build_attention_mask(tokens)
        hidden_states = []
        for layer in self.layers:
            x = layer(x, mask)
            hidden_states.append(x)
        return hidden_states

    def extract_features(self, tokens: Tensor) -> Tensor:
        """Return the output layer's input [B, T, D] for the ids `tokens` [B, T]."""
        return self.norm(self.compute_hidden_states(tokens)[-1])

    def forward(self, source: Tensor, decoder_input_ids: Tensor) -> Tensor:
        """Return the features [B, T, D] of `decoder_input_ids` [B, T]; `source` is ignored."""
        return self.extract_features(decoder_input_ids)

    def count_flops(self, vocab_size: float, source_length: float, target_length: float) -> float:
        return count_transformer_flops(self.settings, vocab_size, source_length, target_length)


def mask_tokens(batch: TranslationBatch, probability: float = MLM_PROBABILITY) -> TranslationBatch:
    """Return a batch whose labels are tokens of `batch`'s targets, selected with `probability`.

    In the input, 80% of those become <mask>, 10% become another token of the batch, and 10% stay
    (Devlin et al. 2019, section 3.1).
    """
    labels = batch.labels
    samples = torch.rand(labels.shape, device=labels.device) / probability  # selected if below 1
    random_tokens = labels[torch.randperm(batch.tokens, device=labels.device)]
    input_ids = torch.where(samples < 0.8, MASK, torch.where(samples < 0.9, random_tokens, labels))
    is_selected = samples < 1
    label_indices = batch.label_indices[is_selected]
    return TranslationBatch(
        batch.source, batch.pad_labels(input_ids), label_indices, labels[is_selected]
    )


class MaskedLM(TransformerLM):
    """A masked language model, p(y_t | y with y_t masked), as in BERT (Devlin et al. 2019)."""

    perplexity_name = "pseudo-perplexity"

    def build_attention_mask(self, tokens: Tensor) -> Tensor:
        """Return the mask [B, 1, 1, T] for `tokens` [B, T], which is False only on padding."""
        return (tokens != PAD)[:, None, None, :]

    def compute_loss(self, batch: TranslationBatch, criterion: Any) -> Tensor:
        """Return `criterion` on the masked tokens, scaled to estimate a sum over all of `batch`."""
        return criterion(self, mask_tokens(batch)) / MLM_PROBABILITY

    def compute_target_states(self, batch: TranslationBatch) -> Tensor:
        """Return a hidden state [N, D] for each label of `batch`, from a pass that masks it.

        The model would copy an unmasked token. Each pass masks one in `MASKING_STRIDE`.
        """
        tokens = batch.pad_labels(batch.labels)
        pass_indices = torch.arange(tokens.size(1), device=tokens.device) % MASKING_STRIDE
        states = []
        for pass_index in range(min(MASKING_STRIDE, tokens.size(1))):
            is_masked = pass_indices == pass_index
            features = self.extract_features(tokens.masked_fill(is_masked & (tokens != PAD), MASK))
            states.append(features * is_masked[:, None])
        return torch.stack(states).sum(dim=0).flatten(0, 1)[batch.label_indices]

    def score_targets(self, batch: TranslationBatch) -> Tensor:
        """Return log p(y_t | y with only y_t masked) [N] for the labels of `batch`.

        Their sum is the pseudo-log-likelihood (Salazar et al. 2020). It takes a pass per token.
        """
        tokens = batch.pad_labels(batch.labels)
        length = tokens.size(1)
        states = []
        for indices in batch.label_indices.split(max(1, MAX_SCORING_TOKENS // length)):
            rows, positions = indices // length, indices % length
            input_ids = tokens[rows].scatter(1, positions[:, None], MASK)  # [n, T]
            states.append(self.extract_features(input_ids)[input_ids == MASK])
        return self.head.log_prob(torch.cat(states), batch.labels)
