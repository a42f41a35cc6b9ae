"""The Transformer's encoder and decoder layers (Vaswani et al. 2017, section 3.1)."""

import math
from collections.abc import Callable

from torch import Tensor, nn

from nmt_core.layers.attention import Memory, MultiHeadAttention
from nmt_core.layers.dropout import Dropout
from nmt_core.layers.positions import RelativeAttention, RotaryAttention
from nmt_core.settings.models import TransformerSettings


def build_norm(settings: TransformerSettings) -> nn.Module:
    """Return a LayerNorm (Ba et al. 2016) or an RMSNorm (Zhang and Sennrich 2019)."""
    norm_class = nn.RMSNorm if settings.norm == "rms" else nn.LayerNorm
    return norm_class(settings.width, eps=1e-5)


class SublayerConnection(nn.Module):
    """The residual connection, dropout and normalization around a sublayer f.

    Post-LN, as in the paper: LN(x + dropout(f(x))). Pre-LN: x + dropout(f(LN(x))).
    """

    def __init__(self, settings: TransformerSettings) -> None:
        super().__init__()
        self.norm_first = settings.norm_position == "pre"
        self.norm = build_norm(settings)
        self.dropout = Dropout(settings.dropout)

    def pre_process(self, x: Tensor) -> Tensor:
        """Return the sublayer's input, given the residual stream `x` [..., D]."""
        return self.norm(x) if self.norm_first else x

    def post_process(self, x: Tensor, sublayer_output: Tensor) -> Tensor:
        """Return the residual stream `x` [..., D] with `sublayer_output` added."""
        x = x + self.dropout(sublayer_output)
        return x if self.norm_first else self.norm(x)


def swiglu(x: Tensor) -> Tensor:
    """Return SiLU(gate) * value, for the two halves of `x` [..., 2F] (Shazeer 2020)."""
    gate, value = x.chunk(2, dim=-1)
    return nn.functional.silu(gate) * value


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": nn.functional.relu,
    "gelu": nn.functional.gelu,
    "swiglu": swiglu,
}


class FeedForward(nn.Module):
    """The position-wise feed-forward network: FFN(x) = f(x W₁ + b₁) W₂ + b₂ (equation 2).

    The paper's f is ReLU. SwiGLU has three matrices instead of two, so it gets two thirds of the
    inner size, rounded up to a multiple of 8.
    """

    def __init__(self, settings: TransformerSettings) -> None:
        super().__init__()
        is_gated = settings.activation == "swiglu"
        d_ff = 8 * math.ceil(settings.feed_forward / 12) if is_gated else settings.feed_forward
        self.fc1 = nn.Linear(settings.width, 2 * d_ff if is_gated else d_ff)
        self.activation = ACTIVATIONS[settings.activation]
        self.dropout = Dropout(settings.activation_dropout)
        self.fc2 = nn.Linear(d_ff, settings.width)

    def forward(self, x: Tensor) -> Tensor:
        """Map each position of `x` [..., D] independently to [..., D]."""
        return self.fc2(self.dropout(self.activation(self.fc1(x))))


def build_self_attention(settings: TransformerSettings) -> MultiHeadAttention:
    """Return the self-attention module for the positional encoding `settings.positions`."""
    attention_classes = {"relative": RelativeAttention, "rotary": RotaryAttention}
    attention_class = attention_classes.get(settings.positions, MultiHeadAttention)
    return attention_class(settings.width, settings.heads, settings.attention_dropout)


class EncoderLayer(nn.Module):
    """Transformer encoder layer: self-attention, then a position-wise feed-forward network.

    Each sublayer has a residual connection, and normalization as set by `norm_position`.
    """

    def __init__(self, settings: TransformerSettings) -> None:
        super().__init__()
        self.self_attention = build_self_attention(settings)
        self.self_attn_residual = SublayerConnection(settings)
        self.feed_forward = FeedForward(settings)
        self.ffn_residual = SublayerConnection(settings)

    def forward(self, x: Tensor, mask: Tensor, key_value_states: Tensor | None = None) -> Tensor:
        """Return the layer's output [B, S, D] for the hidden states `x` [B, S, D].

        `mask`, usually [B, 1, 1, S], is False on padding. Keys and values come from `x`, unless
        `key_value_states` are given, as in Transformer-XL.
        """
        hidden = self.self_attn_residual.pre_process(x)
        if key_value_states is None:
            kv = self.self_attention.project_key_value(hidden)
        else:
            key_value_states = self.self_attn_residual.pre_process(key_value_states)
            kv = self.self_attention.project_key_value(key_value_states)
        x = self.self_attn_residual.post_process(x, self.self_attention(hidden, kv, mask))

        hidden = self.ffn_residual.pre_process(x)
        return self.ffn_residual.post_process(x, self.feed_forward(hidden))


class DecoderLayer(nn.Module):
    """Transformer decoder layer: masked self-attention, cross-attention, then feed-forward."""

    def __init__(self, settings: TransformerSettings) -> None:
        super().__init__()
        self.self_attention = build_self_attention(settings)
        self.self_attn_residual = SublayerConnection(settings)
        self.cross_attention = MultiHeadAttention(
            settings.width, settings.heads, settings.attention_dropout
        )
        self.cross_attn_residual = SublayerConnection(settings)
        self.feed_forward = FeedForward(settings)
        self.ffn_residual = SublayerConnection(settings)

    def forward(
        self,
        x: Tensor,
        tgt_mask: Tensor | None,
        kv_cache: Memory | None,
        encoder_kv: Memory,
        src_mask: Tensor,
    ) -> tuple[Tensor, Memory]:
        """Return the layer's output, shaped like `x`, and the extended KV cache.

        Args:
            x: Hidden states: whole targets [B, T, D] in training, [B·K, 1, D] in search.
            tgt_mask: The causal mask [T, T] in training; None in search.
            kv_cache: The self-attention keys and values of the earlier positions, if any.
            encoder_kv: The cross-attention keys and values of the encoder's output.
            src_mask: [B, 1, 1, S], False on source padding.
        """
        hidden = self.self_attn_residual.pre_process(x)
        kv = self.self_attention.project_key_value(hidden, kv_cache.length if kv_cache else 0)
        kv_cache = kv_cache.append(kv) if kv_cache else kv
        x = self.self_attn_residual.post_process(x, self.self_attention(hidden, kv_cache, tgt_mask))

        # The K hypotheses of a sentence attend to one copy of its source, as K queries.
        hidden = self.cross_attn_residual.pre_process(x)
        hidden = hidden.view(len(src_mask), -1, x.size(-1))  # [B, T or K, D]
        context = self.cross_attention(hidden, encoder_kv, src_mask).view_as(x)
        x = self.cross_attn_residual.post_process(x, context)

        hidden = self.ffn_residual.pre_process(x)
        return self.ffn_residual.post_process(x, self.feed_forward(hidden)), kv_cache
