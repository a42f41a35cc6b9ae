"""ALiBi (Press et al. 2022): no positional encoding, but a bias that grows with distance."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

import nmt_core
from nmt_core.layers.attention import Memory, MultiHeadAttention
from nmt_core.models.transformer import Transformer
from nmt_core.settings.base import setting
from nmt_core.settings.models import TransformerSettings


@dataclass(frozen=True)
class AlibiSettings(TransformerSettings):
    """ALiBi"""

    family: ClassVar[str] = "alibi"

    slope: float = setting(1.0, "the first head's penalty on a score, per token of distance")


class AlibiAttention(MultiHeadAttention):
    def __init__(self, settings: AlibiSettings) -> None:
        super().__init__(settings.width, settings.heads, settings.attention_dropout)
        self.slope = settings.slope

    def project_query(
        self, x: Tensor, memory: Memory, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the queries, and the mask as a bias [H, T, S] to add to the scores."""
        queries, _ = super().project_query(x, memory, mask)
        key_positions = torch.arange(memory.length, device=x.device)
        query_positions = key_positions[-x.size(1) :]  # in a search, only the last position
        offset = query_positions[:, None] - key_positions
        distance = offset.where(offset >= 0, -2 * offset)  # so an encoder can tell left from right
        slopes = self.slope * 0.5 ** torch.arange(self.heads, device=x.device)
        bias = (-slopes[:, None, None] * distance).to(queries.dtype)
        return queries, bias if mask is None else bias.where(mask, -torch.inf)


class AlibiTransformer(Transformer):
    def __init__(self, settings: AlibiSettings, vocab_size: int) -> None:
        super().__init__(settings, vocab_size)
        self.source_embedding.positions = self.target_embedding.positions = None
        for layer in (*self.encoder, *self.decoder):
            layer.self_attention = AlibiAttention(settings)


nmt_core.register(AlibiSettings, AlibiTransformer)
