"""Scaled dot-product and multi-head attention (Vaswani et al. 2017, section 3.2)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nmt_core.errors import reject_renamed_methods
from nmt_core.layers.dropout import Dropout


class Memory(NamedTuple):
    """The keys and values that attention reads, each [B, H, S, D/H].

    Kept from one decoding step to the next, they are the key-value cache (KV cache).
    """

    keys: Tensor
    values: Tensor

    @property
    def length(self) -> int:
        """S, the number of positions."""
        return self.keys.size(2)

    def index_select(self, indices: Tensor) -> "Memory":
        """Return the batch rows `indices` [B']."""
        return Memory(self.keys.index_select(0, indices), self.values.index_select(0, indices))

    def append(self, new: "Memory") -> "Memory":
        """Return these positions followed by those of `new`."""
        keys = torch.cat([self.keys, new.keys], dim=2)
        values = torch.cat([self.values, new.values], dim=2)
        return Memory(keys, values)


def masked_softmax(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Return the softmax of `scores` over the last dimension, with 0 where `mask` is False.

    A floating-point `mask` is an attention bias, and is added to the scores.
    """
    if mask is not None and mask.is_floating_point():
        scores = scores + mask
    elif mask is not None:  # the lowest finite number, since a row of -inf would give NaN
        scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
    return scores.softmax(dim=-1)


def compute_attention_weights(queries: Tensor, keys: Tensor, mask: Tensor | None) -> Tensor:
    """Return softmax(Q Kᵀ / √d_k), from equation 1 of Vaswani et al. (2017).

    `queries` [B, H, T, d_k] and `keys` [B, H, S, d_k] give weights [B, H, T, S], whose rows sum
    to 1. `mask` broadcasts to that shape, and is True where a query may attend to a key.
    """
    d_k = queries.size(-1)
    scores = queries @ keys.mT / math.sqrt(d_k)
    return masked_softmax(scores, mask)


class MultiHeadAttention(nn.Module):
    """MultiHead(Q, K, V) = Concat(head_1, ..., head_H) W^O, with heads of width d_k = D/H.

    `project_key_value` is separate from `forward`, so that a decoder can compute keys and values
    once and cache them.
    """

    def __init__(self, width: int, heads: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads = heads
        self.q_proj = nn.Linear(width, width)
        self.kv_proj = nn.Linear(width, 2 * width)  # W^K and W^V in one matrix product
        self.out_proj = nn.Linear(width, width)
        self.dropout = Dropout(dropout)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        reject_renamed_methods(cls, {"ask": "project_query", "remember": "project_key_value"})

    def project_key_value(self, x: Tensor, position_offset: int = 0) -> Memory:
        """Return the keys and values of `x` [B, S, D], which starts at `position_offset`."""
        keys, values = self.kv_proj(x).chunk(2, dim=-1)
        return Memory(self._split_heads(keys), self._split_heads(values))

    def project_query(
        self, x: Tensor, memory: Memory, mask: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the queries [B, H, T, D/H] of `x` [B, T, D], and the mask to attend with.

        Subclasses override this to transform the queries, or to turn `mask` into a bias that
        depends on the positions in `memory`.
        """
        return self._split_heads(self.q_proj(x)), mask

    def forward(self, x: Tensor, memory: Memory, mask: Tensor | None) -> Tensor:
        """Attend from `x` [B, T, D] to the keys and values in `memory`, and return [B, T, D].

        `mask` broadcasts to [B, H, T, S], and is True where a query may attend to a key.
        """
        queries, mask = self.project_query(x, memory, mask)
        context = self._scaled_dot_product_attention(queries, memory, mask)  # [B, H, T, D/H]
        return self.out_proj(context.transpose(1, 2).flatten(2))  # concatenate the heads

    def compute_attention_weights(self, x: Tensor, memory: Memory, mask: Tensor | None) -> Tensor:
        """Return the weights [B, H, T, S] that `forward` uses for the same arguments."""
        queries, mask = self.project_query(x, memory, mask)
        return compute_attention_weights(queries, memory.keys, mask)

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)  # [B, S, D] -> [B, H, S, D/H]

    def _scaled_dot_product_attention(
        self, queries: Tensor, memory: Memory, mask: Tensor | None
    ) -> Tensor:
        """Return weights @ values, by torch's fused kernel; but a CPU trains faster without it."""
        if self.training and queries.device.type == "cpu":
            weights = compute_attention_weights(queries, memory.keys, mask)
            return self.dropout(weights) @ memory.values
        dropout_p = self.dropout.p if self.dropout.active else 0.0
        return nn.functional.scaled_dot_product_attention(
            queries, memory.keys, memory.values, mask, dropout_p
        )


def causal_mask(length: int, device: torch.device) -> Tensor:
    """Return the mask [length, length] with which position t attends to positions 0 to t."""
    return torch.ones(length, length, dtype=torch.bool, device=device).tril()
