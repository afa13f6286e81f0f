"""Functions that the readers of labelme and COCO files share."""

from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from bundles.io.image import MedicalImage
from bundles.io.labels.alignment import apply_exif_orientation, create_shape_mismatch_error
from bundles.io.labels.polygons import MAX_COORDINATE
from bundles.utils.errors import InputError, wrap_read_errors
from bundles.utils.files import read_json

type FileVersion = tuple[int, int]  # modification time in ns, and size in bytes


def is_json_file(path: Path) -> bool:
    """Return whether `path` has the extension `.json`."""
    return path.suffix.lower() == ".json"


def has_json_keys(path: Path, *keys: str) -> bool:
    """Return whether `path` is a JSON file whose top-level object has all `keys`.

    Raises:
        InputError: if the file has the extension `.json` but is unreadable.
    """
    return is_json_file(path) and _read_top_level_keys(path, get_file_version(path)) >= set(keys)


def get_file_version(path: Path) -> FileVersion:
    """Return a cache key that changes when the file is modified."""
    with wrap_read_errors(path, "JSON"):
        status = path.stat()
    return status.st_mtime_ns, status.st_size


def parse_image_path(text: str) -> PurePosixPath:
    """Parse an image path that may have been written on Windows."""
    return PurePosixPath(text.replace("\\", "/"))


def parse_points(coordinates: Any) -> np.ndarray:
    """Convert a flat or nested list of x and y coordinates to an array of shape (N, 2).

    Raises:
        ValueError: if the coordinates are not pairs of finite numbers in a plausible range.
    """
    points = np.array(coordinates, float).reshape(-1, 2)
    if not (np.abs(points) < MAX_COORDINATE).all():
        raise ValueError("a coordinate is not a number or is out of range")
    return points


def check_annotated_shape(path: Path, shape: tuple[int, ...], image: MedicalImage) -> None:
    """Raise `InputError` unless `image` is 2D and has the `shape` that the file `path` declares for it.

    The stored shape of an image with an EXIF orientation is accepted as well.
    """
    if not image.is_2d:
        raise InputError(path, f"has annotations for a 2D image, but {image.path} is a volume.")
    if shape == image.shape:
        return
    if shape != image.shape[::-1] or orient_mask(path, np.zeros(shape, bool), image).shape != image.shape:
        raise create_shape_mismatch_error(path, shape, image)


def orient_mask(path: Path, mask: np.ndarray, image: MedicalImage) -> np.ndarray:
    """Apply the EXIF orientation of `image` to `mask` if their shapes show that the annotation tool ignored it."""
    return mask if mask.shape == image.shape else apply_exif_orientation(path, mask, image)


@lru_cache(4096)
def _read_top_level_keys(path: Path, version: FileVersion) -> frozenset[str]:
    """Return the keys of a JSON object. The cache avoids parsing a dataset's COCO file once for each image."""
    with wrap_read_errors(path, "JSON"):
        content = read_json(path)
    return frozenset(content) if isinstance(content, Mapping) else frozenset()
