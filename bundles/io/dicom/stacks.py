"""Grouping of DICOM images into volumes.

A series does not always correspond to a volume: one series can contain a localizer and several echoes, and a cine can
span many series. The images are first split by series, grid and contrast, and complementary stacks are then merged.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from bundles.io.dicom.acquisitions import covers_same_range, find_acquisitions
from bundles.io.dicom.breath_holds import merge_breath_holds
from bundles.io.dicom.headers import get_image_types
from bundles.io.dicom.pixels import read_dicom_pixels
from bundles.io.dicom.planes import Plane, SkippedFiles, Stack, cluster_by_grid, group_items, is_parallel, merge_stacks
from bundles.io.dicom.projections import is_projection, is_thick_slab
from bundles.utils.errors import InputError

_GRID_KEYWORDS = ("Rows", "Columns", "ImageOrientationPatient", "PixelSpacing")
_CONTRAST_KEYWORDS = ("EchoNumbers", "EchoTime", "InversionTime", "DiffusionBValue")
_NON_MAGNITUDE_TYPES = {"P", "PHASE", "PHASE MAP", "R", "REAL", "I", "IMAGINARY", "VELOCITY", "P_FFE", "R_FFE", "I_FFE"}
_LOCALIZER_DESCRIPTION = re.compile(r"locali[sz]er|scout|topogram|survey|surview|scanogram", re.IGNORECASE)
_MAX_LOCALIZER_SLICE_COUNT = 3  # in one orientation; also applies to screen captures
_PROJECTION_REASON = "projections (MIP, MinIP, thick slab or rendering), which distort volumes"


def find_stacks(planes: Iterable[Plane]) -> tuple[list[Stack], SkippedFiles]:
    """Group CT and MR planes into volumes.

    Returns:
        One stack for each volume, and the files that belong to no volume, by the reason for skipping them.
    """
    skipped_files: SkippedFiles = defaultdict(list)
    stacks: list[Stack] = []
    for series_planes in group_items(planes, _get_series_key):
        stacks += _split_series(series_planes, skipped_files)
    stacks = [acquisition for stack in stacks for acquisition in _split_acquisitions(stack)]
    stacks = _filter_stacks(stacks, _get_thick_slab_reason, skipped_files)
    stacks = merge_breath_holds(stacks, skipped_files)
    studies_with_volumes = {stack.study_key for stack in stacks if len(stack.slice_locations) > 1}

    def get_single_slice_reason(stack: Stack) -> str:
        return "single slices" if len(stack.slice_locations) == 1 and stack.study_key in studies_with_volumes else ""

    return _filter_stacks(stacks, get_single_slice_reason, skipped_files), skipped_files


def _split_series(planes: list[Plane], skipped_files: SkippedFiles) -> list[Stack]:
    """Split one series by grid, parent path and contrast, and drop the images that are not slices of a volume."""
    type_stacks = [Stack(type_planes) for type_planes in group_items(planes, _get_image_type_key)]
    type_stacks = _filter_stacks(type_stacks, _get_image_type_reason, skipped_files)
    grid_stacks = _split_by_grid([plane for stack in type_stacks for plane in stack.planes])
    grid_stacks = _filter_stacks(grid_stacks, partial(_get_localizer_reason, series_stacks=grid_stacks), skipped_files)
    stacks = []
    for grid_stack in grid_stacks:
        for stack in _split_by_parent_path(grid_stack):
            stacks += _split_by_contrast(stack)
    return stacks


def _filter_stacks(
    stacks: list[Stack], get_skip_reason: Callable[[Stack], str], skipped_files: SkippedFiles
) -> list[Stack]:
    """Return the stacks whose skip reason is empty, and add the files of the others to `skipped_files`."""
    kept_stacks = []
    for stack in stacks:
        if reason := get_skip_reason(stack):
            skipped_files[reason] += (plane.header.path for plane in stack.planes)
        else:
            kept_stacks.append(stack)
    return kept_stacks


def _get_series_key(plane: Plane) -> Hashable:
    """Return the key of a plane's series. The parent path substitutes for a missing SeriesInstanceUID."""
    series_id = plane.tags.get("SeriesInstanceUID") or _get_parent_path(plane)
    return series_id, *map(plane.tags.get, ("PatientID", "StudyInstanceUID", "SeriesNumber", "Modality"))


def _get_parent_path(plane: Plane) -> Path:
    """Return the multi-frame file or the directory that contains a plane."""
    return plane.header.path if plane.header.frame_count > 1 else plane.header.directory


def _get_image_type_key(plane: Plane) -> Hashable:
    """Return the SOP class, ImageType and ComplexImageComponent of a plane."""
    return plane.header.sop_class_name, plane.tags.get("ImageType"), plane.tags.get("ComplexImageComponent")


def _get_image_type_reason(stack: Stack) -> str:
    """Return the reason to skip a stack whose header declares it unsuitable for segmentation, or ""."""
    image_types = get_image_types(stack.tags)
    if "LOCALIZER" in image_types:
        return "localizers"
    if is_projection(stack.tags):
        return _PROJECTION_REASON
    component_types = {*image_types[2:], stack.tags.get("ComplexImageComponent")}
    if stack.tags.get("Modality") == "MR" and _NON_MAGNITUDE_TYPES & component_types:
        return "phase images"
    is_secondary_capture = "Secondary Capture" in stack.planes[0].header.sop_class_name
    if is_secondary_capture and len(stack.slice_locations) <= _MAX_LOCALIZER_SLICE_COUNT:
        return "screen captures"
    if not stack.has_geometry and {"DERIVED", "SECONDARY"} & set(image_types):
        return "screen captures"
    return ""


