"""Comparing the size of each predicted class with its size in the training labels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bundles.models.metadata import VolumePrior
from bundles.utils.masks import BoundingBox, compute_class_bounding_boxes

_MIN_LABEL_COUNT = 8  # labels that contain a class, to fit its prior
_MIN_LOWER_QUANTILE = 0.02
_MIN_VOXEL_COUNT = 40  # no labeled structure is expected to be smaller, whatever its class


@dataclass(frozen=True)
class ClassSize:
    """The size of one class in a volume. For a time series, it is the maximum over the frames.

    Attributes:
        voxel_count: number of voxels on the grid of the image file.
        volume_ml: volume, or None if the file has no voxel size.
        is_truncated: whether the class reaches the border of the field of view.
    """

    voxel_count: int = 0
    volume_ml: float | None = None
    is_truncated: bool = False


def measure_class_sizes(mask: np.ndarray, voxel_ml: float | None, class_count: int) -> tuple[ClassSize, ...]:
    """Return the size of each foreground class, or an empty tuple for a 2D image.

    Args:
        mask: label map of shape (H, W), (X, Y, Z) or (X, Y, Z, T). Values above `class_count` are ignored.
        voxel_ml: volume of a voxel, or None if the file has no voxel size.
        class_count: number of foreground classes.
    """
    if mask.ndim == 2:
        return ()
    frames = mask.T if mask.ndim == 4 else mask.T[None]  # (T, Z, Y, X) is the order in memory
    sizes = [ClassSize()] * class_count
    for frame in frames:
        for index, box in enumerate(compute_class_bounding_boxes(frame, class_count)):
            if box is None:
                continue
            voxel_count = int(np.count_nonzero(frame[box] == index + 1))
            if voxel_count > sizes[index].voxel_count:
                volume_ml = None if voxel_ml is None else voxel_count * voxel_ml
                sizes[index] = ClassSize(voxel_count, volume_ml, _reaches_border(box, frame.shape))
    return tuple(sizes)


def fit_volume_priors(label_sizes: Sequence[Sequence[ClassSize]]) -> tuple[VolumePrior | None, ...]:
    """Return the prior of each foreground class, given the class sizes of each training label."""
    priors: list[VolumePrior | None] = []
    for sizes in zip(*label_sizes, strict=True):
        volumes = [size.volume_ml for size in sizes if size.volume_ml]
        if len(volumes) < _MIN_LABEL_COUNT:
            priors.append(None)
            continue
        # Among few labels, the quantile is near the second smallest, so that one outlier does not set it.
        quantile = max(1.5 / len(volumes), _MIN_LOWER_QUANTILE)
        lower_ml, median_ml = np.exp(np.quantile(np.log(volumes), [quantile, 0.5]))
        priors.append(VolumePrior(median_ml=float(f"{median_ml:.4g}"), lower_ml=float(f"{lower_ml:.4g}")))
    return tuple(priors)


def compute_size_factors(sizes: Sequence[ClassSize], priors: Sequence[VolumePrior | None]) -> np.ndarray:
    """Return, for each class, the highest Dice that its size allows against the smallest plausible structure.

    The factor is 1 for a plausible size. The volume prior does not apply to a truncated class, and shrinks with the
    other classes, so that a child's organs are plausible. There is no upper limit, because disease enlarges organs.

    Args:
        sizes: predicted size of each foreground class.
        priors: prior of each foreground class. If it is empty, only the voxel count is checked.
    """
    ratios = np.array([size.voxel_count / _MIN_VOXEL_COUNT for size in sizes])
    volumes_and_priors = {
        index: (size.volume_ml, prior)
        for index, (size, prior) in enumerate(zip(sizes, priors, strict=False))
        if size.volume_ml and prior
    }
    relative_volumes = {index: volume_ml / prior.median_ml for index, (volume_ml, prior) in volumes_and_priors.items()}
    for index, (volume_ml, prior) in volumes_and_priors.items():
        if not sizes[index].is_truncated:
            other_volumes = [value for other_index, value in relative_volumes.items() if other_index != index]
            body_scale = min(float(np.median(other_volumes)), 1.0) if other_volumes else 1.0
            ratios[index] = min(ratios[index], volume_ml / (body_scale * prior.lower_ml))
    ratios = np.minimum(ratios, 1.0)
    return 2 * ratios / (1 + ratios)


def _reaches_border(box: BoundingBox, shape: tuple[int, ...]) -> bool:
    """Return whether `box` is within one voxel of the border, where a network often misses a structure."""
    return any(interval.start <= 1 or interval.stop >= size - 1 for interval, size in zip(box, shape, strict=True))
