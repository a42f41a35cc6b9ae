import pytest
import torch
from torch import nn
from torch.testing import assert_close

from nmt_core.layers.attention import MultiHeadAttention, causal_mask, compute_attention_weights
from nmt_core.layers.dropout import Dropout
from nmt_core.layers.output import ShortlistHead, SoftmaxHead

SRC_MASK = torch.tensor([[True] * 5, [True] * 3 + [False] * 2])


def convert_attention_weights(attention, prefix=""):
    """Return the weights of `attention` under the names that nn.MultiheadAttention gives them."""
    parts = attention.q_proj, attention.kv_proj
    return {
        f"{prefix}in_proj_weight": torch.cat([part.weight for part in parts]),
        f"{prefix}in_proj_bias": torch.cat([part.bias for part in parts]),
        **attention.out_proj.state_dict(prefix=f"{prefix}out_proj."),
    }


def convert_layer(layer_class, module, norm_position, activation):
    options = {"batch_first": True, "norm_first": norm_position == "pre", "dtype": torch.float64}
    layer = layer_class(16, 2, 32, dropout=0.0, activation=activation, **options)
    weights = convert_attention_weights(module.self_attention, "self_attn.")
    residuals = [module.self_attn_residual, module.ffn_residual]
    if layer_class is nn.TransformerDecoderLayer:
        weights |= convert_attention_weights(module.cross_attention, "multihead_attn.")
        residuals.insert(1, module.cross_attn_residual)
    for number, residual in enumerate(residuals, start=1):
        weights |= residual.norm.state_dict(prefix=f"norm{number}.")
    weights |= module.feed_forward.fc1.state_dict(prefix="linear1.")
    weights |= module.feed_forward.fc2.state_dict(prefix="linear2.")
    layer.load_state_dict(weights)
    return layer


@pytest.mark.parametrize("training", [False, True], ids=["fused", "unfused"])
def test_attention_matches_torch(training):
    torch.manual_seed(0)
    module = MultiHeadAttention(16, 4).double().train(training)
    reference = nn.MultiheadAttention(16, 4, batch_first=True).double()
    reference.load_state_dict(convert_attention_weights(module))
    x, source = torch.randn(2, 3, 16).double(), torch.randn(2, 5, 16).double()
    output, weights = reference(x, source, source, ~SRC_MASK, average_attn_weights=False)
    inputs = x, module.project_key_value(source), SRC_MASK[:, None, None]
    assert_close(module(*inputs), output)
    assert_close(module.compute_attention_weights(*inputs), weights)


@pytest.mark.parametrize("variant", [("pre", "relu"), ("post", "relu"), ("pre", "gelu")])
def test_transformer_matches_torch_layers(tiny_model, variant):
    model = tiny_model(norm_position=variant[0], activation=variant[1])
    source, decoder_input_ids = (
        torch.randint(4, 20, (2, 5)) * SRC_MASK,
        torch.randint(4, 20, (2, 4)),
    )
    x, y = model.source_embedding(source), model.target_embedding(decoder_input_ids)
    for layer in model.encoder:
        x = convert_layer(nn.TransformerEncoderLayer, layer, *variant)(x, None, ~SRC_MASK)
    for layer in model.decoder:
        y = convert_layer(nn.TransformerDecoderLayer, layer, *variant)(
            y, model.encoder_norm(x), ~causal_mask(4, y.device), memory_key_padding_mask=~SRC_MASK
        )
    assert_close(model(source, decoder_input_ids), model.decoder_norm(y))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_fully_masked_row_stays_finite(dtype):
    x, empty_mask = torch.randn(1, 2, 3, 4).to(dtype), torch.zeros(3, 3, dtype=torch.bool)
    assert compute_attention_weights(x, x, empty_mask).isfinite().all()
    attention = MultiHeadAttention(4, 2).to(dtype)
    assert attention(x[0], attention.project_key_value(x[0]), empty_mask).isfinite().all()


def test_rms_norm_and_swiglu_by_hand(tiny_model):
    layer, x = tiny_model(norm="rms", activation="swiglu").encoder[0], torch.randn(16).double()
    norm, ffn = layer.ffn_residual.norm, layer.feed_forward
    assert_close(norm(x), norm.weight * x / (x.square().mean() + 1e-5).sqrt())
    gate, value = ffn.fc1(x).view(2, -1)
    assert_close(ffn(x), ffn.fc2(gate / (1 + (-gate).exp()) * value))


def test_swiglu_has_as_many_weights_as_relu(tiny_model):
    relu, swiglu = (
        tiny_model(feed_forward=96, activation=name).encoder[0].feed_forward
        for name in ("relu", "swiglu")
    )
    assert 2 * relu.fc2.weight.numel() == 3 * swiglu.fc2.weight.numel()


@pytest.mark.parametrize("rate", [0.05, 0.3, 0.9])
def test_dropout_draws_independently_at_its_rate(rate):
    torch.manual_seed(0)
    dropout, ones = Dropout(rate), torch.ones(400_001)
    first, second = dropout(ones), dropout(ones)
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    assert (first == 0).float().mean() == pytest.approx(rate, abs=0.003)
    shifted_masks = [first.roll(shift) for shift in range(9)]
    assert (torch.stack([second, *shifted_masks]).corrcoef() - torch.eye(10)).abs().max() < 0.007
    torch.manual_seed(0)
    assert torch.equal(dropout(ones), first)
    assert torch.equal(dropout.eval()(ones), ones)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("scale", [1, 1000])
def test_loss_and_gradients_match_torch(smoothing, scale):
    torch.manual_seed(0)
    head, targets = SoftmaxHead(9000, 8).double(), torch.randint(9000, (300,))  # three chunks
    head.bias.normal_()
    hidden = (scale * torch.randn(300, 8).double()).requires_grad_()

    def append_gradients(loss):
        return loss, *torch.autograd.grad(0.3 * loss, (hidden, head.weight))

    reference = nn.CrossEntropyLoss(reduction="sum", label_smoothing=smoothing)
    expected = append_gradients(reference(hidden @ head.weight.T + head.bias, targets))
    assert_close(append_gradients(head.loss(hidden, targets, smoothing)), expected)


def test_restricted_head_ignores_inactive_tokens():
    torch.manual_seed(0)
    original, head, hidden = SoftmaxHead(5, 4), SoftmaxHead(5, 4), torch.randn(2, 4)
    original.restrict_vocabulary(torch.tensor([False, True, False, True, True]))
    head.load_state_dict(original.state_dict())
    log_probs = head(hidden)
    expected = -0.7 * (log_probs[0, 4] + log_probs[1, 1]) - 0.1 * log_probs[:, [1, 3, 4]].sum()
    assert_close(head.loss(hidden, torch.tensor([4, 1]), 0.3), expected)
    assert log_probs.isfinite().all() and log_probs[:, [0, 2]].max() < -20
    with pytest.raises(IndexError):
        head.loss(hidden, torch.tensor([4, 2]), 0.3)


def test_loss_over_no_tokens_is_zero():
    assert SoftmaxHead(5, 4).loss(torch.zeros(0, 4), torch.zeros(0).long(), 0.1) == 0


def test_shortlist_head_matches_full_head():
    torch.manual_seed(0)
    head, hidden = SoftmaxHead(7, 4).double(), torch.randn(2, 3, 4).double()
    head.restrict_vocabulary(torch.tensor([False, True, False, True, True, True, False]))
    assert_close(ShortlistHead(head)(hidden).exp(), head(hidden).exp())
