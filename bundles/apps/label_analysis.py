"""Finding the values, colors and structure names in the label files of one case."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bundles.data.case import Case
from bundles.io.image import RASTER_SUFFIXES, ImageSource, MedicalImage, get_suffix
from bundles.io.labels.formats import read_label_file
from bundles.io.labels.label_map import LabelSegment, RawLabelMap
from bundles.io.labels.label_tables import read_attached_table
from bundles.io.labels.raster import (
    decode_binary_mask,
    decode_label_map,
    get_border_pixels,
    is_antialiased,
    sample_solid_colors,
)
from bundles.io.labels.segments import BINARY_MASK_VALUES, get_segment_number, has_multiple_structures
from bundles.io.labels.structure_names import extract_structure_name, is_default_name
from bundles.io.raster import open_raster_image
from bundles.io.reader import check_file

_MAX_SAMPLE_COUNT = 20_000  # foreground voxels for each file


class LabelEncoding(NamedTuple):
    """The representation of one structure in a label file.

    Attributes:
        label_key: a value ("100") or a color ("200,30,30"), or "" for the foreground of an anti-aliased mask.
        palette_index: the color's index, if the file has a palette.
        name: the name of the segment, the name in the file's label table, or the name of the file.
        is_named_by_file: whether `name` is the name of the file.
    """

    label_key: str
    palette_index: int | None = None
    name: str = ""
    is_named_by_file: bool = False


class VoxelSample(NamedTuple):
    """A sample of the voxels with one encoding.

    Attributes:
        indices: the indices of the sampled voxels, of shape (axis, voxel).
        voxel_count: the estimated number of all voxels with the encoding.
    """

    indices: np.ndarray
    voxel_count: int


@dataclass
class CaseEncodings:
    """The encodings in the label files of one case.

    Attributes:
        path: the first label file.
        samples: a sample of the voxels of each encoding other than 0.
        border_encoding: the most frequent encoding along the image border, unless that is 0.
        has_zero_value: whether any voxel has the value 0.
        solid_colors: for each anti-aliased mask, colors from the interior of its foreground.
        has_file_per_structure: whether each structure has a separate file.
    """

    path: Path
    samples: dict[LabelEncoding, VoxelSample] = field(default_factory=dict)
    border_encoding: LabelEncoding | None = None
    has_zero_value: bool = False
    solid_colors: list[np.ndarray] = field(default_factory=list)
    has_file_per_structure: bool = False


_BACKGROUND_ENCODINGS = (LabelEncoding("0"), LabelEncoding("0", palette_index=0))


def find_label_encodings(case: Case, image: MedicalImage) -> CaseEncodings:
    """Return the encodings in the label files of `case`, which are read on the grid of its `image`."""
    encodings = CaseEncodings(case.labels[0].path)
    structure_names = [extract_structure_name(source.path, image.path) for source in case.labels]
    encodings.has_file_per_structure = has_multiple_structures(structure_names)
    for source, structure_name in zip(case.labels, structure_names, strict=True):
        content = _read_label_content(source, image, encodings, has_metadata=case.label_metadata is not None)
        if isinstance(content, list):
            for segment in content:
                _add_segment(encodings, segment)
        else:
            label_table = read_attached_table(source.files[0])
            _add_label_map(encodings, content, structure_name, dict(label_table.names) if label_table else {})
    return encodings


def _read_label_content(
    source: ImageSource, image: MedicalImage, encodings: CaseEncodings, has_metadata: bool
) -> RawLabelMap | list[LabelSegment]:
    """Read a label file. The solid colors of an anti-aliased mask are added to `encodings`."""
    if not (image.is_2d and get_suffix(source.path) in RASTER_SUFFIXES):
        return read_label_file(source, image)
    check_file(source.path)
    raster = open_raster_image(source.path)[0]
    is_binary_mask = is_antialiased(raster) and not has_metadata
    if is_binary_mask:
        encodings.solid_colors.append(sample_solid_colors(raster))
    if raster.size[::-1] != image.shape:
        return read_label_file(source, image, is_binary_mask)
    return decode_binary_mask(source.path, raster) if is_binary_mask else decode_label_map(source.path, raster)


def _add_segment(encodings: CaseEncodings, segment: LabelSegment) -> None:
    """Add the encoding of `segment`, and a sample of its voxels, to `encodings`."""
    foreground = np.flatnonzero(segment.mask)
    stride = len(foreground) // _MAX_SAMPLE_COUNT + 1
    indices = np.array(np.unravel_index(foreground[::stride], segment.mask.shape))
    offsets = [[extent.start] for extent in segment.bounding_box]
    name = "" if is_default_name(segment.name) else segment.name
    encoding = LabelEncoding(str(get_segment_number(segment)), name=name)
    encodings.samples[encoding] = VoxelSample(indices + offsets, len(foreground))
    encodings.has_zero_value = True


def _add_label_map(
    encodings: CaseEncodings, label_map: RawLabelMap, structure_name: str, names_by_key: Mapping[str, str]
) -> None:
    """Add each encoding in `label_map`, and a sample of its voxels, to `encodings`."""
    nonzero_values = [value for value in label_map.unique_values if value]
    has_binary_values = not label_map.is_indexed or max(nonzero_values, default=0) in BINARY_MASK_VALUES
    is_single_structure = len(nonzero_values) <= 1 and has_binary_values
    encodings.has_file_per_structure &= is_single_structure

    def create_encoding(value: int) -> LabelEncoding:
        label_key = "" if label_map.is_mapped and value else (label_map.colors or {}).get(value, str(value))
        palette_index = value if label_map.colors and label_map.is_indexed else None
        if label_key in names_by_key and not encodings.has_file_per_structure:
            return LabelEncoding(label_key, palette_index, names_by_key[label_key])
        if structure_name and is_single_structure and value:
            return LabelEncoding(label_key, palette_index, structure_name, is_named_by_file=True)
        return LabelEncoding(label_key, palette_index)

    all_encodings = {value: create_encoding(value) for value in label_map.unique_values}
    encodings.has_zero_value |= any(encoding.label_key == "0" for encoding in all_encodings.values())
    foreground_values = [value for value, encoding in all_encodings.items() if encoding not in _BACKGROUND_ENCODINGS]
    for value, sample in _sample_voxels(label_map.values, foreground_values).items():
        encodings.samples[all_encodings[value]] = sample
    border_value = int(np.bincount(get_border_pixels(label_map.values).ravel()).argmax())
    if border_value in foreground_values:
        encodings.border_encoding = all_encodings[border_value]


def _sample_voxels(array: np.ndarray, values: list[int]) -> dict[int, VoxelSample]:
    """Return a regular sample of the voxels of `array` for each of `values`."""
    is_fortran_order = array.flags.f_contiguous  # flattening in memory order needs no copy
    flat_array = (array.T if is_fortran_order else array).ravel()
    candidates = np.arange(len(flat_array)) if 0 in values else np.flatnonzero(flat_array)
    stride = len(candidates) // _MAX_SAMPLE_COUNT + 1
    candidates = candidates[::stride]
    samples = {}
    for value in values:
        flat_indices = candidates[flat_array[candidates] == value]
        indices = np.array(np.unravel_index(flat_indices, array.shape, "F" if is_fortran_order else "C"))
        samples[value] = VoxelSample(indices, len(flat_indices) * stride)
    return samples
