"""Four positional encodings. Without one, attention is invariant to the order of its inputs.

Sinusoidal and learned encodings are added to the embeddings. Relative and rotary encodings change
self-attention instead, so that a score depends only on the distance between two tokens.
"""

from functools import lru_cache

import torch
from torch import Tensor, nn

from nmt_core.layers.attention import Memory, MultiHeadAttention

MAX_LEARNED_POSITIONS = 256  # all later positions share the last embedding
MAX_RELATIVE_POSITION = 16  # greater distances are clipped to this
_TABLE_BLOCK_LENGTH = 256  # the cached table of sinusoids grows by this many positions


def compute_sinusoids(length: int, width: int) -> Tensor:
    """Return [length, width]: the sines of position / 10000^(2i/D), then the cosines.

    The paper interleaves the two; the order of the columns makes no difference to a model.
    """
    frequencies = 10000 ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)
    angles = torch.arange(length)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=1)[:, :width]


@lru_cache(maxsize=32)
def _build_sinusoid_table(
    block_count: int, width: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    with torch.inference_mode(False):  # a search may build the table, and training then use it
        return compute_sinusoids(_TABLE_BLOCK_LENGTH * block_count, width).to(dtype).to(device)


def get_sinusoid_table(length: int, x: Tensor) -> Tensor:
    """Return a cached table of at least `length` rows, with the width, dtype and device of `x`."""
    return _build_sinusoid_table(length // _TABLE_BLOCK_LENGTH + 1, x.size(-1), x.dtype, x.device)


def _get_sinusoid_rows(x: Tensor, position_offset: int) -> Tensor:
    """Return the rows [T, D] for `x` [..., T, D], whose first position is `position_offset`."""
    end = position_offset + x.size(-2)
    return get_sinusoid_table(end, x)[position_offset:end]


class SinusoidalPositionalEmbedding(nn.Module):
    """The positional encoding of Vaswani et al. (2017, section 3.5), times `scale`.

    The paper's scale is 1. A larger one helps a model that trains only briefly.
    """

    def __init__(self, scale: float = 1.0) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, x: Tensor, position_offset: int = 0) -> Tensor:
        """Add the encoding to `x` [B, T, D], whose first position is `position_offset`."""
        return x.add(_get_sinusoid_rows(x, position_offset), alpha=self.scale)


class LearnedPositionalEmbedding(nn.Module):
    """A trained embedding of each position (Gehring et al. 2017), scaled like a token's."""

    def __init__(self, width: int, scale: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(MAX_LEARNED_POSITIONS, width) * 0.5 / width**0.5)
        self.scale = scale * width**0.5

    def forward(self, x: Tensor, position_offset: int = 0) -> Tensor:
        """Add the embeddings to `x` [B, T, D], whose first position is `position_offset`."""
        positions = torch.arange(position_offset, position_offset + x.size(1), device=x.device)
        return x + self.scale * self.weight[positions.clamp(max=MAX_LEARNED_POSITIONS - 1)]


def apply_rotary_emb(x: Tensor, position_offset: int = 0) -> Tensor:
    """Rotate each pair of columns of `x` [..., T, d] by its position times the pair's frequency.

    The first position is `position_offset`. A pair is treated as a complex number, so rotating it
    by θ is multiplying it by cos θ + i sin θ.
    """
    x_float = x.to(torch.promote_types(x.dtype, torch.float32))  # there is no complex bf16
    sin, cos = _get_sinusoid_rows(x_float, position_offset).chunk(2, dim=-1)  # each [T, d/2]
    pairs = torch.view_as_complex(x_float.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.complex(cos, sin)).flatten(-2).to(x.dtype)


class RotaryAttention(MultiHeadAttention):
    """Self-attention with rotary position embeddings (RoPE; Su et al. 2021).

    If a query is rotated by mθ and a key by nθ, their dot product depends on the positions only
    through m - n.
    """

    def project_key_value(self, x: Tensor, position_offset: int = 0) -> Memory:
        keys, values = super().project_key_value(x)
        return Memory(apply_rotary_emb(keys, position_offset), values)

    def project_query(
        self, x: Tensor, memory: Memory, mask: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        queries, mask = super().project_query(x, memory, mask)
        return apply_rotary_emb(queries, position_offset=memory.length - x.size(1)), mask


class RelativeAttention(MultiHeadAttention):
    """Shaw et al. (2018, equation 5): query i scores key j as q_i · (k_j + a_(j-i)) / √d_k.

    Their second table of embeddings, which is added to the values, gained nothing in their
    ablation and is omitted.
    """

    def __init__(self, width: int, heads: int, dropout: float = 0.0) -> None:
        super().__init__(width, heads, dropout)
        embeddings = torch.randn(2 * MAX_RELATIVE_POSITION + 1, width // heads)
        self.relative_position_embeddings = nn.Parameter(embeddings)

    def project_query(
        self, x: Tensor, memory: Memory, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        queries, _ = super().project_query(x, memory, mask)  # [B, H, T, d_k]
        key_positions = torch.arange(memory.length, device=x.device)
        distances = key_positions - key_positions[-x.size(1) :, None]  # [T, S]
        indices = distances.clamp(-MAX_RELATIVE_POSITION, MAX_RELATIVE_POSITION)
        indices = (indices + MAX_RELATIVE_POSITION).expand(*queries.shape[:2], -1, -1)
        distance_scores = queries @ self.relative_position_embeddings.T / queries.size(-1) ** 0.5
        bias = distance_scores.gather(3, indices)  # [B, H, T, S]
        if mask is not None:
            bias = bias.masked_fill(~mask, -torch.inf)
        return queries, bias
