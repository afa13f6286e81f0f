"""Detection of overlapping acquisitions, such as contrast phases, within one DICOM series."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from bundles.io.dicom.headers import Tags

Partition = list[np.ndarray]  # the slice indices of each acquisition

_MIN_SLICE_COUNT = 4
_MIN_PAUSE_SECONDS = 10.0
_MIN_OVERLAP_FRACTION = 0.5
# Ratio of slice spacing to SliceThickness. It is at least 2 in one pass of an interleaved series.
_MAX_CONTIGUOUS_RATIO = 1.4
_TIME_PATTERN = re.compile(r"(?:\d{8})?(\d\d):?(\d\d):?(\d\d(?:\.\d+)?)")


def find_acquisitions(slice_tags: Sequence[Tags], positions: np.ndarray) -> Partition:
    """Partition slices into overlapping acquisitions, by AcquisitionNumber, acquisition time or instance order.

    Args:
        slice_tags: tags of each slice. The frames of a multi-frame file are in their stored order.
        positions: position of each slice along the normal in mm, shape (N,).

    Returns:
        The slice indices of each acquisition. Empty for one acquisition, interleaved or not, and for a time series.
    """
    positions = positions.round(2)
    repeat_counts = np.unique(positions, return_counts=True)[1]
    is_mr = slice_tags[0].get("Modality") == "MR"
    has_constant_repeats = repeat_counts.min() == repeat_counts.max() > 1
    is_time_series = np.median(repeat_counts) > 1 if is_mr else has_constant_repeats
    if is_time_series or len(positions) < 2 * _MIN_SLICE_COUNT:
        return []
    thickness = slice_tags[0].get("SliceThickness", 0.0)
    candidates = []
    for partition, is_explicit in _propose_partitions(slice_tags, positions):
        groups = [np.unique(positions[indices]) for indices in partition]
        stacks = [group for group in groups if len(group) >= _MIN_SLICE_COUNT]
        if not is_explicit and len(stacks) < len(groups):
            continue
        if not any(_compute_overlap(*pair) > 0 for pair in combinations(stacks, 2)):
            continue
        # MR acquires interleaved slices in several passes, which may differ in number and time. CT does not.
        if (is_explicit and not is_mr) or not _is_interleaved(stacks, thickness):
            candidates.append(partition)
    full_range_candidates = [partition for partition in candidates if covers_same_range(partition, positions)]
    return next(iter(full_range_candidates + candidates), [])


def covers_same_range(partition: Partition, positions: np.ndarray) -> bool:
    """Return whether each acquisition of `partition` is a volume of mostly the same range of `positions`."""
    groups = [np.unique(positions[indices]) for indices in partition]
    if len(groups) < 2 or min(map(len, groups)) < _MIN_SLICE_COUNT:
        return False
    return all(_compute_overlap(*pair) >= _MIN_OVERLAP_FRACTION for pair in combinations(groups, 2))


def _propose_partitions(slice_tags: Sequence[Tags], positions: np.ndarray) -> Iterator[tuple[Partition, bool]]:
    """Yield each candidate partition, and whether the tags state it rather than only an order of slices."""
    yield _group_indices([tags.get("AcquisitionNumber", 0) for tags in slice_tags]), True
    seconds = np.array([_parse_seconds(tags) for tags in slice_tags])
    if np.isfinite(seconds).all():
        order = np.argsort(seconds, kind="stable")
        pauses = np.flatnonzero(np.diff(seconds[order]) >= _MIN_PAUSE_SECONDS)
        yield np.split(order, pauses + 1), True
        yield _group_indices(seconds.tolist()), False
        yield _split_into_sweeps(np.lexsort((positions, seconds)), positions), False
    if all("InstanceNumber" in tags for tags in slice_tags):
        numbers = [tags["InstanceNumber"] for tags in slice_tags]
        yield _split_into_sweeps(np.argsort(numbers, kind="stable"), positions), False
        if 1 < len(set(numbers)) < len(numbers):  # the numbering may restart with each acquisition
            ranks = np.zeros(len(numbers), int)
            for indices in _group_indices(numbers):
                ranks[indices] = np.unique(positions[indices], return_inverse=True)[1]
            yield _group_indices(ranks.tolist()), False


def _group_indices(values: Sequence[float]) -> Partition:
    """Group the indices of equal `values`, in ascending order of value."""
    groups = defaultdict(list)
    for index, value in enumerate(values):
        groups[value].append(index)
    return [np.array(groups[value]) for value in sorted(groups)]


def _parse_seconds(tags: Tags) -> float:
    """Return the acquisition time in seconds since midnight, or NaN if it is missing."""
    match = _TIME_PATTERN.match(str(tags.get("AcquisitionDateTime") or tags.get("AcquisitionTime", "")))
    return 3600 * int(match[1]) + 60 * int(match[2]) + float(match[3]) if match else np.nan


def _split_into_sweeps(order: np.ndarray, positions: np.ndarray) -> Partition:
    """Split the slice indices `order` wherever the table reverses its direction."""
    steps = np.diff(positions[order]).tolist()
    starts = []
    sweep_step = 0.0
    for index, step in enumerate(steps):
        if step * sweep_step >= 0:
            sweep_step = sweep_step or step
            continue
        # If the next sweep runs backward, its first slice can lie beyond the end of this one.
        continues_backward = index + 1 < len(steps) and abs(steps[index + 1] - step) < 0.1 * abs(step)
        has_overshoot = continues_backward and abs(steps[index - 1] - sweep_step) > 0.1 * abs(sweep_step)
        starts.append(index if has_overshoot else index + 1)
        sweep_step = 0.0
    return np.split(order, starts)


def _compute_overlap(first: np.ndarray, second: np.ndarray) -> float:
    """Return the common range of two sorted position arrays, as a fraction of the longer range."""
    common_range = min(first[-1], second[-1]) - max(first[0], second[0])
    return float(common_range / max(np.ptp(first), np.ptp(second)))


def _is_interleaved(stacks: list[np.ndarray], thickness: float) -> bool:
    """Return whether each stack leaves gaps between its slices, which the other stacks fill uniformly."""
    if all(np.median(np.diff(stack)) <= _MAX_CONTIGUOUS_RATIO * thickness for stack in stacks):
        return False
    distances = np.diff(np.sort(np.concatenate(stacks)))
    return bool(np.isclose(distances, np.median(distances), rtol=0.1).mean() > 0.7)
