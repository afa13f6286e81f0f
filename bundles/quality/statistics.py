"""Collecting statistics of a network's probabilities and encoder features during inference."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bundles.quality.class_sizes import ClassSize
from bundles.utils.logits import expand_binary_logits

_FEATURE_GRID_SIZE = 12  # approximate number of positions that are sampled along each axis of a feature map
# Feature maps with more channels are the deepest ones, which describe the structures more than the type of image.
_MAX_FEATURE_CHANNELS = 256


@dataclass(frozen=True)
class PredictionStatistics:
    """The inputs of the quality assessment for one case.

    Attributes:
        class_fractions: fraction of the pixels that is predicted as each foreground class.
        soft_dice: Dice between each foreground class's mask and its probabilities, which is the network's expectation.
        max_probabilities: maximum probability of each foreground class over all pixels.
        slice_uncertainty: expected number of misclassified pixels in each slice.
        features: encoder feature statistics of shape (sample, channel), with one sample for each slice or window.
        is_fundus: whether the image has the shape and the color of a fundus photograph.
        class_sizes: size of each foreground class after postprocessing. Empty for a 2D image.
    """

    class_fractions: np.ndarray
    soft_dice: np.ndarray
    max_probabilities: np.ndarray
    slice_uncertainty: np.ndarray
    features: np.ndarray
    is_fundus: bool = False
    class_sizes: tuple[ClassSize, ...] = ()

    @property
    def is_predicted(self) -> np.ndarray:
        """Whether the mask contains each foreground class."""
        if self.class_sizes:
            return np.array([size.voxel_count > 0 for size in self.class_sizes])
        return self.class_fractions > 0


class StatisticsCollector:
    """Accumulate the `PredictionStatistics` of a batch of equally sized cases, a few slices at a time."""

    def __init__(self) -> None:
        self._features: list[Tensor] = []
        self._class_statistics: list[Tensor] = []
        self._slice_uncertainty: list[Tensor] = []

    def run_forward(self, network: nn.Module, forward: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        """Return `forward(images)`, and record the encoder features of that pass.

        Args:
            network: module whose encoder stages get a forward hook during the call.
            forward: function that runs `network` and returns logits.
            images: slices or windows of shape (B, C, H, W).
        """
        features = [images.new_empty(len(images), 0, dtype=torch.float32)]
        thread_id = threading.get_ident()

        def record_features(_module: nn.Module, _inputs: Any, output: Any) -> None:
            if threading.get_ident() == thread_id:  # other threads can run the same network
                features.extend(map(_compute_channel_statistics, _select_feature_maps(output)))

        with ExitStack() as hooks:
            for stage in _find_encoder_stages(network):
                hooks.enter_context(stage.register_forward_hook(record_features))
            logits = forward(images)
        self._features.append(torch.cat(features, 1))
        return logits

    def add_logits(self, logits: Tensor) -> None:
        """Record the probabilities of the next slices, sampled at every third row and column.

        Args:
            logits: shape (B, C, H, W), with one channel for each class or a single channel for a binary model.
        """
        sampled_logits = logits[:, :, 1::3, 1::3].float().contiguous().flatten(2)
        probabilities = expand_binary_logits(sampled_logits).softmax(1)
        top_probabilities = probabilities.amax(1, keepdim=True)
        foreground_probabilities = probabilities[:, 1:]
        masks = (foreground_probabilities == top_probabilities).float()
        class_statistics = [
            masks.mean(2),
            (masks * foreground_probabilities).mean(2),
            foreground_probabilities.mean(2),
            foreground_probabilities.amax(2),
        ]
        self._class_statistics.append(torch.stack(class_statistics, 1))
        self._slice_uncertainty.append((1 - top_probabilities).mean((1, 2)) * logits[0, 0].numel())

    def compute_statistics(self, is_fundus: Sequence[bool]) -> Iterator[PredictionStatistics]:
        """Yield the statistics of each case, in the order in which their slices were recorded.

        Args:
            is_fundus: for each case, whether it was detected as a fundus photograph.
        """
        case_count = len(is_fundus)
        class_statistics = _split_by_case(self._class_statistics, case_count)
        slice_uncertainty = _split_by_case(self._slice_uncertainty, case_count)
        features = _split_by_case(self._features, case_count)
        for index in range(case_count):
            class_fractions, intersections, mean_probabilities, _ = class_statistics[index].mean(0)
            yield PredictionStatistics(
                class_fractions=class_fractions,
                soft_dice=2 * intersections / (class_fractions + mean_probabilities + 1e-12),
                max_probabilities=class_statistics[index][:, 3].max(0),
                slice_uncertainty=slice_uncertainty[index],
                features=features[index],
                is_fundus=is_fundus[index],
            )


def _split_by_case(batches: list[Tensor], case_count: int) -> list[np.ndarray]:
    """Concatenate `batches`, and split the rows equally among the cases."""
    return np.array_split(torch.cat(batches).cpu().numpy(), case_count)


def _find_encoder_stages(network: nn.Module) -> list[nn.Module]:
    """Return the encoder of a network from `shared_networks`, or the downsampling layers of any other network."""
    if type(network).__module__.startswith("shared_networks"):
        encoder = network.get_submodule("encoder")
        return list(encoder) if isinstance(encoder, nn.ModuleList) else [encoder]
    layers = (layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.MaxPool2d))
    return [layer for layer in layers if layer.stride not in (1, (1, 1))]


def _select_feature_maps(output: Any) -> list[Tensor]:
    """Return the feature maps in a stage's output: a tensor, a list of tensors, or the first element of a tuple."""
    if isinstance(output, tuple):
        output = output[0]
    tensors = output if isinstance(output, list) else [output]
    return [tensor for tensor in tensors if tensor.ndim == 4 and tensor.shape[1] <= _MAX_FEATURE_CHANNELS]


def _compute_channel_statistics(feature_map: Tensor) -> Tensor:
    """Return the mean and the standard deviation of each channel of a (B, C, H, W) map, with shape (B, 2 * C)."""
    row_stride, column_stride = (max(size // _FEATURE_GRID_SIZE, 1) for size in feature_map.shape[2:])
    sampled_map = feature_map[:, :, row_stride // 2 :: row_stride, column_stride // 2 :: column_stride]
    values = sampled_map.movedim(1, 3).flatten(1, 2).float()
    mean = values.mean(1, keepdim=True)
    std = (values - mean).square_().mean(1).sqrt_()
    return torch.cat([mean[:, 0], std], 1)
