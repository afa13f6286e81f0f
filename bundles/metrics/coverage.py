"""Detect the structures that extend beyond the field of view (FOV) of a volume."""

from collections.abc import Sequence

import numpy as np

from bundles.utils.masks import BoundingBox

# A structure loses a negligible volume if its cross-section at the boundary is below this fraction of its largest.
_TRUNCATION_THRESHOLD = 0.05
_BOUNDARY_WIDTH_PIXELS = 2


def find_truncated_classes(
    mask: np.ndarray, image: np.ndarray, bounding_boxes: Sequence[BoundingBox | None], include_end_slices: bool = True
) -> list[int]:
    """Return the indices of the classes that the boundary of the FOV truncates.

    Args:
        mask: class indices of shape (slice, row, column).
        image: intensities of the same shape, which show whether the FOV is circular.
        bounding_boxes: the result of `compute_class_bounding_boxes` for `mask`.
        include_end_slices: whether the first and the last slice count as boundaries.
    """
    circular_boundary = _find_circular_boundary(image)
    axes = (0, 1, 2) if include_end_slices else (1, 2)
    return [
        class_index
        for class_index, bounding_box in enumerate(bounding_boxes, start=1)
        if bounding_box is not None and _is_truncated(mask, class_index, bounding_box, axes, circular_boundary)
    ]


def _is_truncated(
    mask: np.ndarray,
    class_index: int,
    bounding_box: BoundingBox,
    axes: Sequence[int],
    circular_boundary: np.ndarray | None,
) -> bool:
    """Return whether a class has a large cross-section at either end of `axes` or on `circular_boundary`."""
    faces = [(axis, 0) for axis in axes if bounding_box[axis].start == 0]
    faces += [(axis, -1) for axis in axes if bounding_box[axis].stop == mask.shape[axis]]
    boundary = None if circular_boundary is None else circular_boundary[bounding_box[1:]]
    if not faces and (boundary is None or not boundary.any()):
        return False
    foreground = mask[bounding_box] == class_index
    for axis, face_index in faces:
        section_areas = np.count_nonzero(foreground, axis=tuple({0, 1, 2} - {axis}))
        if section_areas[face_index] > _TRUNCATION_THRESHOLD * section_areas.max():
            return True
    if boundary is None:
        return False
    return bool(foreground[:, boundary].sum() > _TRUNCATION_THRESHOLD * foreground.sum(axis=(0, 1)).max())


def _find_circular_boundary(image: np.ndarray) -> np.ndarray | None:
    """Return the outermost pixels of a CT's circular FOV, if the slices are padded to a square with one value."""
    middle_slice = image[len(image) // 2]
    height, width = middle_slice.shape
    padding_value = middle_slice[0, 0]
    corner_values = middle_slice[np.ix_([0, -1], [0, -1])]
    if height != width or (corner_values != padding_value).any():
        return None
    offsets = np.arange(width) - (width - 1) / 2
    signed_distances = np.hypot(offsets[:, None], offsets) - width / 2
    if (middle_slice[signed_distances > _BOUNDARY_WIDTH_PIXELS] != padding_value).any():
        return None
    return (signed_distances > -_BOUNDARY_WIDTH_PIXELS) & (signed_distances <= 0)
