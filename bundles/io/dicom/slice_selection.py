"""Selection of the plane for each slice location and time point of a DICOM volume."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bundles.io.dicom.acquisitions import find_acquisitions
from bundles.io.dicom.grid import is_uniformly_spaced
from bundles.io.dicom.intensities import SliceReader
from bundles.io.dicom.planes import Plane, compute_normal_positions
from bundles.io.image import QualityFlag
from bundles.utils.errors import InputError

SliceFrames = list[Plane]  # the planes at one slice location, in temporal order

_LOCATION_TOLERANCE_MM = 0.05
_MIN_FRAME_FRACTION = 0.75  # fraction of its frames that a cine slice needs for the others to be substituted


def select_slices(
    path: Path, planes: Sequence[Plane], normal: np.ndarray, read_slice: SliceReader
) -> tuple[list[SliceFrames], list[QualityFlag]]:
    """Sort planes by location and time, drop duplicates and overlaps, and substitute missing cine frames.

    Args:
        path: name of the volume in error messages.
        planes: all planes of the volume.
        normal: unit normal of the slices, in LPS.
        read_slice: returns the pixels of a plane.

    Returns:
        The same number of planes for each slice location, ascending along `normal`, and the quality flags.

    Raises:
        InputError: if a location has missing or extra frames that cannot be resolved.
    """
    slices = _remove_duplicates(_group_by_location(planes, normal), read_slice)
    slices = _remove_overlap(slices, normal)
    return _equalize_frame_counts(path, slices, normal)


def get_trigger_time(plane: Plane) -> float:
    """Return TriggerTime in ms, rounded to three decimals, or 0 if it is missing."""
    return round(plane.tags.get("TriggerTime", 0), 3)


def _get_instance_number(plane: Plane) -> int:
    """Return InstanceNumber, or 0 if it is missing."""
    return plane.tags.get("InstanceNumber", 0)


def _get_temporal_key(plane: Plane) -> tuple[float, int, int]:
    """Return the sort key for the planes at one location."""
    return get_trigger_time(plane), _get_instance_number(plane), plane.frame_index


def _group_by_location(planes: Sequence[Plane], normal: np.ndarray) -> list[SliceFrames]:
    """Group and sort planes by position. File names and instance numbers do not reliably give the spatial order."""
    positions = compute_normal_positions(planes, normal)
    order = np.argsort(positions, kind="stable")
    boundaries = np.flatnonzero(np.diff(positions[order]) > _LOCATION_TOLERANCE_MM) + 1
    return [
        sorted((planes[index] for index in indices), key=_get_temporal_key) for indices in np.split(order, boundaries)
    ]


def _remove_duplicates(slices: list[SliceFrames], read_slice: SliceReader) -> list[SliceFrames]:
    """Drop planes that repeat a position, time and pixels. SOPInstanceUID is ignored: some tools reuse one UID."""

    def deduplicate_frames(frames: SliceFrames) -> SliceFrames:
        planes_by_time = {get_trigger_time(plane): plane for plane in frames}  # the last acquisition takes precedence
        if len(planes_by_time) > 1 or len(frames) == 1:
            return list(planes_by_time.values())
        return list({read_slice(plane).tobytes(): plane for plane in frames}.values())

    # An empty slice at the end of a stack can be identical in every frame, so the middle slice is tested first.
    middle_frames = slices[len(slices) // 2]
    has_equal_frame_counts = all(len(frames) == len(middle_frames) for frames in slices)
    if has_equal_frame_counts and len(deduplicate_frames(middle_frames)) == len(middle_frames):
        return slices
    return [deduplicate_frames(frames) for frames in slices]


def _remove_overlap(slices: list[SliceFrames], normal: np.ndarray) -> list[SliceFrames]:
    """Keep the longer of partially overlapping acquisitions. Mixing them would blur anatomy that moved."""
    planes = [plane for frames in slices for plane in frames]
    stored_planes = sorted(planes, key=lambda plane: plane.frame_index)
    stored_positions = compute_normal_positions(stored_planes, normal)
    partition = find_acquisitions([plane.tags for plane in stored_planes], stored_positions)
    locations = compute_normal_positions([frames[0] for frames in slices], normal)
    is_regular = len({len(frames) for frames in slices}) == 1 and is_uniformly_spaced(locations)
    if not partition and (is_regular or stored_planes[0].tags.get("Modality") == "MR"):
        return slices

    acquisition_indices = {
        stored_planes[plane_index]: acquisition_index
        for acquisition_index, plane_indices in enumerate(partition)
        for plane_index in plane_indices
    }
    planes_by_acquisition = defaultdict(list)
    for plane in planes:
        acquisition_key = acquisition_indices.get(plane, plane.tags.get("AcquisitionNumber"))
        planes_by_acquisition[acquisition_key].append(plane)

    kept_planes: list[Plane] = []
    covered_ranges: list[tuple[float, float]] = []
    for acquisition_planes in sorted(planes_by_acquisition.values(), key=len, reverse=True):
        positions = compute_normal_positions(acquisition_planes, normal)
        range_starts, range_ends = np.reshape(covered_ranges, (-1, 2)).T
        is_after_start = positions[:, None] > range_starts - _LOCATION_TOLERANCE_MM
        is_before_end = positions[:, None] < range_ends + _LOCATION_TOLERANCE_MM
        is_covered = (is_after_start & is_before_end).any(1)
        kept_planes += (acquisition_planes[index] for index in np.flatnonzero(~is_covered))
        covered_ranges.append((positions.min(), positions.max()))
    return [frames[:1] for frames in _group_by_location(kept_planes, normal)]


def _equalize_frame_counts(
    path: Path, slices: list[SliceFrames], normal: np.ndarray
) -> tuple[list[SliceFrames], list[QualityFlag]]:
    """Give each location the median frame count. The nearest frame in time substitutes for a missing one."""
    frame_counts = [len(frames) for frames in slices]
    if min(frame_counts) == max(frame_counts):
        return slices, []
    expected_count = sorted(frame_counts)[len(frame_counts) // 2]
    if expected_count == 1:
        return [frames[-1:] for frames in slices], []

    expected_times = np.array([get_trigger_time(plane) for plane in slices[frame_counts.index(expected_count)]])
    equalized_slices = []
    for frames in slices:
        if len(frames) % expected_count == 0:  # if the entire slice was repeated, keep its last acquisition
            last_frames = sorted(frames, key=_get_instance_number)[-expected_count:]
            equalized_slices.append(sorted(last_frames, key=get_trigger_time))
            continue
        times = np.array([get_trigger_time(plane) for plane in frames])
        has_distinct_times = len(set(times)) == len(times) and len(set(expected_times)) == expected_count
        if not has_distinct_times or len(frames) < _MIN_FRAME_FRACTION * expected_count:
            location = compute_normal_positions(frames, normal)[0]
            raise InputError(
                path,
                f"has {len(frames)} images at {location:.1f} mm, expected {expected_count} as at most slice "
                "locations. Add the missing images, or remove the extra ones.",
            )
        equalized_slices.append([frames[np.abs(times - time).argmin()] for time in expected_times])
    if min(frame_counts) == expected_count:
        return equalized_slices, []
    note = "Some slices lack frames, for which the nearest frames in time were substituted."
    return equalized_slices, [QualityFlag("gaps", note)]
