"""The mean and standard deviation of the Hounsfield units (HU) within a structure of a CT."""

import numpy as np

from bundles.io.image import QualityFlag
from bundles.metrics.measurement_rows import Measure
from bundles.utils.masks import BoundingBox

HOUNSFIELD_MEASURES = (Measure("mean", "HU"), Measure("sd", "HU"))

_MAX_AIR_HU = -500
_MAX_SATURATED_FRACTION = 0.01


def extract_voxels(image: np.ndarray, mask: np.ndarray, class_index: int, bounding_box: BoundingBox) -> np.ndarray:
    """Return the intensities of one class as a 1D array.

    Args:
        image: intensities of shape (slice, row, column).
        mask: class indices of the same shape.
        class_index: the class to extract.
        bounding_box: encloses that class.
    """
    return image[bounding_box][mask[bounding_box] == class_index]


def compute_hounsfield_statistics(voxels: np.ndarray) -> dict[Measure, float]:
    """Compute the mean and the sample standard deviation of at least one voxel. The latter is 0 for a single one."""
    values = voxels.astype(np.float64)
    standard_deviation = float(values.std(ddof=1)) if values.size > 1 else 0.0
    return dict(zip(HOUNSFIELD_MEASURES, (float(values.mean()), standard_deviation), strict=True))


def find_clipping(voxels: np.ndarray, image: np.ndarray, structure: str) -> QualityFlag | None:
    """Return a quality flag if the image was clipped to a window that excludes some values of a structure.

    Args:
        voxels: the intensities of the structure.
        image: the intensities of the whole volume, of shape (slice, row, column).
        structure: the class name, for the note.
    """
    # An unclipped CT has air around the body. One slice shows that without a pass over the whole volume.
    if image[len(image) // 2].min() < _MAX_AIR_HU:
        return None
    minimum = image.min()
    maximum = image.max()
    saturated_fraction = np.mean((voxels == minimum) | (voxels == maximum))
    if minimum < _MAX_AIR_HU or saturated_fraction <= _MAX_SATURATED_FRACTION:
        return None
    return QualityFlag(
        "clipped",
        f"The image is clipped to the range from {minimum:.0f} to {maximum:.0f} HU, which would bias the Hounsfield "
        f"units of the {structure}. Segment the CT from before windowing.",
    )
