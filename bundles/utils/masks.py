"""Bounding boxes and connected components of label maps."""

import numpy as np
from scipy import ndimage

type BoundingBox = tuple[slice, ...]


def compute_bounding_box(mask: np.ndarray) -> BoundingBox | None:
    """Return one slice for each axis that together enclose the nonzero elements, or None if there are none.

    Args:
        mask: boolean or nonnegative array of any shape.
    """
    if mask.size == 0:
        return None
    bounding_box = []
    for axis in range(mask.ndim):
        other_axes = tuple(index for index in range(mask.ndim) if index != axis)
        indices = np.flatnonzero(mask.max(other_axes))
        if indices.size == 0:
            return None
        bounding_box.append(slice(int(indices[0]), int(indices[-1]) + 1))
    return tuple(bounding_box)


def compute_class_bounding_boxes(mask: np.ndarray, max_class_index: int = 0) -> list[BoundingBox | None]:
    """Return the bounding box of each class from index 1 on, or None for a class that is absent.

    Args:
        mask: label map with background 0.
        max_class_index: last class to return. 0 means the largest value in `mask`.
    """
    # Most of a mask is background, which `max` scans many times faster than `find_objects` does.
    outer_box = compute_bounding_box(mask)
    if outer_box is None:
        return [None] * max_class_index
    region = mask[outer_box]
    if max_class_index <= 1 and region.max() == 1:
        return [outer_box]
    inner_boxes = ndimage.find_objects(region, max_class_index)
    return [None if box is None else _translate_box(box, outer_box) for box in inner_boxes]


def remove_small_components(mask: np.ndarray, min_size_ratio: float) -> None:
    """Remove small connected components from a label map, in place.

    Args:
        mask: label map with background 0. Components use full connectivity.
        min_size_ratio: minimum component size, relative to the largest component of the same class.
    """
    connectivity = np.ones((3,) * mask.ndim)
    for class_index, bounding_box in enumerate(compute_class_bounding_boxes(mask), start=1):
        if bounding_box is None:
            continue
        region = mask[bounding_box]
        foreground = region == class_index
        component_map, component_count = ndimage.label(foreground, connectivity)
        if component_count > 1:
            component_ids = component_map[foreground]
            voxel_counts = np.bincount(component_ids)
            is_large = voxel_counts >= min_size_ratio * voxel_counts.max()
            region[foreground] = np.where(is_large, class_index, 0).astype(np.uint8)[component_ids]


def _translate_box(inner_box: BoundingBox, outer_box: BoundingBox) -> BoundingBox:
    """Convert `inner_box` from the coordinates of `outer_box` to those of the whole array."""
    return tuple(
        slice(outer.start + inner.start, outer.start + inner.stop)
        for inner, outer in zip(inner_box, outer_box, strict=True)
    )
