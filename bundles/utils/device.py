"""Selecting the device and the precision."""

import logging
import os
import platform
import re

import torch

from bundles.utils.errors import UserError, create_unknown_name_error

log = logging.getLogger(__name__)

PRECISIONS = ("auto", "fp32")


def get_default_device() -> torch.device:
    """Return this process's CUDA device if PyTorch has kernels for it, and otherwise the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    if reason := _find_missing_kernels(device):
        log.warning("Using the CPU. %s", reason)
        return torch.device("cpu")
    return device


def check_device(name: str) -> torch.device:
    """Return the device called `name`, or raise a `UserError` if PyTorch cannot use it."""
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"The device {name!r} is not available. Leave out `--device`, or use cpu or cuda.") from error
    if device.type == "cuda" and (reason := _find_missing_kernels(device)):
        raise UserError(reason)
    return device


def describe_device(device: torch.device) -> str:
    """Return the hardware's name, for a model's metadata."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu":
        return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    return device.type


def select_dtype(device: torch.device | str, precision: str = "auto") -> torch.dtype:
    """Return bfloat16 if `device` supports it natively, float16 on older GPUs, and otherwise float32.

    Emulated bfloat16 is several times slower than float32.

    Args:
        device: the device for the network.
        precision: "auto", or "fp32" to force float32.
    """
    if precision not in PRECISIONS:
        raise create_unknown_name_error("precision", precision, PRECISIONS)
    device = torch.device(device)
    if precision == "auto" and device.type == "cuda":
        major_version, _ = torch.cuda.get_device_capability(device)
        if major_version >= 7:
            return torch.bfloat16 if major_version >= 8 else torch.float16
    if precision == "auto" and device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16"):
        return torch.bfloat16
    return torch.float32


def _find_missing_kernels(device: torch.device) -> str | None:
    """Return a message if the GPU is older than every architecture that PyTorch was compiled for, or else None."""
    matches = (re.fullmatch(r"(?:sm|compute)_(\d+)(\d)\w?", name) for name in torch.cuda.get_arch_list())
    architectures = [(int(match[1]), int(match[2])) for match in matches if match]
    capability = torch.cuda.get_device_capability(device)
    if not architectures:
        return None
    # Kernels also run on later minor versions of their architecture.
    oldest = min(architectures)
    if capability >= oldest:
        return None
    return (
        f"The {torch.cuda.get_device_name(device)} has compute capability {capability[0]}.{capability[1]}, but this "
        f"build of PyTorch needs {oldest[0]}.{oldest[1]} or later. Install a build for an earlier CUDA version."
    )
