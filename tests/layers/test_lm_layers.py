import pytest
import torch
from torch import nn
from torch.testing import assert_close

from nmt_core.layers.attention import causal_mask
from nmt_core.layers.dropout import DropConnect, LockedDropout
from nmt_core.layers.lm_layers import LM_LAYER_CLASSES, XLAttention
from nmt_core.layers.positions import _build_sinusoid_table, compute_sinusoids
from nmt_core.layers.recurrent import LAU
from nmt_core.settings.word_lm import WordLMSettings

X = torch.randn(3, 7, 8, generator=torch.Generator().manual_seed(0)).double()


def build_layer(cell, **options):
    torch.manual_seed(0)
    layer = LM_LAYER_CLASSES[cell](WordLMSettings(cell=cell, width=8, **options), 8, 8).double()
    for parameter in layer.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return layer


@pytest.mark.parametrize("cell", LM_LAYER_CLASSES)
def test_layer_is_causal_and_independent_of_bptt_windows(cell):
    layer = build_layer(cell)
    first, state = layer(X[:, :3], None)
    assert_close(torch.cat([first, layer(X[:, 3:], state)[0]], dim=1), layer(X, None)[0])


def test_unrolled_lstm_matches_torch():
    layer, (h, c) = build_layer("lstm"), torch.randn(2, 3, 8).double()
    assert_close(layer.forward_unrolled(X, h, c), layer(X, torch.stack([h, c])[:, None]))


def test_state_dropout_uses_one_mask_per_window():
    layer = build_layer("lstm", state_dropout=0.5)
    layer(X[:1], None)[0].sum().backward()
    assert 0 < (layer.rnn.weight_hh_l0.grad == 0).all(dim=0).sum() < 8


def test_locked_dropout_is_constant_in_time_and_differs_by_row():
    torch.manual_seed(0)
    dropped = LockedDropout(0.5)(torch.ones(3, 7, 50))
    assert (dropped == dropped[:, :1]).all() and not dropped[0].equal(dropped[1])
    assert dropped.unique().tolist() == [0, 2]


def test_drop_connect_equals_an_lstm_with_masked_weights():
    lstm, reference = (nn.LSTM(8, 8, batch_first=True).double() for _ in range(2))
    reference.load_state_dict(lstm.state_dict())
    torch.manual_seed(1)
    outputs, _ = DropConnect(0.5).call_with_dropped_weights(lstm, X)
    assert_close(lstm.state_dict(), reference.state_dict(), rtol=0, atol=0)
    outputs.sum().backward()
    retained = lstm.weight_hh_l0.grad != 0
    assert 0.3 < retained.double().mean() < 0.7
    assert_close(outputs[:, 0], reference(X)[0][:, 0])
    reference.weight_hh_l0.data *= 2 * retained
    assert_close(outputs, reference(X)[0])


def test_drop_connect_masks_only_the_recurrent_weights_of_a_lau():
    torch.manual_seed(0)
    lau = LAU(8, 8).double()
    DropConnect(0.5).call_with_dropped_weights(lau, X)[0].sum().backward()
    assert 0.3 < (lau.hidden_proj.weight.grad == 0).double().mean() < 0.7
    assert lau.input_proj.weight.grad.all()


@pytest.mark.parametrize("gate", [-50, 50])
def test_highway_gate_selects_between_carry_and_elman_cell(gate):
    layer, elman, state = (
        build_layer("rhn", depth=1),
        nn.RNN(8, 8, batch_first=True).double(),
        X[:, 0],
    )
    (inner,) = layer.hidden_proj
    inner.bias.data[8:] = gate
    weights = layer.input_proj.weight, inner.weight, inner.bias, 0 * inner.bias
    for parameter, weight in zip(elman.parameters(), weights, strict=True):
        parameter.data = weight.data[:8]
    expected = elman(X, state[None])[0] if gate > 0 else state[:, None].expand_as(X)
    assert_close(layer(X, state)[0], expected)


def test_sru_matches_its_equations():
    layer, c, expected = build_layer("sru"), torch.zeros(3, 8).double(), []
    for x in X.unbind(1):
        candidate, f, r = layer.input_proj(x).chunk(3, dim=1)
        f, r = (f + layer.forget * c).sigmoid(), (r + layer.reset * c).sigmoid()
        c = f * c + (1 - f) * candidate
        expected.append(r * c + (1 - r) * x)
    assert_close(layer(X, None)[0], torch.stack(expected, dim=1))


def test_xl_scores_match_a_double_loop_and_memory_has_no_gradient():
    layer = build_layer("transformer-xl", heads=1, memory=2)
    attention: XLAttention = layer.self_attention
    memory, scores = attention.project_key_value(X), torch.full((3, 3, 7), -torch.inf).double()
    distances = attention.position_proj(compute_sinusoids(7, 8))
    for i in range(4, 7):
        for j in range(i + 1):
            q, k = attention.q_proj(X[:, i]), memory.keys[:, 0, j]
            scores[:, i - 4, j] = (
                (q + attention.u) * k + (q + attention.v) * distances[i - j]
            ).sum(1)
    weights = attention.compute_attention_weights(X[:, 4:], memory, causal_mask(7, X.device)[4:])
    assert_close(weights[:, 0], (scores / 8**0.5).softmax(dim=2))
    _, retained = layer(X.clone().requires_grad_(), None)
    assert retained.equal(X[:, -2:]) and not retained.requires_grad


def test_sinusoid_table_cached_in_inference_mode_allows_training():
    _build_sinusoid_table.cache_clear()
    with torch.inference_mode():
        build_layer("transformer-xl")(X, None)
    layer = build_layer("transformer-xl")
    layer(X, None)[0].square().sum().backward()
    assert layer.self_attention.position_proj.weight.grad.any()
