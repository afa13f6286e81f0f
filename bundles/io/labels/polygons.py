"""Rasterize polygons whose coordinates place the pixel centers at integers."""

import math

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

MAX_COORDINATE = 1e5  # in pixels; a larger value indicates a corrupt file, and would exhaust memory in a rasterizer

_CENTER_TOLERANCE = 0.01  # in pixels; covers the rounding of coordinates in text formats
# In pixels. For a point on a keyhole channel, rounding could otherwise count only one of its two coincident edges.
_TIE_BREAKING_OFFSET = (math.pi * 1e-7, math.e * 1e-7)
_OUTLINE_WIDTH = 5  # in pixels; Pillow's fill is exact outside a band of this width


def rasterize_polygon(vertices: np.ndarray, shape: tuple[int, ...], include_outline: bool = True) -> np.ndarray:
    """Return the pixels whose centers are inside a polygon, by the even-odd rule.

    Pillow alone is fast, but it truncates the coordinates and includes the outline, which enlarges every structure.
    The pixels near the outline are therefore tested exactly with Matplotlib.

    Args:
        vertices: array of shape (N, 2), as (column, row). The polygon may extend beyond the image.
        shape: (rows, columns) of the result.
        include_outline: whether pixel centers on an edge between two pixel centers are inside. Tools that trace a
            mask through its boundary pixels rely on this.

    Returns:
        A boolean array of shape `shape`.
    """
    mask = np.zeros(shape, bool)
    rounded_vertices = np.rint(vertices).astype(int)
    start = (rounded_vertices.min(0) - 1).clip(0, shape[::-1])
    stop = (rounded_vertices.max(0) + 2).clip(0, shape[::-1])
    region = mask[start[1] : stop[1], start[0] : stop[0]]
    if not region.size:
        return mask

    canvas = Image.new("1", region.shape[::-1])
    points = [tuple(point) for point in (rounded_vertices - start).tolist()]
    ImageDraw.Draw(canvas).line([*points, points[0]], fill=1)
    is_near_outline = ndimage.maximum_filter(np.array(canvas), _OUTLINE_WIDTH)
    # The outline can also run just outside the region, where Pillow does not draw it.
    is_near_outline[[0, -1], :] = True
    is_near_outline[:, [0, -1]] = True
    ImageDraw.Draw(canvas).polygon([*points, points[0]], fill=1)
    region[:] = np.array(canvas)
    rows, columns = np.nonzero(is_near_outline)
    region[rows, columns] = find_points_in_polygon(np.c_[columns, rows] + start, vertices)

    outline_points = _find_outline_centers(vertices)
    columns, rows = outline_points[((outline_points >= 0) & (outline_points < shape[::-1])).all(1)].T
    mask[rows, columns] = include_outline
    return mask


def find_points_in_polygon(points: np.ndarray, vertices: np.ndarray) -> np.ndarray:
    """Return a boolean for each of `points`, of shape (M, 2), that is True inside the polygon `vertices`."""
    from matplotlib.path import Path as PolygonPath

    return PolygonPath(vertices).contains_points(points + _TIE_BREAKING_OFFSET)


def _find_outline_centers(vertices: np.ndarray) -> np.ndarray:
    """Return the pixel centers on the edges whose two vertices are pixel centers, with shape (M, 2)."""
    centers = np.rint(vertices).astype(int)
    is_center = (np.abs(vertices - centers) <= _CENTER_TOLERANCE).all(1)
    points = [centers[is_center]]
    for index in np.flatnonzero(is_center & np.roll(is_center, 1)):
        edge = centers[index] - centers[index - 1]
        step_count = math.gcd(*edge)
        if step_count > 1:
            points.append(centers[index - 1] + np.arange(1, step_count)[:, None] * (edge // step_count))
    return np.concatenate(points)
