"""The compact forms in which a dataset caches images and labels."""

from collections.abc import Sequence

import numpy as np
import torch
from isal import isal_zlib
from monai.data import MetaTensor
from torch import Tensor

from bundles.io.labels import IGNORE_INDEX
from bundles.transforms.geometry import get_geometry, to_slice_batch
from bundles.transforms.intensity import CONTEXT_OFFSET_KEY, stack_adjacent_slices

_MAX_ROUNDING_ERROR = 0.01  # on the scale of uint8 intensities


class CompressedMask:
    """A compressed uint8 label map. Uncompressed, the labels of a validation set of photographs take gigabytes.

    Args:
        mask: a label map of any shape.
    """

    def __init__(self, mask: np.ndarray) -> None:
        self.shape = mask.shape
        self._is_fortran_order = mask.ndim > 2
        self._content = isal_zlib.compress((mask.T if self._is_fortran_order else mask).tobytes(), 1)

    def decompress(self) -> np.ndarray:
        """Return a new array with the label map."""
        values = np.frombuffer(bytearray(isal_zlib.decompress(self._content)), np.uint8)
        return values.reshape(self.shape, order="F" if self._is_fortran_order else "C")


class CompressedSliceLabels:
    """The labels of a case at the network's scale, with each slice compressed separately.

    Args:
        labels: uint8 labels of shape (slice, row, column).

    Attributes:
        slice_classes: the foreground classes in each slice.
        labeled_indices: the indices of the slices that are not entirely `IGNORE_INDEX`.
    """

    def __init__(self, labels: Tensor) -> None:
        self._slices = [CompressedMask(label) for label in labels.numpy()]
        pixel_counts = [label.flatten().bincount() for label in labels]
        self._has_ignored = any(len(counts) > IGNORE_INDEX for counts in pixel_counts)
        self.slice_classes = [counts[1:IGNORE_INDEX].nonzero().flatten().add(1).tolist() for counts in pixel_counts]
        self.labeled_indices = [index for index, counts in enumerate(pixel_counts) if counts[:IGNORE_INDEX].any()]

    def decompress(self, indices: Sequence[int] | None = None) -> Tensor:
        """Return the slices at `indices`, or all of them, as uint8 of shape (slice, row, column)."""
        slices = self._slices if indices is None else [self._slices[index] for index in indices]
        return torch.from_numpy(np.stack([label.decompress() for label in slices]))

    def compute_projection(self) -> Tensor:
        """Return a (row, column) map that is nonzero where any slice has a foreground class."""
        labels = self.decompress()
        if self._has_ignored:
            labels[labels == IGNORE_INDEX] = 0
        return labels.amax(0)


class QuantizedImage:
    """A preprocessed image as intensities from 0 to 255, without the adjacent slices that were stacked as channels.

    The built-in preprocessing gives integers, which are stored as uint8. Any other values are stored as float16.

    Args:
        image: the network's input, of shape (channel, row, column) or (channel, row, column, slice).
        mean: the recipe's `mean`, for intensities in [0, 1].
        std: the recipe's `std`.

    Attributes:
        intensities: the values, of shape (slice, channel, row, column).
        minimum: the network's input for the intensity 0, of shape (channel, 1, 1).
        maximum: the same for the intensity 255.
        context_offset: the distance in slices of the adjacent slices that `intensities` omits, or 0.
        geometry: where the slices lie in the image's file.
    """

    def __init__(self, image: MetaTensor, mean: Sequence[float], std: Sequence[float]) -> None:
        self.geometry = get_geometry(image)
        self.context_offset = int(image.meta.get(CONTEXT_OFFSET_KEY, 0))
        self._meta = dict(image.meta)
        self._applied_operations = list(image.applied_operations)
        self._is_volume = image.ndim == 4

        slices = to_slice_batch(image).float()
        mean_tensor = torch.tensor(mean)[:, None, None]
        std_tensor = torch.tensor(std)[:, None, None]
        self.minimum = ((0 - mean_tensor) / std_tensor).expand(slices.shape[1], 1, 1)
        self.maximum = ((1 - mean_tensor) / std_tensor).expand(slices.shape[1], 1, 1)
        exact = self.denormalize(slices)
        self.intensities = exact.round().clamp_(0, 255).to(torch.uint8)
        if exact.sub_(self.intensities).abs_().max() > _MAX_ROUNDING_ERROR:
            low, high = (bound.item() for bound in slices.aminmax())
            self.minimum = torch.full_like(self.minimum, low)
            self.maximum = torch.full_like(self.minimum, high if high > low else low + 1)
            self.intensities = self.denormalize(slices).half()
        if self.context_offset:
            self._remove_adjacent_slices()

    def denormalize(self, values: Tensor) -> Tensor:
        """Convert the network's input `values` to intensities from 0 to 255."""
        return (values - self.minimum).mul_(255 / (self.maximum - self.minimum))

    def normalize(self, intensities: Tensor) -> Tensor:
        """Convert `intensities` from 0 to 255 to the network's input."""
        return torch.addcmul(self.minimum, intensities.float(), (self.maximum - self.minimum) / 255)

    def decompress(self) -> MetaTensor:
        """Return the image as preprocessing gave it."""
        intensities = self.intensities
        if self.context_offset:
            intensities = stack_adjacent_slices(intensities, self.geometry.slice_count, self.context_offset)
        slices = self.normalize(intensities)
        values = slices.movedim(0, 3) if self._is_volume else slices[0]
        return MetaTensor(values, meta=dict(self._meta), applied_operations=list(self._applied_operations))

    def _remove_adjacent_slices(self) -> None:
        central = self.intensities.chunk(3, 1)[1].clone()
        restacked = stack_adjacent_slices(central, self.geometry.slice_count, self.context_offset)
        if torch.equal(restacked, self.intensities):
            self.intensities = central
        else:  # a later transform has changed the channels differently
            self.context_offset = 0
