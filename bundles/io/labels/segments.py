"""Map named segments to class indices, and rasterize them into one label map."""

import re
from collections.abc import Sequence

import numpy as np

from bundles.io.labels.class_mapping import ClassMapping, warn_unmapped_names
from bundles.io.labels.label_map import IGNORE_INDEX, LabelSegment
from bundles.io.labels.structure_names import is_default_name, normalize_structure_name, strip_trailing_number
from bundles.utils.errors import InputError

BINARY_MASK_VALUES = (0, 1, 255, 65535)  # values that encode background or foreground, but no particular class

_MIN_VISIBLE_FRACTION = 0.02  # of a segment's voxels, after overlaps are resolved


def has_multiple_structures(names: Sequence[str]) -> bool:
    """Return whether `names` denote different structures, as opposed to numbered instances of one structure."""
    structures = {normalize_structure_name(strip_trailing_number(name)) for name in names if not is_default_name(name)}
    return len(structures) > 1


def get_segment_number(segment: LabelSegment) -> int:
    """Return the number in a default name, such as 5 for 3D Slicer's `Segment_5`, or else the segment's value."""
    match = re.search(r"\d+$", segment.name) if is_default_name(segment.name) else None
    return int(match[0]) if match else segment.value


def map_segments_to_classes(segments: Sequence[LabelSegment], class_mapping: ClassMapping) -> list[int | None]:
    """Match segments to the classes of `class_mapping` by name.

    Returns:
        The class index of each segment, or None for a segment that must be mapped by its number.

    Raises:
        InputError: if a nonempty segment has a name that matches no class and cannot be mapped by number.
    """
    class_indices = [_find_segment_class(segment, class_mapping) for segment in segments]
    named_segments = [segment for segment in segments if not is_default_name(segment.name)]
    unmatched_segments = [
        segment
        for segment, class_index in zip(segments, class_indices, strict=True)
        if class_index is None and segment in named_segments
    ]
    nonempty_segments = [segment for segment in unmatched_segments if segment.mask.size]
    unmatched_names = list(dict.fromkeys(segment.name for segment in nonempty_segments))
    if class_mapping.is_covered_by([segment.name for segment in named_segments]):
        warn_unmapped_names(tuple(unmatched_names))
        return [
            0 if segment in unmatched_segments else class_index
            for segment, class_index in zip(segments, class_indices, strict=True)
        ]
    if unmatched_names:
        has_foreground_match = not set(class_indices) <= {None, 0, IGNORE_INDEX}
        if has_foreground_match or not _can_map_by_number(unmatched_segments, unmatched_names, class_mapping):
            raise class_mapping.create_unknown_class_error(nonempty_segments[0].path, unmatched_names)
    return class_indices


def rasterize_segments(mask: np.ndarray, segments: Sequence[LabelSegment], class_indices: Sequence[int]) -> None:
    """Write segments into a label map, in place.

    Where segments overlap, the smaller one takes precedence, as for a tumor inside its organ. If the segments have a
    drawing order, the later one does, unless that hides a segment. `IGNORE_INDEX` takes precedence over all classes.

    Args:
        mask: label map in the shape of the image.
        segments: segments to write.
        class_indices: class index of each segment. Background segments are skipped.

    Raises:
        InputError: if other classes overwrite more than 98% of a segment.
    """
    voxel_counts = [np.count_nonzero(segment.mask) for segment in segments]
    write_order = [index for index in range(len(segments)) if class_indices[index] and voxel_counts[index]]
    write_order.sort(
        key=lambda index: (class_indices[index] == IGNORE_INDEX, -voxel_counts[index], class_indices[index])
    )
    ordered_segments = [(segments[index], class_indices[index]) for index in write_order]
    if any(segment.drawing_order for segment in segments):
        drawn_segments = sorted(ordered_segments, key=lambda pair: (pair[1] == IGNORE_INDEX, pair[0].drawing_order))
        if _write_segments(mask, drawn_segments) is None:
            return
    if hidden_segment := _write_segments(mask, ordered_segments):
        raise InputError(
            hidden_segment.path,
            f"has the segment {hidden_segment.name!r} completely covered by other segments, but a voxel can have only "
            "one class. Remove the duplicate segment.",
        )


def _write_segments(mask: np.ndarray, segments: Sequence[tuple[LabelSegment, int]]) -> LabelSegment | None:
    """Write pairs of a segment and its class index in order, and return a segment that others hide, if any."""
    for segment, class_index in segments:
        mask[segment.bounding_box][segment.mask] = class_index
    for segment, class_index in segments:
        final_values = mask[segment.bounding_box][segment.mask]
        visible_count = np.count_nonzero((final_values == class_index) | (final_values == IGNORE_INDEX))
        if visible_count < _MIN_VISIBLE_FRACTION * final_values.size:
            return segment
    return None


def _find_segment_class(segment: LabelSegment, class_mapping: ClassMapping) -> int | None:
    """Return the class index for the segment's name. A default name must equal a class name exactly."""
    if is_default_name(segment.name) and segment.name not in class_mapping.classes:
        return None
    return class_mapping.find_class(segment.name)


def _can_map_by_number(segments: Sequence[LabelSegment], names: Sequence[str], class_mapping: ClassMapping) -> bool:
    """Return whether `segments`, whose `names` match no class, have an unambiguous class without their names."""
    if all(segment.is_named_by_file for segment in segments):
        return class_mapping.is_binary or any(segment.value not in BINARY_MASK_VALUES for segment in segments)
    return class_mapping.has_default_names or (class_mapping.is_binary and not has_multiple_structures(names))
