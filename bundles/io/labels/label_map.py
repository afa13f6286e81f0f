"""Containers for the content of a label file before it is mapped to class indices."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from bundles.utils.errors import InputError
from bundles.utils.masks import compute_bounding_box

IGNORE_INDEX = 255  # label value that is excluded from all losses and metrics
MIN_GRAY_VALUE = 10  # a lower value is a class index, because it is visually indistinguishable from black
MAX_LISTED_LABELS = 8  # number of label values or names that a message lists

_CHUNK_SIZE = 2**20  # in voxels
_MAX_LABEL_VALUE = 65535
_INTEGER_TOLERANCE = 0.01


@dataclass(frozen=True, eq=False)
class RawLabelMap:
    """An integer label map on the grid of its image.

    Attributes:
        path: label file.
        values: nonnegative integers in the shape of the image.
        colors: for a color image, the label key of each value: "red,green,blue", or the intensity of a gray.
        is_indexed: whether the file stores `values`, as a palette image does. Otherwise they enumerate its colors.
        is_mapped: whether `values` are class indices already.
    """

    path: Path
    values: np.ndarray
    colors: Mapping[int, str] | None = None
    is_indexed: bool = True
    is_mapped: bool = False

    @cached_property
    def unique_values(self) -> list[int]:
        """The values that occur, in ascending order."""
        flat_values = self.values.ravel("K")
        unique_values: set[int] = set()
        for start in range(0, len(flat_values), _CHUNK_SIZE):
            chunk = flat_values[start : start + _CHUNK_SIZE]
            foreground = chunk[chunk != 0]
            unique_values.update(np.flatnonzero(np.bincount(foreground)).tolist())
            if len(foreground) < len(chunk):
                unique_values.add(0)
        return sorted(unique_values)


@dataclass(frozen=True, eq=False)
class LabelSegment:
    """One named structure of a label file.

    Attributes:
        path: label file.
        name: structure name.
        value: label value or segment number in the file.
        bounding_box: extent of the structure on the image grid.
        mask: boolean array in the shape of `bounding_box`. Its size is 0 for an empty segment.
        is_named_by_file: whether `name` comes from the file name instead of the file's content.
        has_value: whether the file numbers its segments. Otherwise `value` is a placeholder.
        drawing_order: where segments overlap, the higher number takes precedence. It is 0 if the format has no order.
    """

    path: Path
    name: str
    value: int
    bounding_box: tuple[slice, ...]
    mask: np.ndarray
    is_named_by_file: bool = False
    has_value: bool = True
    drawing_order: int = 0

    @classmethod
    def from_mask(
        cls, path: Path, name: str, value: int, mask: np.ndarray, is_named_by_file: bool = False
    ) -> LabelSegment:
        """Create a segment from the nonzero voxels of `mask`, which has the shape of the image."""
        bounding_box = compute_bounding_box(mask) or (slice(0, 0),) * mask.ndim
        return cls(path, name, value, bounding_box, mask[bounding_box].astype(bool), is_named_by_file)


def convert_to_unsigned(path: Path, values: np.ndarray) -> np.ndarray:
    """Convert the `values` of the label file `path` to uint8 or uint16.

    Raises:
        InputError: if a value is not within 0.01 of an integer from 0 to 65535.
    """
    if values.dtype in (np.uint8, np.uint16):
        return values
    maximum = values.max()
    if values.min() > -_INTEGER_TOLERANCE and maximum <= _MAX_LABEL_VALUE:
        dtype = np.uint8 if maximum < 255.5 else np.uint16
        if values.dtype.kind != "f":
            return values.astype(dtype)
        rounded_values = np.rint(values).astype(dtype)
        if np.abs(values - rounded_values).max() < _INTEGER_TOLERANCE:
            return rounded_values
    candidates = np.unique(values)[:70_000].tolist()  # more than there are valid integers
    invalid_values = [value for value in candidates if not _is_valid_label_value(value)]
    label_keys = [f"{value:g}" for value in invalid_values[: MAX_LISTED_LABELS + 1]]
    raise create_label_value_error(path, label_keys, f"integers from 0, with {IGNORE_INDEX} for ignored voxels")


def create_label_value_error(path: Path, label_keys: list[str], expected: str) -> InputError:
    """Return the error for label values that map to no class.

    Args:
        path: label file.
        label_keys: the invalid values ("100") or colors ("200,30,30").
        expected: description of the valid values, which follows "Expected" in the message.
    """
    listed_keys = [f"({key})" if "," in key else key for key in label_keys[:MAX_LISTED_LABELS]]
    if len(label_keys) > MAX_LISTED_LABELS:
        listed_keys.append("...")
    return InputError(path, f"has label values outside the classes: {', '.join(listed_keys)}. Expected {expected}.")


def _is_valid_label_value(value: float) -> bool:
    """Return whether `value` is close to an integer in the range of uint16."""
    return 0 <= value <= _MAX_LABEL_VALUE and abs(value - round(value)) < _INTEGER_TOLERANCE
