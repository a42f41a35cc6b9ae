import math

import pytest
import torch
from torch.testing import assert_close

from nmt_core.layers.mixture_of_softmaxes import build_head, compute_balance_loss, sigsoftmax_logits
from nmt_core.layers.output import CandidateSet, SoftmaxHead
from nmt_core.settings.models import HeadSettings

HEAD_OPTIONS = [
    {},
    {"sigsoftmax": True},
    {"components": 3},
    {"components": 2, "lower_components": 2},
]


def build_random_head(vocab_size=50, **options):
    torch.manual_seed(0)
    head = build_head(
        HeadSettings(**options), vocab_size, 4, learned_bias=True, normalize=False
    ).double()
    for parameter in head.parameters():
        parameter.data.normal_()
    return head


def sample_head_inputs(head, n):
    return head.select_input(*torch.randn(2, n, 4).double())


@pytest.mark.parametrize(("options", "rank"), [*zip(HEAD_OPTIONS, [6, 50, 50, 50], strict=True)])
def test_only_a_single_softmax_has_a_rank_bottleneck(options, rank):
    head = build_random_head(**options)
    log_probs = head(sample_head_inputs(head, 200))
    assert_close(log_probs.exp().sum(dim=1), torch.ones(200).double())
    assert torch.linalg.matrix_rank(log_probs) == rank


@pytest.mark.parametrize("options", HEAD_OPTIONS)
def test_chunked_loss_and_gradients_match_unchunked(options):
    head, targets = build_random_head(**options), torch.randint(50, (37,))
    hidden = sample_head_inputs(head, 37).requires_grad_()
    target_log_probs = head(hidden)[range(37), targets]
    assert_close(head.log_prob(hidden, targets), target_log_probs)
    losses = head.loss(hidden, targets, 0.0), -target_log_probs.sum()
    assert_close(*((x, torch.autograd.grad(x, [hidden, *head.parameters()])) for x in losses))


@pytest.mark.parametrize("options", [{}, {"sigsoftmax": True}, {"components": 1}])
def test_label_smoothing_with_one_component_matches_torch(options):
    head, targets = build_random_head(**options), torch.randint(50, (9,))
    hidden = sample_head_inputs(head, 9)
    expected = torch.nn.CrossEntropyLoss(reduction="sum", label_smoothing=0.2)(
        head(hidden), targets
    )
    losses = head.loss(hidden, targets, 0.2), expected
    assert_close(*((x, torch.autograd.grad(x, [head.weight, head.bias])) for x in losses))


def test_mixture_never_saves_all_logits():
    head, sizes = build_random_head(500, components=5), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.numel()) or x, lambda x: x
    ):
        head.loss(sample_head_inputs(head, 400), torch.randint(500, (400,)), 0.1).backward()
    assert max(sizes) <= 400 * 5 * 500 / 4


def test_identical_components_are_one_softmax():
    head, softmax_head = build_random_head(components=3), SoftmaxHead(50, 4, learned_bias=True)
    for weight in head.latent_proj.parameters():
        weight.data[4:] = torch.cat(2 * [weight.data[:4]])
    softmax_head.weight, softmax_head.bias, hidden = (
        head.weight,
        head.bias,
        sample_head_inputs(head, 7),
    )
    assert_close(head(hidden), softmax_head(head.latent_proj(hidden)[:, :4].tanh()))


def test_logit_correction_is_added_after_the_sigmoid():
    head, hidden = build_random_head(2, sigsoftmax=True), torch.zeros(1, 4).double()
    head.bias.data = torch.tensor([0, math.log(3)]).double()
    assert_close(head(hidden).exp(), torch.tensor([[2 / 11, 9 / 11]]).double())
    candidates = CandidateSet(torch.arange(2), torch.tensor([0]), torch.tensor([0, math.log(2)]))
    assert head.compute_candidate_loss(candidates, hidden, 0.0).item() == pytest.approx(
        -math.log(2 / 20)
    )


def test_sigsoftmax_far_from_zero():
    z = torch.tensor([0.3, -1.0, 2.0]).double()
    assert_close(sigsoftmax_logits(z + 100).softmax(0), z.softmax(0))
    assert_close(sigsoftmax_logits(z - 100).softmax(0), (2 * z).softmax(0))


def test_balance_loss_uses_totals_and_has_finite_gradient_at_zero():
    uniform = torch.eye(4, requires_grad=True)
    assert compute_balance_loss(uniform) == 0
    assert torch.autograd.grad(compute_balance_loss(uniform), uniform)[0].isfinite().all()
    assert compute_balance_loss(torch.eye(4)[[0, 0, 0]]) == pytest.approx(3)
