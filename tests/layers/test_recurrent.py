import math

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

from nmt_core.layers.recurrent import LAUCell, RecurrentEncoder, RNNEncoderLayer, StackedRNNCell
from nmt_core.layers.recurrent_attention import AdditiveAttention, DotAttention, GeneralAttention
from nmt_core.settings.models import LuongSettings

SRC_MASK = torch.tensor([[True] * 5, [True] * 3 + [False] * 2])
each_cell = pytest.mark.parametrize(("cell", "torch_class"), [("gru", nn.GRU), ("lstm", nn.LSTM)])


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(2, 5, 6)


@each_cell
def test_bidirectional_layer_matches_torch_on_a_packed_batch(x, cell, torch_class):
    module, reference = (
        RNNEncoderLayer(cell, 6, "bidirectional"),
        torch_class(6, 3, batch_first=True, bidirectional=True),
    )
    reverse_weights = {
        f"{name}_reverse": value for name, value in module.rnns[1].state_dict().items()
    }
    reference.load_state_dict(module.rnns[0].state_dict() | reverse_weights)
    expected, _ = pad_packed_sequence(reference(pack_padded_sequence(x, [5, 3], True))[0], True)
    assert_close(module(x, SRC_MASK)[SRC_MASK], expected[SRC_MASK])


@each_cell
def test_stacked_cell_matches_torch(x, cell, torch_class):
    module = StackedRNNCell(LuongSettings(width=4, decoder_layers=3, cell=cell, dropout=0.0), 6)
    reference = torch_class(6, 4, 3, batch_first=True)
    reference.load_state_dict(
        {
            f"{k}_l{i}": v
            for i, cell in enumerate(module.cells)
            for k, v in cell.state_dict().items()
        }
    )
    states = [torch.zeros(2, module.state_size)] * 3
    for u, expected in zip(x.unbind(1), reference(x)[0].unbind(1), strict=True):
        output, states = module(u, states)
        assert_close(output, expected)


def test_residual_connections_start_at_the_second_layer(x):
    settings = LuongSettings(width=6, decoder_layers=2, residual=True, dropout=0.0)
    encoder, decoder = (
        RecurrentEncoder(settings, ["bidirectional", "forward"]),
        StackedRNNCell(settings, 6),
    )
    first = encoder.layers[0](x, SRC_MASK)
    assert_close(encoder(x, SRC_MASK), first + encoder.layers[1](first, SRC_MASK))
    output, states = decoder(x[:, 0], [x[:, 1], x[:, 2]])
    assert_close(output, sum(states))


def test_lau_by_hand():
    cell = LAUCell(1, 1)
    weights = {"input_proj.weight": [0.1, 0.2, 0.3, 0.4, 0.5], "hidden_proj.weight": [1, -1, 2, 3]}
    weights = {name: torch.tensor(column)[:, None] for name, column in weights.items()}
    cell.load_state_dict(weights | {"input_proj.bias": torch.zeros(5)})
    r, z, g = (1 / (1 + math.exp(-a)) for a in (0.2 + 0.5, 0.4 - 0.5, 0.6 + 1))  # u = 2, h = 0.5
    candidate = math.tanh((1 - r) * 0.8 + r * 1.5)
    expected = ((1 - z) * 0.5 + z * candidate) * (1 - g) + g * 1.0
    assert cell(torch.tensor([[2.0]]), torch.tensor([[0.5]])).item() == pytest.approx(expected)


@torch.no_grad()
def test_lau_with_saturated_gates(x):
    cell, u, h = LAUCell(6, 6), x[:, 0], x[:, 1]
    cell.input_proj.bias[12:18] = 1e4  # g = 1
    assert_close(cell(u, h), cell.input_proj(u)[:, 24:])
    cell.input_proj.bias[6:18] = -1e4  # z = g = 0
    assert_close(cell(u, h), h)


def apply_attention(attention, x):
    return attention(x[:, 0].cos(), attention.compute_proj_keys(x, SRC_MASK))


def test_dot_is_unscaled_and_is_general_with_the_identity(x):
    general = GeneralAttention(6)
    nn.init.eye_(general.key.weight)
    context, weights = apply_attention(DotAttention(6), x)
    assert_close((context, weights), apply_attention(general, x))
    assert_close(weights[1, :3], (x[1, :3] @ x[1, 0].cos()).softmax(dim=0))


def test_additive_is_concat(x):
    additive = AdditiveAttention(6)
    concatenated = torch.cat([x[0, :1].cos().expand(5, 6), x[0]], dim=1)  # [s; h_j]
    w_a = torch.cat([additive.query.weight, additive.key.weight], dim=1)
    scores = (concatenated @ w_a.T + additive.key.bias).tanh() @ additive.v
    assert_close(apply_attention(additive, x)[1][0], scores.softmax(dim=0))


def test_zero_v_gives_the_mean_of_unpadded_states(x):
    additive = AdditiveAttention(6)
    nn.init.zeros_(additive.v)
    assert_close(
        apply_attention(additive, x)[0], torch.stack([x[0].mean(dim=0), x[1, :3].mean(dim=0)])
    )
