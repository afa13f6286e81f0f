"""Read the closed planar contours of a DICOM RT Structure Set (RTSTRUCT)."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from nibabel.affines import apply_affine

from bundles.io.dicom.grid import compute_plane_affines
from bundles.io.image import LPS_TO_RAS, MedicalImage
from bundles.io.labels.dicom_labels import (
    check_single_time_frame,
    create_ignore_segments,
    find_interpolated_slices,
    read_dicom_attribute,
)
from bundles.io.labels.label_map import LabelSegment
from bundles.io.labels.polygons import MAX_COORDINATE, find_points_in_polygon, rasterize_polygon
from bundles.utils.errors import InputError, wrap_read_errors

_XOR_TYPE = "CLOSEDPLANAR_XOR"
_CLOSED_TYPES = ("CLOSED_PLANAR", _XOR_TYPE)  # points and open contours enclose no voxels
_PLANE_TOLERANCE = 0.25  # in slices
_MIN_NESTED_FRACTION = 0.9  # of the vertices of a hole that are inside its outer contour; the others may touch it


class _Contour(NamedTuple):
    """A closed contour. `vertices` are voxel coordinates of shape (N, 3), or (N, 2) within a slice."""

    vertices: np.ndarray
    is_xor: bool


def is_rtstruct(path: Path) -> bool:
    """Return whether `path` is a DICOM file with the modality RTSTRUCT."""
    return read_dicom_attribute(path, "Modality") == "RTSTRUCT"


def read_rtstruct(path: Path, image: MedicalImage) -> list[LabelSegment]:
    """Rasterize the ROIs of an RTSTRUCT on the grid of `image`. A voxel is inside if its center is.

    Args:
        path: RTSTRUCT file.
        image: volume in the same patient coordinates, in any format.

    Returns:
        One segment for each ROI, named by its ROIName. If `image` has interpolated slices, an additional segment
        named `ignore` covers them.

    Raises:
        InputError: if the file is unreadable, belongs to another frame of reference, or has contours that are not on
            the slices of `image`, or if `image` is not a single volume.
    """
    import pydicom

    if image.affine is None:
        raise InputError(path, f"is an RTSTRUCT, which labels a volume, but {image.path} is a 2D image.")
    check_single_time_frame(path, "DICOM RTSTRUCT", image)
    lps_to_voxel = np.linalg.inv(LPS_TO_RAS @ image.affine)
    with wrap_read_errors(path, "a DICOM RTSTRUCT"):
        dataset = pydicom.dcmread(path, force=True)
        _check_frame_of_reference(path, dataset, image)
        names = {int(roi.ROINumber): str(roi.get("ROIName") or "") for roi in dataset.StructureSetROISequence}
        contours_by_roi: dict[int, list[_Contour]] = {roi_number: [] for roi_number in names}
        _check_completeness(path, dataset)
        for roi in dataset.ROIContourSequence:
            contours_by_roi[int(roi.ReferencedROINumber)] += _parse_contours(roi, lps_to_voxel)

    # A single contour can be too small to define a plane, so all contours determine the slice axis together.
    extents = [np.ptp(contour.vertices, axis=0) for contours in contours_by_roi.values() for contour in contours]
    slice_axis = 2 - int(np.sum(extents, axis=0).round(2)[::-1].argmin()) if extents else 2
    is_acquired = ~find_interpolated_slices(image)
    segments = []
    for roi_number, contours in contours_by_roi.items():
        mask = _rasterize_roi(path, names[roi_number], contours, slice_axis, image)
        mask &= is_acquired
        segments.append(LabelSegment.from_mask(path, names[roi_number], roi_number, mask))
    return segments + create_ignore_segments(path, image)


def _check_frame_of_reference(path: Path, dataset: Any, image: MedicalImage) -> None:
    """Raise `InputError` if the ROIs and a DICOM `image` declare different patient coordinate systems."""
    if not image.dicom_images:
        return
    image_uid = read_dicom_attribute(image.dicom_images[0][0].path, "FrameOfReferenceUID")
    roi_uids = {roi.get("ReferencedFrameOfReferenceUID") for roi in dataset.StructureSetROISequence}
    other_uids = sorted(uid for uid in roi_uids if uid and uid != image_uid)
    if image_uid and other_uids:
        raise InputError(
            path,
            f"references the FrameOfReferenceUID {other_uids[0]}, but {image.path} has {image_uid}. "
            "Pair the RTSTRUCT with the series on which it was drawn.",
        )


def _check_completeness(path: Path, dataset: Any) -> None:
    """Raise `InputError` if the file ends within the contours. pydicom would return the contours before the end."""
    element = dataset.get_item("ROIContourSequence")
    is_truncated = element is None or (element.is_raw and len(element.value or b"") < element.length)
    if is_truncated:
        raise InputError(path, "is truncated: its ROIContourSequence is missing or incomplete. Export it again.")


def _parse_contours(roi: Any, lps_to_voxel: np.ndarray) -> list[_Contour]:
    """Return the closed contours of an item of the ROIContourSequence, in voxel coordinates."""
    contours = []
    for item in roi.get("ContourSequence") or ():
        if item.ContourGeometricType not in _CLOSED_TYPES or not item.ContourData:
            continue
        vertices = apply_affine(lps_to_voxel, np.array(item.ContourData, float).reshape(-1, 3))
        if not (np.abs(vertices) < MAX_COORDINATE).all():
            raise ValueError("ContourData has a coordinate that is not a number or is out of range")
        contours.append(_Contour(vertices, item.ContourGeometricType == _XOR_TYPE))
    return contours


def _rasterize_roi(
    path: Path, name: str, contours: Sequence[_Contour], slice_axis: int, image: MedicalImage
) -> np.ndarray:
    """Return the boolean mask of the ROI `name` in the shape of `image`."""
    mask = np.zeros(image.shape, bool, order="F")
    slices = np.moveaxis(mask, slice_axis, 0)
    contours_by_slice = defaultdict(list)
    for vertices, is_xor in contours:
        planar_vertices = np.delete(vertices, slice_axis, axis=1)[:, ::-1]
        for slice_index in _find_slice_indices(path, name, vertices[:, slice_axis], slice_axis, image):
            contours_by_slice[slice_index].append(_Contour(planar_vertices, is_xor))
    for slice_index, slice_contours in contours_by_slice.items():
        slices[slice_index] = _rasterize_slice(slice_contours, slices.shape[1:])
    return mask


def _find_slice_indices(
    path: Path, name: str, positions: np.ndarray, slice_axis: int, image: MedicalImage
) -> list[int]:
    """Return the slices that a contour labels, given the `positions` of its vertices along `slice_axis`."""
    assert image.affine is not None
    plane_positions = [positions.mean()]
    if image.acquired_positions and slice_axis == 2:  # an acquired slice can fill several planes of a resampled grid
        slice_affine = np.c_[image.affine[:, :3], image.affine @ [0, 0, positions.mean(), 1]]
        plane_affines = compute_plane_affines(slice_affine, image)
        plane_positions = [np.linalg.solve(image.affine, affine[:, 3])[2] for affine in plane_affines]
    slice_indices = np.rint(plane_positions).astype(int)
    if ((slice_indices < 0) | (slice_indices >= image.shape[slice_axis])).any():
        reason = "outside its slice range"
    elif np.ptp(positions) > 2 * _PLANE_TOLERANCE:
        reason = "oblique to its slices"
    elif (np.abs(slice_indices - plane_positions) > _PLANE_TOLERANCE).any():
        reason = "between two of its slices"
    else:
        return slice_indices.tolist()
    raise InputError(
        path,
        f"is on a different grid than {image.path}: a contour of {name!r} is {reason}, at the slice index "
        f"{positions.mean():.1f}. Pair the RTSTRUCT with the complete series on which it was drawn.",
    )


def _rasterize_slice(contours: Sequence[_Contour], shape: tuple[int, ...]) -> np.ndarray:
    """Combine the contours of one ROI in one slice.

    CLOSEDPLANAR_XOR contours are combined by exclusive or. A CLOSED_PLANAR contour inside another is a hole, and one
    inside a hole is an island, which is how planning systems store them. Partly overlapping ones form their union.
    """
    polygons_by_content = {vertices.tobytes(): vertices for vertices, is_xor in contours if not is_xor}
    polygons = list(polygons_by_content.values())
    depths = [sum(_is_nested(polygon, other) for other in polygons if other is not polygon) for polygon in polygons]
    mask = np.zeros(shape, bool)
    for index in np.argsort(depths):
        is_foreground = depths[index] % 2 == 0
        mask[rasterize_polygon(polygons[index], shape, include_outline=is_foreground)] = is_foreground
    for vertices, is_xor in contours:
        if is_xor:
            mask ^= rasterize_polygon(vertices, shape)
    return mask


def _is_nested(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Return whether the polygon `inner` lies inside the polygon `outer`."""
    if (inner.min(0) < outer.min(0)).any() or (inner.max(0) > outer.max(0)).any():
        return False
    return bool(find_points_in_polygon(inner, outer).mean() >= _MIN_NESTED_FRACTION)
