import pytest
import torch
from torch import nn

from nmt_core.settings.training import TrainingSettings
from nmt_core.training.lr_schedules import get_lr_multiplier
from nmt_core.training.optimizers import Muon, build_optimizers, orthogonalize_matrices


@pytest.mark.parametrize("shape", [(32, 32), (32, 128), (128, 32), (64, 32)])
def test_orthogonalize_matrices_applies_polynomial_to_singular_values(shape):
    torch.manual_seed(0)
    x = torch.randn(3, *shape) * torch.logspace(0, -3, shape[1])
    u, s, v = torch.linalg.svd(x.double(), full_matrices=False)
    s = s / s.norm(dim=1, keepdim=True)
    for _ in range(4):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    torch.testing.assert_close(
        orthogonalize_matrices(x).double(), u * s[:, None] @ v, atol=1e-3, rtol=0
    )
    assert not orthogonalize_matrices(torch.zeros(1, *shape)).any()


def test_muon_matches_torch_muon():
    torch.manual_seed(0)
    initial_weights = [torch.randn(shape) for shape in ((8, 32), (8, 32), (16, 4))]
    parameters = [nn.Parameter(weight.clone()) for weight in initial_weights]
    reference_parameters = [nn.Parameter(weight.clone()) for weight in initial_weights]
    options = {"lr": 0.1, "weight_decay": 0.1, "momentum": 0.9}
    optimizers = (
        Muon(parameters, **options),
        torch.optim.Muon(
            reference_parameters, ns_steps=4, adjust_lr_fn="match_rms_adamw", **options
        ),
    )
    for _ in range(4):
        for actual, expected in zip(parameters, reference_parameters, strict=True):
            actual.grad = torch.randn_like(actual)
            expected.grad = actual.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for actual, expected, initial in zip(
        parameters, reference_parameters, initial_weights, strict=True
    ):
        assert (actual - expected).norm() < 0.05 * (
            expected - initial
        ).norm()  # torch's Muon computes in bf16


@pytest.mark.parametrize("tie_embeddings", [True, False])
def test_muon_takes_hidden_matrices_and_adamw_the_rest(tiny_model, tie_embeddings):
    model = tiny_model(tie_embeddings=tie_embeddings)
    names = {p: name for name, p in model.named_parameters()}
    groups = [g for o in build_optimizers(model, TrainingSettings()) for g in o.param_groups]
    embeddings, vectors, matrices = ([names[p] for p in group["params"]] for group in groups)
    assert sorted(embeddings + vectors + matrices) == sorted(names.values())
    assert len(embeddings) == (1 if tie_embeddings else 3)
    assert all(name.startswith(("encoder.", "decoder.")) for name in matrices)
    assert groups[1]["weight_decay"] == 0


@pytest.mark.parametrize(
    ("schedule", "step", "progress", "expected"),
    [
        ("constant", 25, 0.0, 0.25),
        ("constant", 999, 0.9, 1),
        ("inverse-sqrt", 50, 0.0, 0.5),
        ("inverse-sqrt", 400, 0.9, 0.5),
        ("linear", 500, 0.25, 0.75),
        ("cosine", 500, 0.5, 0.5),
        ("trapezoid", 300, 0.3, 1),
        ("trapezoid", 650, 0.65, 0.5),
        ("trapezoid", 999, 1.0, 0),
    ],
)
def test_lr_multiplier_matches_worked_examples(schedule, step, progress, expected):
    assert get_lr_multiplier(schedule, step, 100, progress) == pytest.approx(expected)
