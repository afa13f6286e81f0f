"""Overlap and surface-distance metrics of a predicted mask against its label.

MONAI and medpy run a distance transform over the volume for each class. Here each class is cropped to its bounding
box, and distances are queried from a k-d tree of surface voxels. The tests compare the values with both libraries.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import cKDTree

from bundles.io.labels import IGNORE_INDEX
from bundles.utils.masks import BoundingBox, compute_class_bounding_boxes

SURFACE_DICE_TOLERANCE = 2.0  # mm, or pixels for an image without spacing


@dataclass(frozen=True)
class MaskComparison:
    """The voxel counts and surface distances of one class in one case.

    Attributes:
        predicted_count: number of voxels in the prediction.
        true_count: number of voxels in the label.
        intersection_count: number of voxels in both.
        distances: distance from each surface voxel of the prediction to the label's surface, and the reverse.
            None if they were not requested, or if either mask lacks the class.
    """

    predicted_count: int
    true_count: int
    intersection_count: int
    distances: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def dice(self) -> float | None:
        """The Dice coefficient, or None if both masks lack the class."""
        total_count = self.predicted_count + self.true_count
        return 2 * self.intersection_count / total_count if total_count else None

    @property
    def union_count(self) -> int:
        """The number of voxels in the prediction or the label."""
        return self.predicted_count + self.true_count - self.intersection_count


def compare_masks(
    mask: np.ndarray, label: np.ndarray, class_count: int, spacing: Sequence[float] | None = None
) -> list[MaskComparison]:
    """Return the comparison of each foreground class, in class order.

    Args:
        mask: predicted class indices, with the shape of `label`.
        label: ground-truth class indices. Voxels with `IGNORE_INDEX` count in neither mask, and their boundary is
            not a surface.
        class_count: number of classes, including the background.
        spacing: voxel size along each axis. None skips the surface distances.
    """
    if mask.flags.f_contiguous:  # the transpose is traversed in memory order
        mask = mask.T
        label = label.T
        spacing = spacing[::-1] if spacing else None
    is_ignored = None
    margin = 0
    if label.max() == IGNORE_INDEX:
        is_ignored = label == IGNORE_INDEX
        mask = mask * ~is_ignored
        label = label * ~is_ignored
        margin = 1  # to include the ignored voxels that are adjacent to a surface

    predicted_boxes = compute_class_bounding_boxes(mask, class_count - 1)
    true_boxes = compute_class_bounding_boxes(label, class_count - 1)
    comparisons = []
    for class_index, class_boxes in enumerate(zip(predicted_boxes, true_boxes, strict=True), start=1):
        boxes = [box for box in class_boxes if box]
        if not boxes:
            comparisons.append(MaskComparison(0, 0, 0))
            continue
        box = _merge_bounding_boxes(boxes, margin)
        predicted_region = mask[box] == class_index
        true_region = label[box] == class_index
        distances = None
        if spacing and len(boxes) == 2:
            ignored_region = None if is_ignored is None else is_ignored[box]
            distances = _compute_surface_distances(predicted_region, true_region, spacing, ignored_region)
        comparisons.append(
            MaskComparison(
                predicted_count=int(np.count_nonzero(predicted_region)),
                true_count=int(np.count_nonzero(true_region)),
                intersection_count=int(np.count_nonzero(predicted_region & true_region)),
                distances=distances,
            )
        )
    return comparisons


def compute_default_scores(comparison: MaskComparison, hd95_penalty: float) -> dict[str, float | None]:
    """Return "dice", "iou", "hd95" and "surface_dice". All are None if both masks lack the class.

    Args:
        comparison: result of `compare_masks` with a `spacing`.
        hd95_penalty: HD95 of a class that only one mask contains. Its other scores are 0.
    """
    if comparison.dice is None:
        return dict.fromkeys(("dice", "iou", "hd95", "surface_dice"))
    hd95 = hd95_penalty
    surface_dice = 0.0
    if comparison.distances:
        hd95 = max(float(np.percentile(distances, 95)) for distances in comparison.distances)
        surface_dice = float(np.mean(np.concatenate(comparison.distances) <= SURFACE_DICE_TOLERANCE + 1e-6))
    return {
        "dice": comparison.dice,
        "iou": comparison.intersection_count / comparison.union_count,
        "hd95": hd95,
        "surface_dice": surface_dice,
    }


def compute_transunet_scores(comparison: MaskComparison) -> dict[str, float | None]:
    """Return "dice" and "hd95" by TransUNet's convention, which FIF-UNet's tables follow.

    A false-positive organ scores Dice 1, and HD95 is 0 unless both masks contain the organ.
    """
    if not comparison.distances:
        return {"dice": float(comparison.predicted_count > 0), "hd95": 0.0}
    return {"dice": comparison.dice, "hd95": float(np.percentile(np.concatenate(comparison.distances), 95))}


def _merge_bounding_boxes(boxes: Sequence[BoundingBox], margin: int) -> BoundingBox:
    """Return the box that encloses all `boxes` with `margin` voxels on each side."""
    merged_box = []
    for intervals in zip(*boxes, strict=True):
        start = min(interval.start for interval in intervals) - margin
        stop = max(interval.stop for interval in intervals) + margin
        merged_box.append(slice(max(start, 0), stop))
    return tuple(merged_box)


def _compute_surface_distances(
    predicted_region: np.ndarray, true_region: np.ndarray, spacing: Sequence[float], ignored_region: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return `MaskComparison.distances` for two non-empty Boolean regions."""
    regions = (predicted_region, true_region)
    surfaces = [_extract_surface(region) for region in regions]
    if ignored_region is not None:
        labeled_surfaces = [_extract_surface(region | ignored_region) & region for region in regions]
        if all(surface.any() for surface in labeled_surfaces):
            surfaces = labeled_surfaces
    flat_indices = [np.flatnonzero(surface) for surface in surfaces]
    points = [np.stack(np.unravel_index(indices, true_region.shape), 1) * np.array(spacing) for indices in flat_indices]

    def compute_directed_distances(source: int, target: int) -> np.ndarray:
        distances = np.zeros(len(points[source]))
        is_off_target = ~surfaces[target].ravel()[flat_indices[source]]
        tree = cKDTree(points[target], leafsize=32, compact_nodes=False, balanced_tree=False)
        distances[is_off_target] = tree.query(points[source][is_off_target], workers=-1)[0]
        return distances

    return compute_directed_distances(0, 1), compute_directed_distances(1, 0)


def _extract_surface(region: np.ndarray) -> np.ndarray:
    """Return the voxels of the Boolean `region` that have a face neighbor outside it."""
    padded_region = np.pad(region, 1)
    interior = region.copy()
    for axis in range(region.ndim):
        for shifted_interval in (slice(0, -2), slice(2, None)):
            neighbor_box = [slice(1, -1)] * region.ndim
            neighbor_box[axis] = shifted_interval
            interior &= padded_region[tuple(neighbor_box)]
    return region ^ interior
