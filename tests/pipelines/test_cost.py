"""Estimates of parameters, FLOPs, memory, time and money."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from nmt_core import cost
from nmt_core.costs import calibration, estimate
from nmt_core.data.tokenizer import BOS
from nmt_core.data.toy import corpus as toy
from nmt_core.models.registry import build_model
from nmt_core.models.transformer import count_transformer_flops
from nmt_core.settings.cost import CostSettings, find_gpu_name
from nmt_core.settings.models import TransformerSettings
from nmt_core.settings.presets import AUGMENTED_RNN_PRESETS, PRESETS, SizingInputs, resolve_settings
from nmt_core.training.memory import enable_activation_checkpointing, measure_activation_bytes
from nmt_core.training.usage import describe_usage

SIZING_INPUTS = SizingInputs(10**8, 100, 1e14, True)
LANGUAGES = {"src_lang": "en", "tgt_lang": "de"}


def build_preset_model(preset, device="meta", **overrides):
    settings = resolve_settings(preset, SIZING_INPUTS, overrides)
    with torch.device(device):
        return build_model(settings.model, settings.data.vocab_size)


@pytest.mark.parametrize(
    ("preset", "published_count", "tolerance"),
    [("wmt14-base", 65e6, 0.03), ("wmt14-big", 213e6, 0.01), ("wmt20", 514e6, 0.001)],
)
def test_paper_preset_has_published_parameter_count(preset, published_count, tolerance):
    assert cost(preset=preset).parameters == pytest.approx(published_count, rel=tolerance)


def test_matrix_parameter_count_matches_manual_count():
    def count_matrix_parameters(preset):
        parameters = build_preset_model(preset).parameters()
        return sum(parameter.numel() for parameter in parameters if parameter.dim() == 2)

    assert count_matrix_parameters("wmt20") == 513_540_096
    assert count_matrix_parameters("iwslt14") == 6 * (12 * 512**2 + 4 * 512 * 1024) + 10_000 * 512


def test_user_settings_override_paper_preset():
    overrides = {"minutes": 5, "dropout": 0.2}
    settings = resolve_settings("wmt14-base", SIZING_INPUTS, overrides).to_flat_dict()
    assert (settings["steps"], settings["dropout"], settings["warmup"]) == (None, 0.2, 4000)
    assert settings["learning_rate"] == pytest.approx(512**-0.5 * 4000 * 4000**-1.5)


def test_transformer_flops_match_manual_count():
    settings = TransformerSettings(2, 1, 1, feed_forward=4, heads=1)
    assert count_transformer_flops(settings, 10, 3, 2) == 632


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        *((preset, {}) for preset in ("iwslt14", "wmt14-big", "wmt20")),
        ("transformer", {"width": 64, "positions": "relative", "activation": "swiglu"}),
        *(
            (preset, {"width": 64, "vocab_size": 1000})
            for preset in PRESETS
            if preset not in AUGMENTED_RNN_PRESETS
        ),
    ],
)
def test_training_flops_match_pytorch_counter(preset, overrides, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # the counter misses its LSTM
    device = "cpu" if overrides else "meta"
    model = build_preset_model(preset, device, dropout=0.0, **overrides)
    source = torch.full((2, 20), 5, device=device)
    decoder_input_ids = torch.full((2, 28), 5, device=device)
    decoder_input_ids[:, 0] = BOS
    with FlopCounterMode(display=False) as counter:
        model.head(model(source, decoder_input_ids)).sum().backward()
    actual = 2 * model.count_training_flops(len(model.head.weight), 20, 28)
    assert actual == pytest.approx(counter.get_total_flops(), rel=0.02)


@pytest.mark.parametrize(("family", "min_memory_ratio"), [("transformer", 4), ("luong", 1.1)])
def test_activation_checkpointing_keeps_gradients_and_saves_memory(
    tiny_model, family, min_memory_ratio
):
    def compute_gradients(model):
        torch.manual_seed(1)
        model.head(model(token_ids, token_ids)).sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    baseline = tiny_model(family=family, dropout=0.3).train()
    checkpointed = tiny_model(family=family, dropout=0.3).train()
    enable_activation_checkpointing(checkpointed)
    token_ids = torch.randint(4, 20, (3, 9))
    torch.testing.assert_close(compute_gradients(checkpointed), compute_gradients(baseline))
    ratio = measure_activation_bytes(baseline, 9) / measure_activation_bytes(checkpointed, 9)
    assert ratio > min_memory_ratio


def test_activation_bytes_on_meta_device_match_cpu():
    cpu_model = build_preset_model("transformer", "cpu", width=64, dropout=0.0)
    meta_model = build_preset_model("transformer", "meta", width=64, dropout=0.0)
    expected = measure_activation_bytes(cpu_model, 30)
    assert measure_activation_bytes(meta_model, 30) == pytest.approx(expected, rel=0.15)


def test_cost_matches_manual_calculation():
    options = {"gpu": "A100", "gpus": 8, "models": 3, "utilisation": 0.5, "usd_per_gpu_hour": 4}
    total = cost(preset="wmt14-base", **options)
    expected_flops = 3 * 6 * total.parameters * 100_000 * 25_000  # 6 per parameter and token
    assert total.flops == pytest.approx(expected_flops, rel=0.03)
    hours = total.flops / 156e12 / 3600
    expected = (hours, hours / 8, 4 * hours, 0.4 * hours)
    assert (total.gpu_hours, total.wall_hours, total.usd, total.kwh) == pytest.approx(expected)
    assert cost(minutes=30, gpus=4, usd_per_gpu_hour=0).gpu_hours == pytest.approx(2)
    assert "warning: the GPU has only 16 GB" in str(cost(preset="wmt20", gpu="t4"))


def test_epochs_cost_as_much_as_the_equivalent_steps_for_each_model():
    options = {"preset": "iwslt14", "pairs": 100_000, "length": 20, "batch_tokens": 4000}
    total = cost(epochs=3, models=2, **options)
    assert total.flops == pytest.approx(2 * cost(steps=3 * 500, **options).flops)
    assert "for 3.0 epochs" in str(total)


@pytest.mark.parametrize(("upsample", "pairs_per_epoch"), [(None, 120), (1, 80), (5, 160)])
def test_epoch_includes_upsampled_authentic_pairs(upsample, pairs_per_epoch):
    corpora = {"train": toy.pairs(20), "synthetic": toy.pairs(60, "mono"), "upsample": upsample}
    total = cost(epochs=2, length=10, batch_tokens=20, width=8, **corpora | LANGUAGES)
    assert f"training: {pairs_per_epoch} steps" in str(total)  # 2 epochs at 2 pairs per step


def test_teacher_search_is_priced_at_the_fp32_rate():
    options = {"teacher": "de-en", "gpu": "a100", "utilisation": 0.5, "steps": 10}
    small = cost(pairs=10**6, preset="iwslt14", **options)
    large = cost(pairs=2 * 10**6, preset="iwslt14", **options)
    search_flops = large.flops - small.flops
    assert search_flops > 0
    expected_hours = search_flops / (0.5 * 19.5e12) / 3600  # NVIDIA's A100 data sheet
    assert large.gpu_hours - small.gpu_hours == pytest.approx(expected_hours)


def test_local_gpu_has_the_memory_that_it_reports(monkeypatch):
    properties = SimpleNamespace(total_memory=40 * 10**9)
    monkeypatch.setattr(estimate, "select_device", lambda _: torch.device("cuda:0"))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA A100-SXM4-40GB")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    assert estimate.DeviceSpec.from_settings(CostSettings(gpu="here"), None).gpu.gigabytes == 40


def test_plan_cost_is_the_sum_of_its_jobs(file):
    plan = file(
        "p.toml", '\ufeff[a]\r\ngpu-days = 1\r\nmodels = 2\r\n[b]\r\ngpu_days = 3\r\ngpu = "t4"'
    )
    total = cost(plan, gpu="h100", gpus=4)
    assert (total.gpu_hours, total.wall_hours, total.usd) == (120, 30, 48 * 3 + 72 * 0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"plan": {}}, "--plan is empty"),
        ({"plan": {"steps": 3}}, "steps=3 outside a table"),
        ({"gpu_days": 1, "batch_tokens": 8}, "leave out --batch-tokens"),
    ],
)
def test_invalid_cost_options_are_refused(refused, options, message):
    with refused(message):
        cost(**options)


@pytest.mark.parametrize("corpus", [{}, {"train": toy.pairs(50), **LANGUAGES}])
def test_calibration_extrapolates_measured_step_time(monkeypatch, corpus):
    clock = SimpleNamespace(seconds=0.0)
    train_step = calibration.Trainer.train_step

    def run_timed_step(trainer):
        clock.seconds += trainer.settings.batch_tokens / 1000
        train_step(trainer)

    monkeypatch.setattr(calibration.Trainer, "train_step", run_timed_step)
    monkeypatch.setattr(calibration.time, "monotonic", lambda: clock.seconds)
    options = {"width": 8, "vocab_size": 500, "batch_tokens": 8000, "device_tokens": 100}
    total = cost(calibrate=True, steps=4500, device="cpu", **options | corpus)
    assert total.gpu_hours == pytest.approx(10, rel=0.01)
    assert total.usd is None


def test_run_records_its_resource_usage(trained):
    result = trained.record["result"]
    assert result["tokens"] == trained.log()[-1]["tokens"]
    assert result["device_hours"] == pytest.approx(result["seconds"] / 3600, rel=0.01)
    assert result["flops"] == pytest.approx(6 * result["parameters"] * result["tokens"], rel=0.2)
    gpu_result = result | {"peak_gigabytes": 3.21, "usd": 1234.5, "kwh": 0.5}
    assert "3.2 GB on a GPU, about 1,234.50 USD" in describe_usage(gpu_result)


def test_gpu_name_is_found_in_driver_description():
    names = "Tesla V100-SXM2-32GB", "NVIDIA H100 80GB HBM3", "NVIDIA L40S", "NVIDIA RTX A1000"
    assert list(map(find_gpu_name, names)) == ["v100", "h100", None, None]
