"""Running a network as fast as its class and its device allow."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain

import torch
from isal import isal_zlib
from torch import Tensor, nn

from bundles.models.ensemble import EnsembleNetwork, average_predictions
from bundles.utils.logits import get_primary_logits
from shared_networks import FIFUNet, FMUnet, UNet, freeze

type Predictor = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class OptimizedNetwork:
    """A network that is prepared for inference.

    Attributes:
        module: the module that `predict` runs, for forward hooks. For an ensemble, that of the first member.
        predict: maps images of shape (batch, channel, row, column) to their logits.
    """

    module: nn.Module
    predict: Predictor


def optimize_network(network: nn.Module, device: torch.device, dtype: torch.dtype) -> OptimizedNetwork:
    """Return `network` for inference in `dtype`. On the CPU, a network of `shared_networks` becomes a frozen copy."""
    if isinstance(network, EnsembleNetwork):
        members = [optimize_network(member, device, dtype) for member in network.members]
        return OptimizedNetwork(members[0].module, partial(_predict_with_ensemble, members))
    if device.type == "cpu" and isinstance(network, FIFUNet | FMUnet | UNet):
        frozen = freeze(network, dtype)
        return OptimizedNetwork(frozen, partial(_predict_with_frozen, frozen, dtype))
    return OptimizedNetwork(network, partial(_predict_with_autocast, network, dtype))


class OptimizedNetworkCache:
    """Holds the optimized form of the last network, until that or any of its weights changes.

    Training and MONAI Label change weights in place, which PyTorch has no public way to detect. So on the CPU, where
    the optimized network is a copy, each call compares a checksum.

    Attributes:
        check_weights: whether to compare the checksum. Disable it only while nothing else can modify the network.
    """

    def __init__(self) -> None:
        self.check_weights = True
        self._entry: tuple[tuple[object, ...], OptimizedNetwork] | None = None

    def get_network(self, network: nn.Module, device: torch.device, dtype: torch.dtype) -> OptimizedNetwork:
        """Return the result of `optimize_network` for the current weights."""
        checksum = _compute_checksum(network) if self.check_weights and device.type == "cpu" else None
        key = (network, device, dtype, checksum)
        entry = self._entry
        if entry is None or entry[0] != key:
            entry = key, optimize_network(network, device, dtype)
            self._entry = entry
        return entry[1]


def _predict_with_ensemble(members: list[OptimizedNetwork], images: Tensor) -> Tensor:
    return average_predictions(member.predict(images) for member in members)


def _predict_with_frozen(frozen: nn.Module, dtype: torch.dtype, images: Tensor) -> Tensor:
    return frozen(images.to(dtype, memory_format=torch.channels_last))


def _predict_with_autocast(network: nn.Module, dtype: torch.dtype, images: Tensor) -> Tensor:
    with torch.autocast(images.device.type, dtype, enabled=dtype != torch.float32):
        return get_primary_logits(network(images.float().contiguous(memory_format=torch.channels_last)))


def _compute_checksum(network: nn.Module) -> int:
    checksum = 0
    for module in network.members if isinstance(network, EnsembleNetwork) else [network]:
        if isinstance(module, FIFUNet | FMUnet | UNet):  # any other network is not copied
            for tensor in chain(module.parameters(), module.buffers()):
                checksum = isal_zlib.crc32(tensor.data.numpy().ravel("K"), checksum)
    return checksum
