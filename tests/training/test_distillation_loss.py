import copy
import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from nmt_core.data.batching import TranslationBatch
from nmt_core.losses.cross_entropy import CrossEntropy, SampledCrossEntropy, run_teacher_forcing
from nmt_core.losses.distillation import DistillationLoss, Teacher
from nmt_core.losses.divergences import (
    Prediction,
    distillation_loss,
    logit_mse_loss,
    symmetric_kl_loss,
)

FAMILIES = ["transformer", "rnn-fixed", "bahdanau", "luong", "deeplau"]
SOURCE = np.array([[5, 6, 7, 3], [7, 3, 0, 0], [9, 9, 3, 0]])
TARGET = np.array([[4, 19, 8, 8, 3], [8, 3, 0, 0, 0], [11, 12, 3, 0, 0]])
BATCH = TranslationBatch.collate(SOURCE, TARGET)


def compute_logits(model):
    return run_teacher_forcing(model, BATCH) @ model.head.weight.T


def attach_gradients(loss, model):
    return loss, torch.autograd.grad(loss, list(model.parameters()))


def kl_divergence(q, p):
    """Return KL(q ‖ p) for the logits `q` and `p`, computed by torch."""
    return F.kl_div(p.log_softmax(1), q.log_softmax(1), log_target=True, reduction="sum")


def test_divergences_match_worked_examples():
    p = Prediction.from_logits(torch.tensor([[0.5, 0.5]]).log())
    q = Prediction.from_logits(torch.tensor([[0.9, 0.1]]).log())
    forward, backward = 0.9 * math.log(1.8) + 0.1 * math.log(0.2), math.log(5 / 3)
    assert distillation_loss(p, q).item() == pytest.approx(forward)
    assert symmetric_kl_loss(p, q).item() == pytest.approx((forward + backward) / 2)
    assert logit_mse_loss(*map(Prediction.from_logits, torch.tensor([[1.0, 2], [0, 5]]))) == 5


@pytest.mark.parametrize("seed", range(5))
def test_logit_gradient_is_student_minus_teacher_probs(seed):
    torch.manual_seed(seed)
    student, teacher = torch.randn(4, 9).double().requires_grad_(), 3 * torch.randn(4, 9).double()
    distillation_loss(Prediction.from_logits(student), Prediction.from_logits(teacher)).backward()
    assert_close(student.grad, student.softmax(1) - teacher.softmax(1))


def test_one_hot_teacher_gives_cross_entropy_with_finite_gradient():
    student, labels = torch.randn(3, 6).double(), torch.tensor([0, 4, 2])
    loss = distillation_loss(
        Prediction.from_logits(student.requires_grad_()),
        Prediction.from_logits(F.one_hot(labels, 6).double().log()),
    )
    assert_close(loss, F.cross_entropy(student, labels, reduction="sum"))
    assert torch.autograd.grad(loss, student)[0].isfinite().all()


@pytest.mark.parametrize("tau", [1.0, 3.0])
def test_logit_correction_equals_duplicating_token_at_any_temperature(tau):
    logits, logit_correction = torch.randn(2, 3).double(), torch.tensor([1, 1, 2]).double().log()
    sampled = distillation_loss(
        *(Prediction.from_logits(z + logit_correction, logit_correction) for z in logits), tau
    )
    assert_close(sampled, tau**2 * kl_divergence(*logits[[1, 0], None][..., [0, 1, 2, 2]] / tau))


def test_self_distillation_has_zero_loss_and_gradient(tiny_model):
    model = tiny_model()
    criterion = DistillationLoss(
        CrossEntropy(), 0.0, [Teacher(copy.deepcopy(model), 1.0)], consistency_weight=1
    )
    loss, gradients = attach_gradients(criterion(model, BATCH), model)
    assert abs(loss) < 1e-12
    assert max(gradient.abs().max() for gradient in gradients) < 1e-12


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("temperature", [1.0, 2.0])
def test_chunked_distillation_matches_reference_formula(tiny_model, family, temperature):
    model = tiny_model(family=family)
    teacher_model = tiny_model(seed=1, width=8, dropout=0.5).train()
    criterion = DistillationLoss(CrossEntropy(0.1), 0.3, [Teacher(teacher_model, 0.7, temperature)])
    p, q = compute_logits(model), compute_logits(teacher_model)
    nll = F.cross_entropy(p, BATCH.labels, reduction="sum", label_smoothing=0.1)
    expected = 0.3 * nll + 0.7 * temperature**2 * kl_divergence(q / temperature, p / temperature)
    expected = attach_gradients(expected / 7, model)
    padded = TranslationBatch.collate(
        *(np.pad(side, [(0, 0), (0, 3)]) for side in (SOURCE, TARGET))
    )
    for batch in (BATCH, padded):
        assert_close(attach_gradients(criterion(model, batch) / 7, model), expected)
    assert all(
        parameter.grad is None for parameter in [*teacher_model.parameters(), *model.parameters()]
    )


