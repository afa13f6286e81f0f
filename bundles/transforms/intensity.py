"""The transforms that determine the values and the channels of the network's input."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform
from torch import Tensor

from bundles.transforms.fundus import correct_illumination
from bundles.transforms.geometry import find_geometry, from_slice_batch, replace_values, to_slice_batch
from bundles.transforms.modality import compute_mri_range
from bundles.utils.errors import UserError

# The metadata key for the distance, in slices, of the adjacent slices that were added as channels.
CONTEXT_OFFSET_KEY = "context_offset"

_CHUNK_VOXELS = 2**19  # a chunk of this size stays in the processor's cache


class _IntensityTransform(MapTransform):
    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        return {**data, **{key: self.transform_image(data[key]) for key in self.key_iterator(data)}}

    def transform_image(self, image: MetaTensor) -> MetaTensor:
        raise NotImplementedError


class QuantizeIntensityd(_IntensityTransform):
    """Map `window`, or else the 0.5th to 99.5th percentile without bright artifacts, to 0 to 255 as uint8.

    MONAI's `ScaleIntensityRanged` holds several float32 copies of a volume, which take gigabytes for a long CT.

    Args:
        keys: the keys of volumes of shape (channel, row, column, slice).
        window: the intensities of the first channel that map to 0 and 255, such as a CT window in Hounsfield units.
            Without it, and for all other channels, robust percentiles of each frame are used.
        allow_missing_keys: skip the keys that an item lacks.
    """

    def __init__(
        self, keys: KeysCollection, window: tuple[float, float] | None = None, allow_missing_keys: bool = False
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.window = window

    def transform_image(self, image: MetaTensor) -> MetaTensor:
        slices = to_slice_batch(image)
        slice_count = get_slice_count(image)
        quantized = torch.empty(slices.shape, dtype=torch.uint8)
        for channel in range(slices.shape[1]):
            window = self.window if channel == 0 else None
            frames = slices[:, channel].split(slice_count)
            for frame, output in zip(frames, quantized[:, channel].split(slice_count), strict=True):
                low, high = window or compute_mri_range(frame[:, ::2, ::2].numpy())
                _quantize_slices(frame, low, high, output)
        return replace_values(image, from_slice_batch(quantized, image))


class CorrectIlluminationd(_IntensityTransform):
    """Remove the camera's color cast and uneven illumination from a fundus photograph.

    Args:
        keys: the keys of uint8 images of shape (3, row, column).
        allow_missing_keys: skip the keys that an item lacks.
    """

    def transform_image(self, image: MetaTensor) -> MetaTensor:
        return replace_values(image, correct_illumination(to_slice_batch(image))[0])


class StackAdjacentSlicesd(_IntensityTransform):
    """Add the slices below and above each slice as channels, which triples their number.

    Args:
        keys: the keys of volumes of shape (channel, row, column, slice).
        context_mm: the distance of the adjacent slices. It is rounded to at least one slice.
        allow_missing_keys: skip the keys that an item lacks.
    """

    def __init__(self, keys: KeysCollection, context_mm: float, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, allow_missing_keys)
        self.context_mm = context_mm

    def transform_image(self, image: MetaTensor) -> MetaTensor:
        slice_spacing = float(np.linalg.norm(image.affine.numpy()[:3, 2]))
        offset = max(round(self.context_mm / slice_spacing), 1)
        stacked = stack_adjacent_slices(to_slice_batch(image), get_slice_count(image), offset)
        result = replace_values(image, from_slice_batch(stacked, image))
        result.meta[CONTEXT_OFFSET_KEY] = offset
        return result


class NormalizeChannelsd(_IntensityTransform):
    """Convert an image to float32, subtract a value from each channel, and divide it by another.

    MONAI's `NormalizeIntensityd` is invertible, so `Invertd` would apply its inverse to the logits.

    Args:
        keys: the keys of channel-first images.
        subtrahend: the value to subtract from each channel.
        divisor: the divisor of each channel.
        allow_missing_keys: skip the keys that an item lacks.
    """

    def __init__(
        self,
        keys: KeysCollection,
        subtrahend: Sequence[float],
        divisor: Sequence[float],
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.subtrahend = torch.tensor(subtrahend, dtype=torch.float32)[:, None, None]
        self.divisor = torch.tensor(divisor, dtype=torch.float32)[:, None, None]

    def transform_image(self, image: MetaTensor) -> MetaTensor:
        if len(image) != len(self.subtrahend):
            raise UserError(f"The image has {len(image)} channels, but the model takes {len(self.subtrahend)}.")
        slices = to_slice_batch(image).to(torch.float32, copy=True)
        return replace_values(image, from_slice_batch(slices.sub_(self.subtrahend).div_(self.divisor), image))


def get_slice_count(image: MetaTensor) -> int:
    """Return the number of slices in each frame of `image`."""
    geometry = find_geometry(image)
    return geometry.slice_count if geometry else len(to_slice_batch(image))


def get_adjacent_indices(index: int, offset: int, slice_count: int) -> list[int]:
    """Return `index - offset`, `index` and `index + offset`, clamped to the frame of `slice_count` slices."""
    first = index - index % slice_count
    return [min(max(index + step, first), first + slice_count - 1) for step in (-offset, 0, offset)]


def stack_adjacent_slices(slices: Tensor, slice_count: int, offset: int) -> Tensor:
    """Return (slice, 3 * channel, row, column): the channels of the slice below, the slice, and the slice above."""
    indices = torch.tensor([get_adjacent_indices(index, offset, slice_count) for index in range(len(slices))])
    return slices.index_select(0, indices.clamp(max=len(slices) - 1).flatten()).unflatten(0, (-1, 3)).flatten(1, 2)


def _quantize_slices(slices: Tensor, low: float, high: float, output: Tensor) -> None:
    chunk_size = max(_CHUNK_VOXELS // slices[0].numel(), 1)
    gain = 255 / (high - low) if high > low else 0
    for chunk, output_chunk in zip(slices.split(chunk_size), output.split(chunk_size), strict=True):
        # The conversion to uint8 truncates, so 0.5 is added.
        output_chunk.copy_(chunk.to(torch.float32, copy=True).mul_(gain).add_(0.5 - low * gain).clamp_(0, 255))
