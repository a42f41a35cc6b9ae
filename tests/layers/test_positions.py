import math

import pytest
import torch
from torch.testing import assert_close

from nmt_core.layers.embedding import TokenEmbedding
from nmt_core.layers.positions import (
    MAX_RELATIVE_POSITION,
    LearnedPositionalEmbedding,
    RelativeAttention,
    RotaryAttention,
    SinusoidalPositionalEmbedding,
    apply_rotary_emb,
    compute_sinusoids,
)


def test_sinusoids_by_hand():
    expected = [math.sin(3), math.sin(0.03), math.cos(3), math.cos(0.03)]
    assert compute_sinusoids(4, 4)[3].tolist() == pytest.approx(expected)
    embedding = TokenEmbedding(5, 4, 0.0, SinusoidalPositionalEmbedding(3))
    embedded = embedding(torch.tensor([[2]]), position_offset=700)[0, 0]
    assert_close(
        embedded, 2 * embedding.embed_tokens.weight[2] + 3 * compute_sinusoids(701, 4)[700].float()
    )


def test_learned_positions_past_the_table_use_its_last_row():
    positions = LearnedPositionalEmbedding(4)
    assert_close(positions(torch.zeros(1, 3, 4), 254)[0], 2 * positions.weight[[254, 255, 255]])


def test_rotation_by_hand():
    rotated = apply_rotary_emb(torch.tensor([[1.0, 0, 0, 2]]), position_offset=3)[0].tolist()
    expected = [math.cos(3), math.sin(3), -2 * math.sin(0.03), 2 * math.cos(0.03)]
    assert rotated == pytest.approx(expected)


@pytest.mark.parametrize("attention_class", [RotaryAttention, RelativeAttention])
def test_attention_depends_only_on_relative_positions(attention_class):
    torch.manual_seed(0)
    attention, x = attention_class(8, 2).double(), torch.randn(1, 9, 8).double()
    shifted_output = attention(x, attention.project_key_value(x), torch.arange(9)[None] >= 4)[:, 4:]
    assert_close(shifted_output, attention(x[:, 4:], attention.project_key_value(x[:, 4:]), None))


def test_relative_attention_against_the_equation_as_a_loop():
    torch.manual_seed(0)
    attention, x = RelativeAttention(4, 1).double(), torch.randn(1, 20, 4).double()
    memory, queries = attention.project_key_value(x), attention.q_proj(x)[0]

    def compute_score(i, j):
        a = attention.relative_position_embeddings[
            MAX_RELATIVE_POSITION + max(-MAX_RELATIVE_POSITION, min(MAX_RELATIVE_POSITION, j - i))
        ]
        return (queries[i] @ (memory.keys[0, 0, j] + a)).item() / 2

    scores = [[compute_score(i, j) for j in range(20)] for i in range(20)]
    expected = torch.tensor(scores, dtype=torch.float64).softmax(dim=1)
    assert_close(attention.compute_attention_weights(x, memory, None)[0, 0], expected)
    assert_close(attention(x, memory, None)[0], attention.out_proj(expected @ memory.values[0, 0]))
