"""Attention for a recurrent decoder, with one query per step. The classes differ in their score."""

from typing import NamedTuple

from torch import Tensor, nn

from nmt_core.errors import reject_renamed_methods
from nmt_core.layers.attention import masked_softmax


class EncoderOutput(NamedTuple):
    """An encoded batch, prepared for attention."""

    states: Tensor  # [B, S, D], the encoder's hidden states h_j, which are the values
    keys: Tensor  # [B, S, D], the part of the score that depends on h_j alone
    src_mask: Tensor  # [B, S], False on padding


class DotAttention(nn.Module):
    """score(s, h) = s · h (Luong et al. 2015, section 3.1)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.key: nn.Module = nn.Identity()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        reject_renamed_methods(cls, {"remember": "compute_proj_keys"})

    def compute_proj_keys(self, states: Tensor, src_mask: Tensor) -> EncoderOutput:
        """Project the encoder's `states` [B, S, D] to keys, once for all decoder steps."""
        return EncoderOutput(states, self.key(states), src_mask)

    def score(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Return the scores [B, K, S] of `queries` [B, K, D] against `keys` [B, S, D]."""
        return queries @ keys.mT

    def forward(self, query: Tensor, source: EncoderOutput) -> tuple[Tensor, Tensor]:
        """Return the context vector [B·K, D] for `query` [B·K, D], and its weights [B·K, S]."""
        queries = query.unflatten(0, (len(source.src_mask), -1))  # K hypotheses share one source
        weights = masked_softmax(self.score(queries, source.keys), source.src_mask[:, None])
        return (weights @ source.states).flatten(0, 1), weights.flatten(0, 1)


class GeneralAttention(DotAttention):
    """score(s, h) = s · W h (Luong et al. 2015, section 3.1)."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.key = nn.Linear(width, width, bias=False)


class AdditiveAttention(DotAttention):
    """score(s, h) = v · tanh(W s + U h) (Bahdanau et al. 2015, appendix A.1.2).

    Luong's concat score, v · tanh(W_a [s; h]), is this one with W_a = [W U].
    """

    def __init__(
        self, width: int, query_size: int | None = None, hidden_size: int | None = None
    ) -> None:
        super().__init__(width)
        hidden_size = hidden_size or width
        self.key = nn.Linear(width, hidden_size)  # U
        self.query = nn.Linear(query_size or width, hidden_size, bias=False)  # W
        self.v = nn.Parameter(self.key.weight.new_empty(hidden_size).normal_(std=hidden_size**-0.5))

    def score(self, queries: Tensor, keys: Tensor) -> Tensor:
        return (self.query(queries)[:, :, None] + keys[:, None]).tanh_() @ self.v


ATTENTION_CLASSES = {"dot": DotAttention, "general": GeneralAttention, "concat": AdditiveAttention}
