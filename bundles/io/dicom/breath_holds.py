"""Merging of MR stacks that are stored as one series or file for each breath-hold."""

from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path

from bundles.io.dicom.planes import SkippedFiles, Stack, cluster_by_grid, group_items, merge_stacks

_MAX_SLICES_PER_BREATH_HOLD = 3


def merge_breath_holds(stacks: list[Stack], skipped_files: SkippedFiles) -> list[Stack]:
    """Merge the MR stacks that each hold the slices of one breath-hold. Other stacks are preserved.

    Args:
        stacks: stacks of any modality.
        skipped_files: receives the files of slices that a later series repeats.
    """
    merged_stacks: list[Stack] = []
    for protocol_stacks in group_items(stacks, _get_protocol_key):
        for cluster in cluster_by_grid(protocol_stacks):
            cluster.sort(key=lambda stack: (stack.directory.parent, stack.tags.get("SeriesNumber", 0)))
            repetitions = _resolve_repeated_slices(_split_into_repetitions(cluster), skipped_files)
            merged_stacks += map(merge_stacks, repetitions)
    return merged_stacks


def _get_protocol_key(stack: Stack) -> Hashable:
    """Return a key that the breath-holds of one protocol share, or a unique key for any other stack."""
    slice_count = len(stack.slice_locations)
    is_cine = len(stack.planes) > slice_count
    max_slice_count = _MAX_SLICES_PER_BREATH_HOLD if is_cine else 1
    if stack.tags.get("Modality") != "MR" or not 0 < slice_count <= max_slice_count:
        return stack
    return stack.study_key, stack.echo, is_cine, stack.tags.get("FrameOfReferenceUID"), stack.tags.get("SequenceName")


def _split_into_repetitions(stacks: list[Stack]) -> list[list[Stack]]:
    """Assign each stack to the first repetition that does not yet contain its slice locations."""
    repetitions: list[list[Stack]] = []
    for stack in stacks:
        for repetition in repetitions:
            if not _find_overlapping_stacks(stack, repetition):
                repetition.append(stack)
                break
        else:
            repetitions.append([stack])
    return repetitions


def _resolve_repeated_slices(repetitions: list[list[Stack]], skipped_files: SkippedFiles) -> list[list[Stack]]:
    """Keep each repetition of most slices as a volume, and substitute the other repeated slices into the last one."""
    volumes = repetitions[:1]
    for repetition in repetitions[1:]:
        last_volume = volumes[-1]
        if 2 * len(repetition) > len(last_volume):  # the entire stack was repeated, as in a stress study
            volumes.append(repetition)
            continue
        for stack in repetition:  # a single slice is repeated when its first acquisition failed
            superseded_files: list[Path] = []
            for superseded_stack in _find_overlapping_stacks(stack, last_volume):
                last_volume.remove(superseded_stack)
                superseded_files += superseded_stack.superseded_files
                superseded_files += (plane.header.path for plane in superseded_stack.planes)
            if superseded_files:
                skipped_files["slices that were acquired again"] += superseded_files
            last_volume.append(replace(stack, superseded_files=tuple(superseded_files)))
    return volumes


def _find_overlapping_stacks(stack: Stack, candidates: list[Stack]) -> list[Stack]:
    """Return the `candidates` with a slice within a third of SliceThickness of a slice of `stack`."""
    tolerance_mm = max(stack.tags.get("SliceThickness", 0) / 3, 0.2)
    return [
        candidate
        for candidate in candidates
        if any(
            abs(location - candidate_location) < tolerance_mm
            for location in stack.slice_locations
            for candidate_location in candidate.slice_locations
        )
    ]
