import numpy as np
import pytest
import torch
from torch.testing import assert_close

from nmt_core.data.batching import TranslationBatch
from nmt_core.losses.cross_entropy import CrossEntropy, SampledCrossEntropy

TOKEN_COUNTS = torch.tensor([0, 0, 0, 50, *range(1, 17)]).double()


@pytest.fixture
def model(tiny_model):
    model = tiny_model()
    model.head.restrict_vocabulary(TOKEN_COUNTS > 0)
    return model


def test_huge_sample_gives_full_softmax_loss_and_gradient(model):
    batch = TranslationBatch.collate(
        np.array([[5, 6, 3], [7, 3, 0]]), np.array([[4, 19, 3], [8, 3, 0]])
    )
    expected = CrossEntropy(0.1)(model, batch)
    actual = SampledCrossEntropy(0.1, TOKEN_COUNTS, 10**6)(model, batch)
    assert_close(actual, expected)
    weight = model.head.weight
    assert_close(torch.autograd.grad(actual, weight), torch.autograd.grad(expected, weight))


@torch.no_grad()
def test_sampled_denominator_is_unbiased(model):
    """For a single token, exp(loss) is the denominator over a constant."""
    batch = TranslationBatch.collate(np.array([[5, 3]]), np.array([[4]]))
    criterion = SampledCrossEntropy(0, TOKEN_COUNTS, 20)
    samples = torch.stack([criterion(model, batch) for _ in range(1000)]).exp()
    assert len(samples.unique()) > 500
    assert abs(samples.mean() - CrossEntropy()(model, batch).exp()) < 4 * samples.std() / 1000**0.5
    assert samples.std() / 1000**0.5 < 0.03 * samples.mean()
