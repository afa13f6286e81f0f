"""Trace the contours of a 2D mask as polygons."""

from collections.abc import Iterator

import contourpy
import numpy as np
from scipy.spatial import KDTree

from bundles.utils.masks import compute_bounding_box

# Slightly inside the boundary between two pixels, so that a reader that rounds to the nearest pixel gets the inner one.
_CONTOUR_LEVEL = 0.52


def trace_contours(mask: np.ndarray) -> Iterator[np.ndarray]:
    """Trace one polygon for each connected component of `mask`.

    Holes are joined to the outer contour by zero-width channels (DICOM's keyhole technique), because some programs
    fill a hole that is stored as a separate contour.

    Args:
        mask: boolean array of shape (rows, columns).

    Yields:
        Vertices of shape (N, 2), as (column, row) in pixels.
    """
    bounding_box = compute_bounding_box(mask)
    if bounding_box is None:
        return
    row_slice, column_slice = bounding_box
    padded_mask = np.pad(mask[bounding_box], 1).astype(float)
    offset = (column_slice.start - 1, row_slice.start - 1)
    generator = contourpy.contour_generator(z=padded_mask, fill_type="OuterOffset")
    for vertices, ring_offsets in zip(*generator.filled(_CONTOUR_LEVEL, 2), strict=True):
        closed_rings = np.split(vertices, ring_offsets[1:-1])
        polygon, *holes = (_remove_collinear_vertices(ring[:-1]) for ring in closed_rings)
        for hole in holes:
            polygon = _join_hole(polygon, hole)
        yield np.add(polygon, offset)


def _join_hole(polygon: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """Insert the ring `hole` into `polygon` through a zero-width channel between their closest vertices."""
    distances, nearest_indices = KDTree(polygon).query(hole)
    hole_index = distances.argmin()
    polygon_index = nearest_indices[hole_index]
    return np.vstack([polygon[: polygon_index + 1], hole[hole_index:], hole[: hole_index + 1], polygon[polygon_index:]])


def _remove_collinear_vertices(ring: np.ndarray) -> np.ndarray:
    """Return the vertices of `ring`, of shape (N, 2), at which its direction changes."""
    incoming_edges = ring - np.roll(ring, 1, 0)
    outgoing_edges = np.roll(ring, -1, 0) - ring
    cross_products = incoming_edges[:, 0] * outgoing_edges[:, 1] - incoming_edges[:, 1] * outgoing_edges[:, 0]
    return ring[np.abs(cross_products) > 1e-9]