def _get_localizer_reason(stack: Stack, series_stacks: list[Stack]) -> str:
    """Return the reason to skip a localizer that ImageType does not declare, or ""."""
    slice_count = len(stack.slice_locations)
    max_slice_count = max(len(other.slice_locations) for other in series_stacks)
    has_multiple_grids = len(series_stacks) > 1

    has_localizer_description = _LOCALIZER_DESCRIPTION.search(str(stack.tags.get("SeriesDescription", "")))
    if has_localizer_description and (slice_count <= _MAX_LOCALIZER_SLICE_COUNT or has_multiple_grids):
        return "localizers"

    # A few images that are not parallel to any larger stack of their series.
    is_small = len(stack.planes) <= _MAX_LOCALIZER_SLICE_COUNT and slice_count < max_slice_count
    larger_stacks = [other for other in series_stacks if len(other.slice_locations) > slice_count]
    is_parallel_to_volume = stack.has_geometry and any(is_parallel(stack, other) for other in larger_stacks)
    if is_small and not is_parallel_to_volume:
        return "localizers"

    is_three_plane_series = len(series_stacks) >= 3 and 0 < max_slice_count <= 3 * _MAX_LOCALIZER_SLICE_COUNT
    return "localizers" if is_three_plane_series and len(stack.planes) == slice_count else ""


def _get_thick_slab_reason(stack: Stack) -> str:
    """Return the reason to skip a thick-slab projection, or ""."""
    return _PROJECTION_REASON if is_thick_slab(stack.tags, stack.slice_locations) else ""


def _split_by_grid(planes: list[Plane]) -> list[Stack]:
    """Return one stack for each grid. Grouping by exact tag values first reduces the comparisons with tolerance."""
    exact_groups = group_items(planes, lambda plane: tuple(map(plane.tags.get, _GRID_KEYWORDS)))
    return [merge_stacks(cluster) for cluster in cluster_by_grid(map(Stack, exact_groups))]


def _split_by_parent_path(stack: Stack) -> list[Stack]:
    """Separate complete copies and unrelated images with the same UID, but keep a series in several paths intact."""
    volumes: list[tuple[dict[Hashable, Plane], list[Plane]]] = []
    for path_planes in group_items(stack.planes, _get_parent_path):
        planes_by_key = {_get_slice_key(plane): plane for plane in path_planes}
        for volume_planes_by_key, volume_planes in volumes:
            if _is_complementary(planes_by_key, volume_planes_by_key):
                volume_planes_by_key.update(planes_by_key)
                volume_planes += path_planes
                break
        else:
            volumes.append((planes_by_key, path_planes))
    return [Stack(volume_planes) for _, volume_planes in volumes]


def _get_slice_key(plane: Plane) -> Hashable:
    """Return the position, trigger time and contrast, which identify a plane within a series."""
    return plane.position, *map(plane.tags.get, ("TriggerTime", *_CONTRAST_KEYWORDS))


def _is_complementary(first: dict[Hashable, Plane], second: dict[Hashable, Plane]) -> bool:
    """Return whether two sets of planes are disjoint, or overlap partially and match in the first common plane."""
    common_keys = [key for key in first if key in second]
    if not common_keys:
        return True
    return first.keys() != second.keys() and _has_equal_pixels(first[common_keys[0]], second[common_keys[0]])


def _has_equal_pixels(first: Plane, second: Plane) -> bool:
    """Return whether two planes have equal pixels, or one is unreadable."""
    try:
        first_pixels = read_dicom_pixels(first.header.path)[first.frame_index]
        second_pixels = read_dicom_pixels(second.header.path)[second.frame_index]
    except InputError:
        return True  # the corrupt file stays in its series, so that reading the series reports it
    return np.array_equal(first_pixels, second_pixels)


def _split_by_contrast(stack: Stack) -> list[Stack]:
    """Return one stack for each contrast, such as an echo. Parameters that vary only between slices are ignored."""
    positions = [plane.position for plane in stack.planes]
    position_count = len(set(positions))
    varying_keywords = []
    for keyword in _CONTRAST_KEYWORDS:
        values = [plane.tags.get(keyword) for plane in stack.planes]
        if len(set(zip(positions, values, strict=True))) > 1.5 * position_count:
            varying_keywords.append(keyword)
    groups = group_items(stack.planes, lambda plane: tuple(map(plane.tags.get, varying_keywords)))
    if len(groups) == 1:
        return [stack]
    groups.sort(key=lambda group: [np.ravel(group[0].tags.get(keyword, 0))[0] for keyword in varying_keywords])
    return [Stack(group, echo) for echo, group in enumerate(groups, start=1)]


def _split_acquisitions(stack: Stack) -> list[Stack]:
    """Return one stack for each acquisition, if several cover the same range, as contrast phases do."""
    if not stack.has_geometry:
        return [stack]
    partition = find_acquisitions([plane.tags for plane in stack.planes], stack.positions)
    if not covers_same_range(partition, stack.positions):
        return [stack]
    return [
        replace(stack, planes=[stack.planes[index] for index in sorted(indices)], acquisition=number)
        for number, indices in enumerate(partition, start=1)
    ]
