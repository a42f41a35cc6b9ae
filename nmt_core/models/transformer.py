"""The Transformer (Vaswani et al. 2017)."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nmt_core.data.tokenizer import PAD
from nmt_core.layers.attention import Memory, causal_mask
from nmt_core.layers.embedding import TokenEmbedding
from nmt_core.layers.mixture_of_softmaxes import build_head
from nmt_core.layers.positions import (
    MAX_RELATIVE_POSITION,
    LearnedPositionalEmbedding,
    SinusoidalPositionalEmbedding,
)
from nmt_core.layers.transformer import DecoderLayer, EncoderLayer, build_norm
from nmt_core.models.base import TranslationModel
from nmt_core.settings.models import TransformerSettings


class TransformerDecoderState(NamedTuple):
    """The state of incremental decoding. Each list has one entry for each decoder layer."""

    src_mask: Tensor  # [B, 1, 1, S], False on source padding
    encoder_kv: list[Memory]  # [B, H, S, D/H], the keys and values of cross-attention
    kv_cache: list[Memory | None]  # [B·K, H, length, D/H], those of self-attention
    length: int = 0  # target positions decoded so far
    beam_size: int = 1
    head: Callable[[Tensor], Tensor] | None = None  # the shortlist head, built by the first step


def build_positional_embedding(settings: TransformerSettings) -> nn.Module | None:
    """Return the encoding that is added to the embeddings; None if self-attention has it."""
    if settings.positions == "learnt":
        return LearnedPositionalEmbedding(settings.width, settings.position_scale)
    if settings.positions == "sinusoidal":
        return SinusoidalPositionalEmbedding(settings.position_scale)
    return None


def build_absolute_positional_embedding(settings: TransformerSettings) -> nn.Module:
    """Return an additive encoding, since distances alone cannot distinguish identical inputs."""
    encoding = build_positional_embedding(settings)
    return encoding or SinusoidalPositionalEmbedding(settings.position_scale)


def build_token_embedding(settings: TransformerSettings, vocab_size: int) -> TokenEmbedding:
    """Return the embedding of `vocab_size` tokens, with its positional encoding and dropout."""
    positions = build_positional_embedding(settings)
    return TokenEmbedding(
        vocab_size, settings.width, settings.dropout, positions, settings.word_dropout
    )


def build_final_norm(settings: TransformerSettings) -> nn.Module:
    """Return the normalization after a stack's last layer. Post-LN layers already end in one."""
    return build_norm(settings) if settings.norm_position == "pre" else nn.Identity()


def count_transformer_flops(
    settings: TransformerSettings, vocab_size: float, source_length: float, target_length: float
) -> float:
    """Return `SequenceModel.count_flops` for a Transformer with these `settings`."""
    d, d_ff, s, t = settings.width, settings.feed_forward, source_length, target_length
    encoder_layer = s * (8 * d * d + 4 * d * d_ff) + 4 * s * s * d
    decoder_layer = t * (12 * d * d + 4 * d * d_ff) + 4 * t * t * d
    decoder_layer += 4 * s * d * d + 4 * s * t * d  # the keys, values and scores of cross-attention
    if settings.positions == "relative":
        encoder_layer += 2 * s * d * (2 * MAX_RELATIVE_POSITION + 1)
        decoder_layer += 2 * t * d * (2 * MAX_RELATIVE_POSITION + 1)
    layers = settings.encoder_layers * encoder_layer + settings.decoder_layers * decoder_layer
    return layers + 2 * t * d * vocab_size


