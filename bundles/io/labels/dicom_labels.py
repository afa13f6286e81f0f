"""Functions that the readers of DICOM SEG and RTSTRUCT share. pydicom is slow to load, so it is imported on use."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bundles.io.image import MedicalImage
from bundles.io.labels.label_map import LabelSegment
from bundles.io.reader import is_dicom
from bundles.utils.errors import InputError, wrap_read_errors

_MAX_ACQUIRED_DISTANCE = 0.51  # in slices, from a slice of the grid to the nearest acquired slice
_REFERENCE_SEQUENCES = ("ReferencedSeriesSequence", "ReferencedFrameOfReferenceSequence", "SourceImageSequence")


class DicomReference(NamedTuple):
    """The UIDs by which a DICOM label identifies its image. Each set may be empty."""

    series_uids: frozenset[str]
    instance_uids: frozenset[str]
    frame_of_reference_uids: frozenset[str]


def read_dicom_attribute(path: Path, keyword: str) -> str:
    """Return a top-level attribute as text, or "" if it is missing or `path` is not a DICOM file.

    Raises:
        InputError: if the header is unreadable.
    """
    if not is_dicom(path):
        return ""
    with wrap_read_errors(path, "DICOM"):
        return str(_read_attributes(path, [keyword]).get(keyword) or "")


def read_dicom_reference(path: Path) -> DicomReference:
    """Read the UIDs that a DICOM SEG or RTSTRUCT references.

    Raises:
        InputError: if the header is unreadable.
    """
    with wrap_read_errors(path, "DICOM"):
        dataset = _read_attributes(path, [*_REFERENCE_SEQUENCES, "FrameOfReferenceUID"])
        elements = [element for element in dataset.iterall() if element.VR == "UI" and element.value]

    def collect_uids(keyword: str) -> frozenset[str]:
        return frozenset(str(element.value) for element in elements if element.keyword == keyword)

    return DicomReference(
        collect_uids("SeriesInstanceUID"), collect_uids("ReferencedSOPInstanceUID"), collect_uids("FrameOfReferenceUID")
    )


def check_single_time_frame(path: Path, format_name: str, image: MedicalImage) -> None:
    """Raise `InputError` if `image` is a time series, which the label `path` of type `format_name` cannot describe."""
    if len(image.shape) > 3:
        raise InputError(
            path,
            f"is a {format_name} and cannot label {image.path}, which has {image.shape[3]} time frames. "
            "List each frame as a separate case.",
        )


def find_interpolated_slices(image: MedicalImage) -> np.ndarray:
    """Return a boolean for each slice that is True if it was interpolated, and thus cannot have been annotated."""
    slice_indices = np.arange(image.shape[-1])
    if not image.acquired_positions:
        return np.zeros(len(slice_indices), bool)
    distances = np.abs(slice_indices[:, None] - image.acquired_positions)
    return distances.min(1) > _MAX_ACQUIRED_DISTANCE


def create_ignore_segments(path: Path, image: MedicalImage) -> list[LabelSegment]:
    """Return a segment named `ignore` that covers the interpolated slices of `image`, if there are any."""
    is_interpolated = find_interpolated_slices(image)
    if not is_interpolated.any():
        return []
    return [LabelSegment.from_mask(path, "ignore", 0, np.broadcast_to(is_interpolated, image.shape))]


def _read_attributes(path: Path, keywords: list[Any]) -> Any:
    """Return a pydicom dataset with only the top-level attributes `keywords`."""
    import pydicom

    return pydicom.dcmread(path, stop_before_pixels=True, force=True, specific_tags=keywords)
