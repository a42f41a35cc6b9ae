from types import SimpleNamespace

import pytest
import torch

from nmt_core import devices
from nmt_core.devices import get_gpu_spec, select_device, wrap_oom_error

CUDA_13_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def mock_hardware(monkeypatch):
    """Mock one GPU per compute capability. Return the list that collects logged warnings."""

    def install_mocks(*capabilities, driver=True, mps=False, architectures=CUDA_13_ARCHITECTURES):
        warnings = []
        devices._warn_once.cache_clear()
        monkeypatch.setattr(devices.log, "warning", warnings.append)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: driver)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Mock GPU")
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
        return warnings

    return install_mocks


@pytest.mark.parametrize(
    ("gpu_count", "mps", "expected"), [(2, True, "cuda:0"), (0, True, "mps"), (0, False, "cpu")]
)
def test_best_device_is_selected(mock_hardware, gpu_count, mps, expected):
    warnings = mock_hardware(*[(9, 0)] * gpu_count, mps=mps)
    assert select_device() == torch.device(expected)
    assert select_device("cpu") == torch.device("cpu")
    assert warnings == []


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (10, 3), (13, 0)])
def test_select_device_accepts_binary_and_ptx_compatible_gpus(mock_hardware, capability):
    mock_hardware(capability)
    assert select_device() == torch.device("cuda:0")


def test_select_device_accepts_rocm_gpus(mock_hardware):
    mock_hardware((9, 4), architectures=["gfx90a", "gfx942"])
    assert select_device() == torch.device("cuda:0")


@pytest.mark.parametrize(
    ("capability", "driver", "cause"),
    [((6, 1), True, "is sm_61"), ((7, 0), True, "is sm_70"), ((9, 0), False, "NVIDIA driver")],
)
def test_select_device_skips_unusable_gpu_and_warns_once(
    mock_hardware, refused, capability, driver, cause
):
    warnings = mock_hardware(capability, driver=driver)
    assert select_device() == select_device("auto") == torch.device("cpu")
    assert len(warnings) == 1 and cause in warnings[0]
    with refused("--device cuda:0", cause):
        select_device("cuda")


def test_select_device_uses_first_supported_gpu_or_local_rank(mock_hardware, monkeypatch):
    mock_hardware((6, 1), (8, 6), (8, 6))
    assert select_device() == torch.device("cuda:1")
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert select_device() == torch.device("cuda:2")


def test_select_device_avoids_mps_with_several_ranks(mock_hardware, monkeypatch, refused):
    mock_hardware(mps=True)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert select_device() == torch.device("cpu")
    with refused("--device mps", "gloo"):
        select_device("mps")


def test_get_gpu_spec_reports_installed_memory(monkeypatch):
    properties = SimpleNamespace(total_memory=40 * 10**9)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA A100-SXM4-40GB")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    spec = get_gpu_spec(torch.device("cuda:0"))
    assert (spec.gigabytes, spec.teraflops, spec.fp32_teraflops) == (40, 312, 19.5)
    assert get_gpu_spec(torch.device("cpu")) is None


def test_wrap_oom_error_recognizes_windows_allocator_error(refused):
    with refused("out of memory", "--size"), wrap_oom_error("--size"):
        raise RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes.")


def test_absent_device_is_refused(refused):
    with refused("--device cuda:99", "cpu"):
        select_device("cuda:99")


def test_wrap_oom_error_converts_only_memory_errors(refused):
    with refused("out of memory", "--size"), wrap_oom_error("--size"):
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RuntimeError), wrap_oom_error("--size"):
        torch.zeros(2) @ torch.zeros(3)
