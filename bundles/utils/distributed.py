"""Collective operations for the processes of `torchrun`. Each also works without a process group.

These call `torch.distributed` directly. `ignite.distributed` caches the first process group that it finds, so it fails
after a calling program has destroyed that group.
"""

import os
from collections.abc import Sequence
from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch import nn

# Destroys the process group if this module created it. That of a calling program is left alone.
_process_group_cleanup = ExitStack()


def is_torchrun_process() -> bool:
    """Return whether a launcher has set the environment variables of a process group."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def get_local_device(device: torch.device | str) -> torch.device:
    """Return the GPU of this local rank, if all ranks were given the same CUDA `device`, as by MONAI Label."""
    device = torch.device(device)
    is_shared = device.index is None or int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1
    if device.type == "cuda" and is_shared:
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return device


def select_backend(device: torch.device) -> str:
    """Return the backend for `device`. Scalars are reduced with Gloo, which does not wait for a GPU.

    PyTorch for Windows has no NCCL, so there Gloo also reduces the gradients.
    """
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"


def initialize_process_group(device: torch.device) -> None:
    """Create the process group of the processes that `torchrun` started, unless one exists."""
    if dist.is_initialized():
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(select_backend(device))
    _process_group_cleanup.callback(dist.destroy_process_group)
    _process_group_cleanup.callback(dist.barrier)


def destroy_process_group() -> None:
    """Destroy the process group that `initialize_process_group` created, if any."""
    _process_group_cleanup.close()


def is_initialized() -> bool:
    """Return whether a process group exists."""
    return dist.is_available() and dist.is_initialized()


def get_rank() -> int:
    """Return the index of this process."""
    return dist.get_rank() if is_initialized() else 0


def get_world_size() -> int:
    """Return the number of processes."""
    return dist.get_world_size() if is_initialized() else 1


def is_main_process() -> bool:
    """Return whether this is rank 0, which writes the files."""
    return get_rank() == 0


def barrier() -> None:
    """Wait until all processes have reached this call."""
    all_reduce_max(0)


def get_shard[T](items: Sequence[T]) -> Sequence[T]:
    """Return this rank's shard of `items`, which may be empty."""
    return items[get_rank() :: get_world_size()]


def all_gather_items[T](items: list[T]) -> list[T]:
    """Return the concatenated `items` of all processes, in order of rank."""
    if not is_initialized():
        return items
    shards: list[list[T]] = [[] for _ in range(get_world_size())]
    dist.all_gather_object(shards, items)
    return [item for shard in shards for item in shard]


def all_reduce_max(value: float) -> float:
    """Return the maximum of `value` over all processes."""
    if not is_initialized():
        return value
    tensor = torch.tensor(value, dtype=torch.float64, device="cuda" if dist.get_backend() == "nccl" else "cpu")
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.item()


def wrap_distributed(network: nn.Module) -> nn.Module:
    """Return `network` in `DistributedDataParallel` if a process group exists, and otherwise unchanged."""
    return nn.parallel.DistributedDataParallel(network) if is_initialized() else network


def broadcast_buffers(network: nn.Module) -> None:
    """Copy the buffers of rank 0, whose weights are saved, to all other ranks."""
    if is_initialized():
        for buffer in network.buffers():
            dist.broadcast(buffer, 0)
