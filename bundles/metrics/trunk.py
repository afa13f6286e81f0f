"""A subsampled abdominal CT with its trunk outline, on which the header checks run."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from bundles.io.image import MedicalImage
from bundles.transforms.abdomen import ABDOMINAL_ORGANS, find_body
from bundles.transforms.slice_orientation import SliceOrientation

# Strides follow from the shape, because the spacing is among the things being checked.
_MIN_SAMPLE_SHAPE = (48, 80, 80)
_MAX_ORGAN_FRACTION = 0.7  # of the trunk; the organs fill at most 0.3 of a complete abdomen


@dataclass(frozen=True)
class TrunkSample:
    """Arrays of shape (slice, row, column): inferior to superior, anterior to posterior, right to left by the header.

    Attributes:
        image: Hounsfield units.
        organs: Boolean mask of each abdominal organ in the mask, by class name.
        trunk: Boolean mask of the largest tissue component in each slice of `slice_indices`, and False elsewhere.
        slice_indices: slices that contain an abdominal organ.
        spacing: of the subsampled grid, in mm.
        centroid: of `trunk`, in voxels for each axis.
        deviation: standard deviation of the coordinates of `trunk`, in voxels for each axis.
    """

    image: np.ndarray
    organs: dict[str, np.ndarray]
    trunk: np.ndarray
    slice_indices: np.ndarray
    spacing: np.ndarray
    centroid: np.ndarray
    deviation: np.ndarray


def compute_moments(region: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the centroid and the standard deviation of a non-empty Boolean `region`, in voxels for each axis."""
    coordinates = np.array(np.nonzero(region))
    return coordinates.mean(1), np.sqrt(coordinates.var(1) + 1 / 12)  # 1/12 is the variance within a voxel


def sample_trunk(mask: np.ndarray, image: MedicalImage, classes: Sequence[str]) -> TrunkSample | None:
    """Subsample the first frame of a CT and of its mask. Return None unless most organ voxels lie in one trunk.

    Args:
        mask: class indices on the grid of `image`.
        image: a CT in Hounsfield units.
        classes: class names by index, starting with the background.
    """
    orientation = SliceOrientation.from_image(image, "ct")
    intensities = orientation.view_slices(image.first_channel)[0]
    strides = np.maximum(np.array(intensities.shape) // _MIN_SAMPLE_SHAPE, 1)
    grid = tuple(slice(stride // 2, None, stride) for stride in strides)
    intensities = np.ascontiguousarray(intensities[grid])
    labels = np.ascontiguousarray(orientation.view_slices(mask)[0][grid])

    organs = {name: labels == index for index, name in enumerate(classes) if name in ABDOMINAL_ORGANS}
    organs = {name: region for name, region in organs.items() if region.any()}
    if not organs:
        return None
    foreground = np.any(list(organs.values()), axis=0)
    slice_indices = np.flatnonzero(foreground.any((1, 2)))
    trunk = np.zeros(intensities.shape, bool)
    for index in slice_indices:
        trunk[index] = ndimage.binary_fill_holes(find_body(intensities[index]))
    if trunk[foreground].mean() < 0.5 or foreground[trunk].mean() > _MAX_ORGAN_FRACTION:
        return None
    centroid, deviation = compute_moments(trunk)
    spacing = strides * np.array(orientation.spacing)
    return TrunkSample(intensities, organs, trunk, slice_indices, spacing, centroid, deviation)
