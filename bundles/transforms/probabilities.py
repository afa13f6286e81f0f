"""Class probabilities on an image's original grid, in little memory."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from isal import isal_zlib
from torch import Tensor

from bundles.transforms.geometry import SliceGeometry
from bundles.utils.logits import expand_binary_logits

_CHUNK_PIXELS = 2**18


class CompressedProbabilities:
    """Probabilities in steps of 1/255 that sum to exactly 1, compressed slice by slice.

    As float32, the probabilities of a CT of 1000 slices would take 9 GiB.

    Args:
        geometry: where the slices lie in the image's file.
    """

    def __init__(self, geometry: SliceGeometry) -> None:
        self.geometry = geometry
        self._compressed_slices: dict[int, list[bytes]] = {}

    def add_slice(self, slice_index: int, logits: Tensor, size: tuple[int, ...]) -> None:
        """Store the probabilities of `logits`, (class, row, column), after resizing them to `size`."""
        resized = F.interpolate(logits[None].float().contiguous(), size, mode="bilinear")[0].flatten(1)
        quantized = torch.empty(max(len(resized), 2), resized.shape[1], dtype=torch.uint8)
        for chunk, output in zip(resized.split(_CHUNK_PIXELS, 1), quantized.split(_CHUNK_PIXELS, 1), strict=True):
            # Rounding the cumulative sums keeps the total at 255.
            cumulative = expand_binary_logits(chunk, dim=0).softmax(0)
            for class_index in range(1, len(cumulative)):
                cumulative[class_index] += cumulative[class_index - 1]
            output.copy_(cumulative.mul_(255).round_())
        quantized[1:] = quantized.diff(dim=0)
        self._compressed_slices[slice_index] = [isal_zlib.compress(values, 1) for values in quantized.numpy()]

    def __len__(self) -> int:
        """Return the number of classes, including the background."""
        return len(self._compressed_slices[0])

    def __iter__(self) -> Iterator[np.ndarray]:
        """Yield each class's probabilities times 255, as uint8 in the mask's shape. Cropped voxels are background."""
        for class_index in range(len(self)):
            outside_value = 255 if class_index == 0 else 0
            probabilities = self.geometry.create_mask(outside_value)
            for slice_index, view in enumerate(self.geometry.get_slice_views(probabilities)):
                content = isal_zlib.decompress(self._compressed_slices[slice_index][class_index])
                view[:] = np.frombuffer(content, np.uint8).reshape(view.shape)
            yield self.geometry.clear_outside_fov(probabilities, outside_value)
