"""Token embeddings (Vaswani et al. 2017, section 3.4)."""

import math

from torch import Tensor, nn

from nmt_core.layers.dropout import Dropout


class TokenEmbedding(nn.Module):
    """Each token's embedding times √D, plus the positional encoding `positions`, if any."""

    def __init__(
        self,
        vocab_size: int,
        width: int,
        dropout: float,
        positions: nn.Module | None = None,
        word_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(vocab_size, width)
        self.positions = positions
        self.dropout = Dropout(dropout)
        self.word_dropout = Dropout(word_dropout)
        nn.init.normal_(self.embed_tokens.weight, std=0.5 / math.sqrt(width))

    def embed_scaled(self, tokens: Tensor) -> Tensor:
        """Return √D times the embeddings [..., D] of the ids `tokens`."""
        return math.sqrt(self.embed_tokens.embedding_dim) * self.embed_tokens(tokens)

    def forward(self, tokens: Tensor, position_offset: int = 0) -> Tensor:
        """Embed the ids `tokens` [B, T], whose first position is `position_offset`: [B, T, D]."""
        x = self.embed_scaled(tokens)
        if self.word_dropout.active:  # a dropped token keeps only its positional encoding
            x = x * self.word_dropout(x.new_ones(*tokens.shape, 1))
        if self.positions:
            x = self.positions(x, position_offset)
        return self.dropout(x)
