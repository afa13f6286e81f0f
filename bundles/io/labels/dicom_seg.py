"""Read DICOM SEG objects of the types BINARY, FRACTIONAL and LABELMAP."""

from pathlib import Path
from typing import Any

import numpy as np

from bundles.io.dicom.grid import compute_plane_affines
from bundles.io.image import LPS_TO_RAS, MAX_VOXELS, MedicalImage, check_size
from bundles.io.labels.alignment import create_shape_mismatch_error, locate_in_image, paste_label
from bundles.io.labels.dicom_labels import (
    check_single_time_frame,
    create_ignore_segments,
    find_interpolated_slices,
    read_dicom_attribute,
)
from bundles.io.labels.label_map import LabelSegment
from bundles.io.labels.structure_names import is_default_name
from bundles.utils.errors import wrap_read_errors

_DEFAULT_PROPERTY_TYPES = ("Tissue", "Anatomical Structure")  # what tools store until the user selects a type


def is_dicom_seg(path: Path) -> bool:
    """Return whether `path` is a DICOM file with the modality SEG."""
    return read_dicom_attribute(path, "Modality") == "SEG"


def read_dicom_seg(path: Path, image: MedicalImage) -> list[LabelSegment]:
    """Read the segments of a DICOM SEG on the grid of `image`.

    Frames are located by their position, because they are stored in any order and empty ones may be omitted.

    Args:
        path: DICOM SEG file.
        image: 2D image or 3D volume that the file refers to.

    Returns:
        The segments. If `image` has interpolated slices, an additional segment named `ignore` covers them.

    Raises:
        InputError: if the file is unreadable or on a different grid, or if `image` is a time series.
    """
    import pydicom

    check_single_time_frame(path, "DICOM SEG", image)
    with wrap_read_errors(path, "a DICOM segmentation"):
        dataset = pydicom.dcmread(path, force=True)
        frame_count = len(dataset.PerFrameFunctionalGroupsSequence)
        check_size(path, (dataset.Columns, dataset.Rows, frame_count), 4 * MAX_VOXELS)
        frames = dataset.pixel_array.reshape(-1, dataset.Rows, dataset.Columns)
        is_interpolated = find_interpolated_slices(image)
        segments = []
        for description in dataset.SegmentSequence:
            segment_number = int(description.SegmentNumber)
            mask = _decode_segment(path, dataset, frames, segment_number, image)
            if segment_number:  # 0 is the background of a LABELMAP
                name = _get_segment_name(description)
                segments.append(LabelSegment.from_mask(path, name, segment_number, mask & ~is_interpolated))
    return segments + create_ignore_segments(path, image) if segments else []


def _decode_segment(
    path: Path, dataset: Any, frames: np.ndarray, segment_number: int, image: MedicalImage
) -> np.ndarray:
    """Return the boolean mask of one segment in the shape of `image`, given `frames` of shape (N, rows, columns)."""
    is_label_map = dataset.SegmentationType == "LABELMAP"
    threshold = (dataset.get("MaximumFractionalValue") or 1) / 2
    mask = np.zeros(image.shape, bool)
    for frame, frame_groups in zip(frames, dataset.PerFrameFunctionalGroupsSequence, strict=True):
        if is_label_map:
            _paste_frame(path, frame == segment_number, dataset, frame_groups, mask, image)
            continue
        identification = _get_functional_group(dataset, frame_groups, "SegmentIdentification")
        if identification.ReferencedSegmentNumber == segment_number:
            _paste_frame(path, frame > threshold, dataset, frame_groups, mask, image)
    return mask


def _paste_frame(
    path: Path, frame: np.ndarray, dataset: Any, frame_groups: Any, mask: np.ndarray, image: MedicalImage
) -> None:
    """Merge the boolean `frame` into `mask` in place, at the position that `frame_groups` specifies."""
    if image.is_2d:
        if frame.shape != image.shape:
            raise create_shape_mismatch_error(path, frame.shape, image)
        mask |= frame
    elif frame.any():
        for affine in compute_plane_affines(_compute_frame_affine(dataset, frame_groups), image):
            values, offset = locate_in_image(path, frame.T[..., None], affine, image)
            paste_label(path, values, offset, mask, image)


def _compute_frame_affine(dataset: Any, frame_groups: Any) -> np.ndarray:
    """Return the matrix from (column, row, mm along the normal) of one frame to RAS coordinates in mm."""
    orientation = _get_functional_group(dataset, frame_groups, "PlaneOrientation").ImageOrientationPatient
    pixel_spacing = _get_functional_group(dataset, frame_groups, "PixelMeasures").PixelSpacing
    position = _get_functional_group(dataset, frame_groups, "PlanePosition").ImagePositionPatient
    row_direction, column_direction = np.array(orientation, float).reshape(2, 3)
    row_spacing, column_spacing = map(float, pixel_spacing)
    affine = np.eye(4)
    affine[:3, 0] = row_direction * column_spacing
    affine[:3, 1] = column_direction * row_spacing
    affine[:3, 2] = np.cross(row_direction, column_direction)
    affine[:3, 3] = np.array(position, float)
    return LPS_TO_RAS @ affine


def _get_functional_group(dataset: Any, frame_groups: Any, name: str) -> Any:
    """Return the per-frame functional group `name`, or else the shared one."""
    keyword = f"{name}Sequence"
    sequence = frame_groups.get(keyword) or dataset.SharedFunctionalGroupsSequence[0][keyword]
    return sequence[0]


def _get_segment_name(description: Any) -> str:
    """Return the SegmentLabel or, if that is a default name, the coded property type with its laterality."""
    label = str(description.get("SegmentLabel") or "")
    for property_type in description.get("SegmentedPropertyTypeCodeSequence", ()):
        if is_default_name(label) and property_type.CodeMeaning not in _DEFAULT_PROPERTY_TYPES:
            modifiers = property_type.get("SegmentedPropertyTypeModifierCodeSequence", ())
            return " ".join(concept.CodeMeaning for concept in (*modifiers, property_type))
    return label
