"""What sets each family apart."""

import pytest
import torch
from torch.testing import assert_close

from nmt_core.models.transformer import Transformer
from nmt_core.settings.models import TransformerSettings

SOURCE = torch.tensor([[5, 6, 7, 8, 3]])


@pytest.mark.parametrize("family", ["rnn-fixed", "bahdanau", "luong", "deeplau"])
def test_only_attention_models_use_encoder_states_after_the_first_step(tiny_model, family):
    model = tiny_model(family=family)
    state = model.start(SOURCE)
    altered = state._replace(source=state.source._replace(states=-state.source.states))
    before, after = (model.step(s, torch.tensor([[2]]))[0] for s in (state, altered))
    assert torch.equal(before, after) == (family == "rnn-fixed")


@pytest.mark.parametrize("family", ["bahdanau", "luong", "deeplau"])
def test_only_bahdanau_attends_before_the_state_update(tiny_model, family):
    weights = tiny_model(family=family).compute_cross_attention(
        SOURCE[[0, 0]], torch.tensor([[2, 9], [2, 10]])
    )
    assert torch.allclose(*weights) == (family == "bahdanau")


@pytest.mark.parametrize("input_feeding", [True, False])
def test_input_feeding_passes_the_attentional_state_to_the_next_step(tiny_model, input_feeding):
    model, y = tiny_model(family="luong", input_feeding=input_feeding), torch.ones(1, 16).double()
    source, hidden_states, _ = model.start(SOURCE)
    features, (attentional_state, *states), _ = model.advance(y, source, hidden_states)
    assert_close(attentional_state, features)
    same, other = (
        model.advance(y, source, [f, *states]).features
        for f in (attentional_state, -attentional_state)
    )
    assert torch.equal(same, other) != input_feeding


def test_deeplau_encoder_alternates_directions(tiny_model):
    layers = tiny_model(family="deeplau", cell="lau", encoder_layers=3).encoder.layers
    assert [layer.is_reversed for layer in layers] == [[False], [True], [False]]


@pytest.mark.parametrize(("width", "heads"), [(512, 8), (1024, 16)], ids=["base", "big"])
def test_transformer_parameter_count_matches_torch(width, heads):
    shape = {"encoder_layers": 6, "decoder_layers": 6, "feed_forward": 4 * width}
    with torch.device("meta"):
        model = Transformer(TransformerSettings(width=width, heads=heads, **shape), 37_000)
        reference = torch.nn.Transformer(width, heads, 6, 6, 4 * width, batch_first=True)
    reference_count = sum(p.numel() for p in reference.parameters())
    assert sum(p.numel() for p in model.parameters()) == reference_count + 37_000 * width


def test_transformer_compiles_into_one_graph(tiny_model):
    model, tokens = tiny_model(encoder_layers=1, decoder_layers=1), torch.arange(4, 14).view(2, 5)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_close(compiled(tokens, tokens), model(tokens, tokens))
