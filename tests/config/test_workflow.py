"""The process state and the device of a workflow."""

import gc
import signal

import pytest
import torch
import torch.distributed as dist

from bundles.utils.distributed import get_local_device
from tests.utils.tiny_bundles import run_cli
from tests.utils.training_runs import train_with_overlays


def get_process_state():
    return {
        "signal_handlers": (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)),
        "gc_threshold": gc.get_threshold(),
        "gc_freeze_count": gc.get_freeze_count(),
        "cudnn_benchmark": torch.backends.cudnn.benchmark,
        "has_process_group": dist.is_initialized(),
    }


def test_api_call_restores_process_state(tiny_bundles, tmp_path, monkeypatch):
    monkeypatch.setattr("bundles.utils.process.keep_freed_memory", pytest.fail)
    dist.init_process_group("gloo", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    try:
        expected_state = get_process_state()
        train_with_overlays(tiny_bundles["busi"])
        assert run_cli("segment", tiny_bundles["busi"], "data") == 0
        assert get_process_state() == expected_state
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("device", "process_count", "expected_device"),
    [("cuda:0", 4, "cuda:3"), ("cuda", 4, "cuda:3"), ("cpu", 4, "cpu"), ("cuda:1", 1, "cuda:1")],
)
def test_local_rank_selects_the_gpu(device, process_count, expected_device, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", str(process_count - 1))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(process_count))
    assert get_local_device(device) == torch.device(expected_device)
