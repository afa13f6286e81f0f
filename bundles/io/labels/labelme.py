"""Read the JSON files of labelme and of compatible tools, such as AnyLabeling."""

import base64
import io
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from bundles.io.image import MAX_PIXELS, MedicalImage, check_size
from bundles.io.labels.json_annotations import (
    check_annotated_shape,
    has_json_keys,
    orient_mask,
    parse_image_path,
    parse_points,
)
from bundles.io.labels.label_map import LabelSegment
from bundles.io.labels.polygons import rasterize_polygon
from bundles.io.labels.structure_names import normalize_structure_name
from bundles.utils.errors import InputError, wrap_read_errors
from bundles.utils.files import read_json

_FORMAT_NAME = "a labelme annotation"
# In pixels, as in labelme's conversion to a label map.
_LINE_WIDTH = 10
_POINT_RADIUS = 5
_MIN_POINT_COUNTS = {
    "polygon": 3,
    "rectangle": 2,
    "oriented_rectangle": 4,
    "rotation": 4,  # X-AnyLabeling's name for an oriented rectangle
    "circle": 2,
    "line": 2,
    "linestrip": 2,
    "point": 1,
    "points": 1,
    "mask": 2,
}


def is_labelme(path: Path) -> bool:
    """Return whether `path` is a JSON file with labelme's list of shapes."""
    return has_json_keys(path, "shapes")


def read_labelme_image_path(path: Path) -> PurePosixPath:
    """Return the `imagePath` of a labelme file, which is relative to its directory. It is empty if it is missing."""
    with wrap_read_errors(path, _FORMAT_NAME):
        return parse_image_path(read_json(path).get("imagePath") or "")


def read_labelme(path: Path, image: MedicalImage) -> list[LabelSegment]:
    """Rasterize the shapes of a labelme file.

    Args:
        path: JSON file.
        image: 2D image that it annotates.

    Returns:
        One segment for each shape, in drawing order. A shape named `_background_` is instead erased from the shapes
        before it, which is how labelme represents a hole.

    Raises:
        InputError: if the file is malformed, has an unknown shape type, or declares another image size.
    """
    segments: list[LabelSegment] = []
    with wrap_read_errors(path, _FORMAT_NAME):
        content = read_json(path)
        height = int(content.get("imageHeight") or image.shape[0])
        width = int(content.get("imageWidth") or image.shape[1])
        check_annotated_shape(path, (height, width), image)
        for shape_number, shape in enumerate(content["shapes"] or (), start=1):
            name = str(shape["label"]).strip()
            mask = orient_mask(path, _rasterize_shape(path, shape_number, shape, (height, width)), image)
            if normalize_structure_name(name) == "background":
                segments = [_erase_pixels(segment, mask) for segment in segments]
            else:
                segment = LabelSegment.from_mask(path, name, 1, mask)
                segments.append(replace(segment, has_value=False, drawing_order=shape_number))
    return segments


def _erase_pixels(segment: LabelSegment, mask: np.ndarray) -> LabelSegment:
    """Return `segment` without the pixels of `mask`, which has the shape of the image."""
    return replace(segment, mask=segment.mask & ~mask[segment.bounding_box])


def _rasterize_shape(
    path: Path, shape_number: int, shape: Mapping[str, Any], image_shape: tuple[int, int]
) -> np.ndarray:
    """Return the boolean mask of one entry of "shapes"."""
    shape_type = shape.get("shape_type") or "polygon"
    points = parse_points(shape["points"])
    description = f"shape {shape_number} ({shape['label']!r})"
    if shape_type not in _MIN_POINT_COUNTS:
        raise InputError(
            path, f"gives {description} the shape_type {shape_type!r}, expected one of {', '.join(_MIN_POINT_COUNTS)}."
        )
    if len(points) < _MIN_POINT_COUNTS[shape_type]:
        raise InputError(
            path,
            f"gives {description} {len(points)} points, but a {shape_type} needs {_MIN_POINT_COUNTS[shape_type]}. "
            "Delete or redraw the shape.",
        )
    if shape_type in ("polygon", "oriented_rectangle", "rotation"):
        return rasterize_polygon(points, image_shape)

    canvas = Image.new("1", image_shape[::-1])
    draw = ImageDraw.Draw(canvas)
    if shape_type == "rectangle":
        draw.rectangle([*points.min(0), *points.max(0)], fill=1)
    elif shape_type == "circle":
        radius = math.dist(points[0], points[1])
        draw.ellipse([*(points[0] - radius), *(points[0] + radius)], fill=1, outline=1)
    elif shape_type in ("line", "linestrip"):
        draw.line([(x, y) for x, y in points.tolist()], fill=1, width=_LINE_WIDTH, joint="curve")
    elif shape_type == "mask":
        canvas.paste(_decode_mask(path, shape["mask"]), tuple(np.rint(points.min(0)).astype(int).tolist()))
    else:
        for point in points:
            draw.ellipse([*(point - _POINT_RADIUS), *(point + _POINT_RADIUS)], fill=1, outline=1)
    return np.array(canvas)


def _decode_mask(path: Path, encoded_png: str) -> Image.Image:
    """Decode the Base64 PNG of a "mask" shape, which covers the shape's bounding box, as a binary image."""
    with Image.open(io.BytesIO(base64.b64decode(encoded_png))) as patch:
        check_size(path, patch.size, MAX_PIXELS)
        return Image.fromarray(np.array(patch.convert("L")) > 0)