class Transformer(TranslationModel):
    """An encoder and a decoder, each a stack of attention layers."""

    settings: TransformerSettings
    encoder: Any  # a ModuleList of EncoderLayer
    decoder: Any  # a ModuleList of DecoderLayer

    def __init__(self, settings: TransformerSettings, vocab_size: int) -> None:
        super().__init__()
        self.settings = settings
        self.source_embedding = build_token_embedding(settings, vocab_size)
        self.target_embedding = build_token_embedding(settings, vocab_size)
        self.encoder = nn.ModuleList(EncoderLayer(settings) for _ in range(settings.encoder_layers))
        self.decoder = nn.ModuleList(DecoderLayer(settings) for _ in range(settings.decoder_layers))
        self.encoder_norm = build_final_norm(settings)
        self.decoder_norm = build_final_norm(settings)
        self.head = build_head(settings, vocab_size, settings.width)
        if settings.tie_embeddings:
            self.tie_embeddings()

    def forward(self, source: Tensor, decoder_input_ids: Tensor) -> Tensor:
        """Return the decoder's output [B, T, D] for the ids `source` [B, S] and inputs [B, T]."""
        tgt_mask = causal_mask(decoder_input_ids.size(1), decoder_input_ids.device)
        hidden, _ = self.decode(self.start(source), decoder_input_ids, tgt_mask)
        return hidden

    def encode(self, source: Tensor, src_mask: Tensor) -> Tensor:
        """Return the encoder's output [B, S, D]. `src_mask` [B, 1, 1, S] is False on padding."""
        x = self.source_embedding(source)  # [B, S, D]
        for layer in self.encoder:
            x = layer(x, src_mask)
        return self.encoder_norm(x)

    def start(self, source: Tensor) -> TransformerDecoderState:
        """Encode `source` [B, S], and project the result to each layer's keys and values."""
        src_mask = (source != PAD)[:, None, None, :]
        encoder_output = self.encode(source, src_mask)
        encoder_kv = [
            layer.cross_attention.project_key_value(encoder_output) for layer in self.decoder
        ]
        return TransformerDecoderState(src_mask, encoder_kv, kv_cache=[None] * len(self.decoder))

    def decode(
        self, state: TransformerDecoderState, tokens: Tensor, tgt_mask: Tensor | None
    ) -> tuple[Tensor, TransformerDecoderState]:
        """Run the decoder on `tokens` [B, T], which follow those in the KV cache of `state`.

        `tgt_mask` is the self-attention mask. Returns the output [B, T, D] and the new state.
        """
        x = self.target_embedding(tokens, state.length)
        kv_cache = []
        for layer, past_kv, encoder_kv in zip(
            self.decoder, state.kv_cache, state.encoder_kv, strict=True
        ):
            layer_input = x
            x, kv = layer(layer_input, tgt_mask, past_kv, encoder_kv, state.src_mask)
            kv_cache.append(kv)
        hidden = self.head.select_input(self.decoder_norm(x), layer_input)
        return hidden, state._replace(kv_cache=kv_cache, length=state.length + x.size(1))

    def step(
        self, state: TransformerDecoderState, tokens: Tensor
    ) -> tuple[Tensor, TransformerDecoderState]:
        """Decode one position: `tokens` [B, K] give log-probabilities [B, K, V] and a new state."""
        hidden, state = self.decode(state, tokens.reshape(-1, 1), tgt_mask=None)  # [B·K, 1, D]
        head = state.head or self.head.build_shortlist_head()
        return head(hidden.view(*tokens.shape, -1)), state._replace(head=head)

    def reorder(
        self, state: TransformerDecoderState, batch_indices: Tensor, beam_indices: Tensor
    ) -> TransformerDecoderState:
        """Keep the KV cache of hypotheses `beam_indices` [B', K'] of sentences `batch_indices`."""
        batch_size = len(state.src_mask)
        if state.beam_size == 1 and beam_indices.shape == (batch_size, 1):  # greedy: no change
            return state
        rows = (batch_indices[:, None] * state.beam_size + beam_indices).flatten()
        kv_cache = [None if kv is None else kv.index_select(rows) for kv in state.kv_cache]
        if len(batch_indices) < batch_size:
            encoder_kv = [kv.index_select(batch_indices) for kv in state.encoder_kv]
            state = state._replace(src_mask=state.src_mask[batch_indices], encoder_kv=encoder_kv)
        return state._replace(kv_cache=kv_cache, beam_size=beam_indices.size(1))

    def compute_cross_attention(self, source: Tensor, decoder_input_ids: Tensor) -> Tensor:
        """Return the cross-attention weights [B, layers, H, T, S] of a forward pass."""
        layer_weights: list[Tensor] = []

        def record_weights(attention: Any, inputs: tuple[Any, ...]) -> None:
            layer_weights.append(attention.compute_attention_weights(*inputs))

        handles = [
            layer.cross_attention.register_forward_pre_hook(record_weights)
            for layer in self.decoder
        ]
        try:
            self(source, decoder_input_ids)
        finally:
            for handle in handles:
                handle.remove()
        return torch.stack(layer_weights, dim=1)

    def count_flops(self, vocab_size: float, source_length: float, target_length: float) -> float:
        return count_transformer_flops(self.settings, vocab_size, source_length, target_length)

    @torch.no_grad()
    def load_pretrained_lms(self, lms: Mapping[str, Any]) -> None:
        """Initialize the encoder from `lms["source"]`, and the decoder from `lms["target"]`.

        Cross-attention has no counterpart in a language model, and keeps its random weights.
        """
        stacks = {
            "source": (self.source_embedding, self.encoder, self.encoder_norm),
            "target": (self.target_embedding, self.decoder, self.decoder_norm),
        }
        for side, lm in lms.items():
            embedding, layers, norm = stacks[side]
            for layer, lm_layer in zip(layers, lm.layers, strict=True):
                for name, lm_sublayer in lm_layer.named_children():
                    layer.get_submodule(name).load_state_dict(lm_sublayer.state_dict())
            norm.load_state_dict(lm.norm.state_dict())
            if embedding.positions:
                embedding.positions.load_state_dict(lm.target_embedding.positions.state_dict())

            token_ids = lm.head.active_token_ids  # the language model has trained only these
            lm_embeddings = lm.head.weight[token_ids].to(self.head.weight.device)
            embedding.embed_tokens.weight[token_ids] = lm_embeddings
            if side == "target":
                self.head.weight[token_ids] = lm_embeddings