@pytest.mark.parametrize(
    ("consistency_loss", "formula"),
    [
        (symmetric_kl_loss, lambda a, b: (kl_divergence(a, b) + kl_divergence(b, a)) / 2),
        (logit_mse_loss, lambda a, b: len(a) * F.mse_loss(a, b)),
    ],
)
def test_consistency_loss_matches_reference_formula(tiny_model, consistency_loss, formula):
    model = tiny_model(dropout=0.3).train()
    torch.manual_seed(0)
    a, b = compute_logits(model), compute_logits(model)
    nll = sum(F.cross_entropy(z, BATCH.labels, reduction="sum") for z in (a, b)) / 2
    assert formula(a, b) > 0.1
    torch.manual_seed(0)
    loss = DistillationLoss(
        CrossEntropy(), consistency_weight=2.0, consistency_loss=consistency_loss
    )(model, BATCH)
    assert_close(attach_gradients(loss, model), attach_gradients(nll + 2 * formula(a, b), model))


@torch.no_grad()
def test_sampled_softmax_gives_student_and_teacher_same_candidates(tiny_model):
    model, counts = tiny_model(), torch.ones(20).double()
    same_teacher = Teacher(tiny_model(seed=0), 1.0)
    other_teacher = Teacher(tiny_model(seed=1), 1.0)
    assert (
        abs(DistillationLoss(SampledCrossEntropy(0, counts, 5), 0, [same_teacher])(model, BATCH))
        < 1e-12
    )
    full_loss = DistillationLoss(SampledCrossEntropy(0, counts, 10**6), 0, [other_teacher])(
        model, BATCH
    )
    assert_close(
        full_loss, kl_divergence(compute_logits(other_teacher.model), compute_logits(model))
    )


def test_no_tensor_holds_logits_of_more_than_quarter_of_batch(tiny_model):
    vocab_size = 301
    row_counts = []

    class RecordLogitRows(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            if isinstance(result, torch.Tensor) and result.shape[1:] == (vocab_size,):
                row_counts.append(len(result))
            return result

    model = tiny_model(vocab_size, 0, width=2, heads=1)
    teacher = tiny_model(vocab_size, 1, width=2, heads=1)
    batch = TranslationBatch.collate(*[np.full((10, 8), 5)] * 2)
    with RecordLogitRows():
        DistillationLoss(CrossEntropy(0.1), 1, [Teacher(teacher, 1)], 1.0)(model, batch).backward()
    assert max(row_counts) == 20


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_distillation_gradient_under_autocast_matches_fp32(tiny_model, dtype):
    model = tiny_model().float()
    criterion = DistillationLoss(
        CrossEntropy(0.1), 0.5, [Teacher(tiny_model(seed=1).float(), 0.5)], 1.0
    )

    def compute_gradient(enabled):
        with torch.autocast("cpu", dtype, enabled):
            loss = criterion(model, BATCH)
        return torch.cat([g.flatten() for g in attach_gradients(loss, model)[1]])

    assert (
        0
        < (compute_gradient(True) - compute_gradient(False)).norm()
        < 0.1 * compute_gradient(False).norm()
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_word_dropout_zeroes_whole_tokens_only_in_training(tiny_model, family):
    options = {"positions": "rotary"} if family == "transformer" else {}
    model = tiny_model(family=family, word_dropout=0.25, **options)
    tokens = torch.full((40, 50), 5)
    for embedding in (model.source_embedding, model.target_embedding):
        eval_output = embedding.eval()(tokens)
        ratio = embedding.train()(tokens) / eval_output
        assert_close(ratio, ratio[..., :1].expand_as(ratio))
        assert ratio.round(decimals=4).unique().tolist() == [0, pytest.approx(4 / 3, abs=1e-4)]
        assert (ratio == 0).double().mean().item() == pytest.approx(0.25, abs=0.04)


def test_compiled_loss_follows_teacher_active_flag(tiny_model):
    model = tiny_model(encoder_layers=1, decoder_layers=1)
    teacher = Teacher(tiny_model(seed=1), 1)
    criterion = DistillationLoss(CrossEntropy(0.1), teachers=[teacher])
    compiled = torch.compile(criterion, dynamic=True, backend="eager")
    for is_active in (True, False):
        teacher.active = is_active
        expected = attach_gradients(criterion(model, BATCH), model)
        assert_close(attach_gradients(compiled(model, BATCH), model), expected)
