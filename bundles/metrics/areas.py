"""Areas, diameters and lesion counts of the structures in a 2D image."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import ndimage
from scipy.spatial import ConvexHull
from scipy.spatial.distance import pdist

from bundles.io.image import MedicalImage
from bundles.metrics.measurement_rows import Measure, MeasurementRow, make_measurement
from bundles.transforms.fundus import compute_fov_fraction
from bundles.utils.masks import BoundingBox, compute_bounding_box

AREA = Measure("area", "pixels")
DENSITY = Measure("density", "% of the field")
_PHYSICAL_AREA = Measure("physical area", "mm²")
_IMAGE_FRACTION = Measure("share", "% of the picture")
_DIAMETER_PIXELS = Measure("max diameter", "pixels")
_DIAMETER_MM = Measure("max diameter", "mm")
_COUNT = Measure("count", "")

FUNDUS_MEASURES = (AREA, _PHYSICAL_AREA, DENSITY)
LESION_MEASURES = (AREA, _PHYSICAL_AREA, _IMAGE_FRACTION, _DIAMETER_PIXELS, _DIAMETER_MM, _COUNT)

_MIN_HULL_POINT_COUNT = 64  # with fewer points, comparing all pairs is faster than computing their convex hull


def measure_areas(
    mask: np.ndarray, image: MedicalImage, classes: Sequence[str], is_fundus: bool
) -> list[MeasurementRow]:
    """Compute the measurement rows of a 2D mask. Measures in mm are omitted if the pixel size is unknown.

    Args:
        mask: class indices of shape (H, W).
        image: the image. Only its ultrasound region is measured, if it has one.
        classes: class names by index, starting with the background.
        is_fundus: whether to compute `FUNDUS_MEASURES` instead of `LESION_MEASURES`.
    """
    if image.region:
        mask = mask[image.region]
    rows = []
    for class_index, structure in enumerate(classes[1:], start=1):
        foreground = mask == class_index
        area = int(np.count_nonzero(foreground))
        values: dict[Measure, float] = {AREA: area}
        if image.pixel_mm:
            values[_PHYSICAL_AREA] = area * math.prod(image.pixel_mm)
        if is_fundus:
            values[DENSITY] = 100 * area / (mask.size * compute_fov_fraction(image.array))
        else:
            values[_IMAGE_FRACTION] = 100 * area / mask.size
            values |= _measure_components(foreground, image.pixel_mm)
        rows += [make_measurement(structure, None, measure, value) for measure, value in values.items()]
    return rows


def _measure_components(foreground: np.ndarray, pixel_mm: tuple[float, float] | None) -> dict[Measure, float]:
    """Count the 8-connected components, and measure their largest diameter, which an empty mask does not have."""
    bounding_box = compute_bounding_box(foreground)
    if bounding_box is None:
        return {_COUNT: 0}
    component_map, component_count = ndimage.label(foreground[bounding_box], np.ones((3, 3)))
    component_boxes = ndimage.find_objects(component_map)
    values = {_DIAMETER_PIXELS: _compute_max_diameter(component_map, component_boxes, (1.0, 1.0))}
    if pixel_mm:
        values[_DIAMETER_MM] = _compute_max_diameter(component_map, component_boxes, pixel_mm)
    values[_COUNT] = component_count
    return values


def _compute_max_diameter(
    component_map: np.ndarray, component_boxes: Sequence[BoundingBox], spacing: tuple[float, float]
) -> float:
    """Return the largest distance between two pixel centers of one component (the Feret diameter)."""
    max_diameter = 0.0
    for diagonal, component_id in sorted(_compute_diagonals(component_boxes, spacing), reverse=True):
        if diagonal <= max_diameter:  # no remaining component can be longer than its bounding box's diagonal
            break
        component = component_map[component_boxes[component_id - 1]] == component_id
        points = _find_row_end_points(component) * spacing
        if len(points) >= _MIN_HULL_POINT_COUNT:
            points = points[ConvexHull(points, qhull_options="QJ").vertices]  # QJ accepts collinear points
        max_diameter = max(max_diameter, float(pdist(points).max()))
    return max_diameter


def _compute_diagonals(boxes: Sequence[BoundingBox], spacing: tuple[float, float]) -> Iterator[tuple[float, int]]:
    """Yield the distance between the corner pixels of each bounding box, with the ID of its component."""
    for component_id, box in enumerate(boxes, start=1):
        edge_lengths = [(extent.stop - extent.start - 1) * size for extent, size in zip(box, spacing, strict=True)]
        yield math.hypot(*edge_lengths), component_id


def _find_row_end_points(component: np.ndarray) -> np.ndarray:
    """Return (row, column) of the first and last pixel in each row of a component that is cropped to its box."""
    row_indices = np.arange(len(component))
    first_columns = component.argmax(axis=1)
    last_columns = component.shape[1] - 1 - component[:, ::-1].argmax(axis=1)
    return np.concatenate([np.column_stack([row_indices, columns]) for columns in (first_columns, last_columns)])
