import pytest
import torch
from torch.testing import assert_close

from nmt_core.data.tokenizer import EOS, PAD
from nmt_core.layers.document_context import extract_context_sentence, fill_cache_slots
from nmt_core.layers.refnet import LocalCoordinateCoding

SOURCE = torch.tensor([[5, 6, 7, 3], [9, 3, 0, 0]])
DECODER_INPUT_IDS = torch.tensor([[2, 11, 12], [2, 14, 15]])


def test_local_coordinates_are_a_distribution_over_anchors():
    u, many, one = torch.randn(5, 4), LocalCoordinateCoding(7, 4), LocalCoordinateCoding(1, 4)
    assert many(u).min() > 0 and many(u).sum(dim=1).allclose(torch.ones(5))
    assert_close(one.loss(u, locality_weight=100), (u - one.anchors).norm(dim=1))
    assert (
        torch.autograd.grad(one.loss(one.anchors.detach()).sum(), one.anchors)[0].isfinite().all()
    )


@pytest.mark.parametrize("base", ["bahdanau", "deeplau"])
@pytest.mark.parametrize("family", ["m-refnet", "b-refnet", "cs-nmt", "cc-nmt"])
def test_zero_adapter_or_empty_history_equals_the_base_model(tiny_model, family, base):
    augmented, base_model = tiny_model(family=family, base=base), tiny_model(family=base)
    base_model.load_state_dict(augmented.state_dict(), strict=False)
    if "refnet" in family:
        assert not augmented(SOURCE, DECODER_INPUT_IDS).allclose(
            base_model(SOURCE, DECODER_INPUT_IDS)
        )
        augmented.decoder.adapter_proj.weight.data.zero_()
    assert_close(augmented(SOURCE, DECODER_INPUT_IDS), base_model(SOURCE, DECODER_INPUT_IDS))


@pytest.mark.parametrize("family", ["m-refnet", "b-refnet"])
def test_output_is_invariant_to_anchor_order(tiny_model, family):
    model = tiny_model(family=family, anchors=3)
    before, adapter = model(SOURCE, DECODER_INPUT_IDS), model.decoder.adapter
    adapter.local_coding.anchors.data = adapter.local_coding.anchors.data.roll(1, dims=0)
    if family == "b-refnet":
        adapter.anchor_regressors.weight.data = adapter.anchor_regressors.weight.data.roll(
            adapter.anchor_regressors.in_features // 3, dims=1
        )
    assert_close(model(SOURCE, DECODER_INPUT_IDS), before)


def test_one_anchor_is_a_linear_regression(tiny_model):
    adapter, inputs = (
        tiny_model(family="b-refnet", anchors=1).decoder.adapter,
        torch.randn(3, 2, 16).double(),
    )
    matrix, bias = adapter.anchor_regressors.weight[:, :-1], adapter.anchor_regressors.weight[:, -1]
    assert_close(
        adapter.compute_context(*inputs, None)[0], adapter.project_query(*inputs) @ matrix.T + bias
    )


def test_context_sentences_are_indexed_from_the_end():
    rows = torch.tensor([[5, 6, EOS, 7, EOS, 8, 9, EOS], [4, EOS, *6 * [PAD]]])
    sentences = [extract_context_sentence(rows, k).tolist() for k in range(4)]
    assert sentences == [
        [[8, 9, 3], [4, 3, 0]],
        [[7, 3], [0, 0]],
        [[5, 6, 3], [0, 0, 0]],
        [[0], [0]],
    ]


def test_the_cache_averages_a_repeated_word_and_evicts_the_least_recent():
    words = torch.tensor([[10, 11, 10, 12], [10, EOS, PAD, 10]])
    cache = fill_cache_slots(
        words, torch.tensor([[1.0], [2.0], [5.0], [8.0]]).expand(2, 4, 1), slot_count=2
    )
    assert cache.tolist() == [[[3, 1], [8, 1]], [[4.5, 1], [0, 0]]]


@pytest.mark.parametrize("family", ["cs-nmt", "cc-nmt"])
def test_history_affects_only_its_batch_row(tiny_model, family):
    model, second_row = tiny_model(family=family), torch.tensor([[12, 3, 13, 14, 3, 9, 3]])
    batch = torch.cat([torch.tensor([[5, 6, 7, 3, 0, 0, 0]]), second_row])
    assert_close(
        model(batch, DECODER_INPUT_IDS),
        torch.cat(
            [model(SOURCE[:1], DECODER_INPUT_IDS[:1]), model(second_row, DECODER_INPUT_IDS[1:])]
        ),
    )
    assert not model(batch, DECODER_INPUT_IDS)[1].allclose(model(SOURCE, DECODER_INPUT_IDS)[1])
