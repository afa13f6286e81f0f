"""Reader for CT and MR volumes in DICOM series and multi-frame files."""

import logging
import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from bundles.io.dicom.grid import RegularGrid, fit_grid
from bundles.io.dicom.headers import read_image_header
from bundles.io.dicom.intensities import SliceReader, create_itk_reader, create_stored_value_reader, needs_stored_values
from bundles.io.dicom.planes import GEOMETRY_KEYWORDS, Plane, RepeatedSliceSource, read_planes
from bundles.io.dicom.slice_selection import SliceFrames, get_trigger_time, select_slices
from bundles.io.dicom.stacks import find_stacks
from bundles.io.image import MAX_VOXELS, DicomImage, ImageSource, MedicalImage, QualityFlag, check_size, create_volume
from bundles.io.unsupported_files import log_skipped_files
from bundles.utils.errors import InputError, wrap_read_errors

log = logging.getLogger(__name__)

_MODALITY_NAMES = {"CT": "ct", "MR": "mri"}


def read_dicom_volume(source: ImageSource) -> MedicalImage:
    """Read a DICOM volume onto a regular grid, in the modality's units.

    Returns:
        The volume, with shape (columns, rows, slices) or (columns, rows, slices, frames), as int16 if the values
        allow it and otherwise as float32.

    Raises:
        InputError: if a file is unreadable, geometry tags or slices are missing, or `source` is not one volume.
    """
    path = source.path
    planes = _read_source_planes(source)
    tags = planes[0].tags
    for keyword in GEOMETRY_KEYWORDS:
        if not all(keyword in plane.tags for plane in planes):
            raise InputError(path, f"has slices without {keyword}, so their geometry is undefined.")
    with wrap_read_errors(path, "a DICOM series"):
        check_size(path, (tags["Columns"], tags["Rows"], len(planes)), MAX_VOXELS)
        row_direction, column_direction = np.reshape(tags["ImageOrientationPatient"], (2, 3))
        row_spacing, column_spacing = tags["PixelSpacing"]
        normal = np.cross(row_direction, column_direction)
        axes = np.c_[row_direction * column_spacing, column_direction * row_spacing, normal]
        use_stored_values = any(needs_stored_values(plane.tags) for plane in planes)
        read_slice = create_stored_value_reader(planes) if use_stored_values else create_itk_reader(planes)
        slices, quality_flags = select_slices(path, planes, axes[:, 2], read_slice)
        quality_flags += _report_dropped_slices(source, planes, slices, read_slice)
        origins = np.array([frames[0].tags["ImagePositionPatient"] for frames in slices])
        grid = fit_grid(path, origins, axes, tags.get("SliceThickness") or 1.0)
        array = _assemble_volume(path, slices, grid, read_slice)
    dicom_images = tuple(
        tuple(DicomImage(plane.header.path, plane.frame_index, plane.tags["ImagePositionPatient"]) for plane in volume)
        for volume in zip(*slices, strict=True)
    )
    return create_volume(
        path,
        array,
        grid.affine,
        modality=_MODALITY_NAMES.get(tags.get("Modality", "")),
        slice_axis=2,
        acquired_positions=grid.acquired_positions,
        dicom_images=dicom_images,
        quality_flags=(*grid.quality_flags, *quality_flags),
        legacy_decoder=partial(_assemble_digest_volume, path, planes, slices, grid) if use_stored_values else None,
    )


def _read_source_planes(source: ImageSource) -> list[Plane]:
    """Return the planes that `source` selects, or those of the only volume in a single file."""
    headers = [read_image_header(path) for path in source.files]
    if headers[0].is_2d:
        raise InputError(source.path, "is a 2D image, but this bundle segments CT or MRI volumes.")
    planes = [plane for header in headers for plane in read_planes(header)]
    if source.frames:
        return [planes[index] for index in source.frames]
    if source.members:
        return planes
    stacks, skipped_files = find_stacks(planes)
    if not stacks:
        raise InputError(source.path, f"contains no volume to segment, only {' and '.join(skipped_files)}.")
    if len(stacks) > 1:
        raise InputError(source.path, f"contains {len(stacks)} volumes, such as echoes or phases, expected 1.")
    return stacks[0].planes


def _assemble_volume(path: Path, slices: list[SliceFrames], grid: RegularGrid, read_slice: SliceReader) -> np.ndarray:
    """Decode the slices and resample them to `grid`. The result has shape (columns, rows, slices, frames)."""
    planes = [plane for volume in zip(*slices, strict=True) for plane in volume]
    slice_shape = (planes[0].tags["Rows"], planes[0].tags["Columns"])
    array = np.empty((len(planes), *slice_shape), np.int16)
    with ThreadPoolExecutor() as pool:
        for index, pixels in enumerate(pool.map(read_slice, planes)):
            if array.dtype == np.int16 and (pixels.dtype.kind == "f" or np.abs(pixels).max() >= 2**15):
                array = array.astype(np.float32)
            array[index] = pixels
    return grid.resample_slices(path, array.reshape(-1, len(slices), *slice_shape)).T


def _assemble_digest_volume(
    path: Path, planes: list[Plane], slices: list[SliceFrames], grid: RegularGrid
) -> np.ndarray:
    """Return the volume with ITK's values, from which stored digests were computed."""
    array = _assemble_volume(path, slices, grid, create_itk_reader(planes))
    return array[..., 0] if array.shape[3] == 1 else array


def _report_dropped_slices(
    source: ImageSource, planes: list[Plane], slices: list[SliceFrames], read_slice: SliceReader
) -> list[QualityFlag]:
    """Return a quality flag if the volume omits acquired slices. Exact copies of its slices are only logged."""
    kept_planes = dict.fromkeys(plane for frames in slices for plane in frames)
    dropped_files = list(source.superseded_files) if isinstance(source, RepeatedSliceSource) else []
    copy_count = 0
    for plane in planes:
        if plane in kept_planes:
            continue
        if _is_exact_copy(plane, kept_planes, read_slice):
            copy_count += 1
        else:
            dropped_files.append(plane.header.path)
    if copy_count:
        log.info("%s: skipping exact copies of other slices (%d).", source.path, copy_count)
    if not dropped_files:
        return []
    # File names can identify a patient, so they appear in the log and not in the tables.
    log_skipped_files("slices that another acquisition overlaps or repeats", dropped_files)
    note = (
        f"Dropped {len(dropped_files)} of the images, which another acquisition overlaps or repeats. "
        "The log of the run names their files."
    )
    return [QualityFlag("dropped_slices", note)]


def _is_exact_copy(plane: Plane, candidates: Iterable[Plane], read_slice: SliceReader) -> bool:
    """Return whether one of `candidates` has the position, trigger time and pixels of `plane`."""
    return any(
        math.dist(candidate.tags["ImagePositionPatient"], plane.tags["ImagePositionPatient"]) < 0.1
        and get_trigger_time(candidate) == get_trigger_time(plane)
        and np.array_equal(read_slice(candidate), read_slice(plane))
        for candidate in candidates
    )
