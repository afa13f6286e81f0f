"""Device selection, with CUDA's queries replaced."""

import pytest
import torch

from bundles.inferers.slice_inferer import get_slice_batch_size
from bundles.utils.device import get_default_device
from bundles.utils.distributed import select_backend


@pytest.fixture
def simulate_gpu(monkeypatch):
    def simulate(capability):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90a", "sm_100", "compute_120"])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "test GPU")

    return simulate


@pytest.mark.parametrize(
    ("capability", "expected"), [((6, 1), "cpu"), ((7, 0), "cpu"), ((7, 5), "cuda"), ((8, 9), "cuda")]
)
def test_default_device_is_a_gpu_only_if_it_has_kernels(capability, expected, simulate_gpu):
    simulate_gpu(capability)
    assert get_default_device().type == expected


def test_cpu_fallback_logs_both_capabilities(simulate_gpu, monkeypatch):
    simulate_gpu((7, 0))
    messages = []
    monkeypatch.setattr("bundles.utils.device.log.warning", lambda text, *args: messages.append(text % args))
    get_default_device()
    assert "capability 7.0, but this build of PyTorch needs 7.5" in messages[0]


@pytest.mark.parametrize(("has_nccl", "expected"), [(True, "cpu:gloo,cuda:nccl"), (False, "gloo")])
def test_gpu_backend_uses_nccl_only_where_it_is_built(has_nccl, expected, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    assert select_backend(torch.device("cuda")) == expected


def test_mps_device_gets_batches_of_several_slices():
    assert get_slice_batch_size(torch.device("mps"), 256**2) == 16
