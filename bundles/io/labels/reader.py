"""Read the label files of one case and merge them into one array of class indices."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from bundles.io.image import RASTER_SUFFIXES, ImageSource, MedicalImage, get_suffix
from bundles.io.labels.class_mapping import ClassMapping, LabelMetadata, warn_unmapped_names
from bundles.io.labels.formats import read_label_file
from bundles.io.labels.label_map import IGNORE_INDEX, LabelSegment, RawLabelMap
from bundles.io.labels.label_tables import read_attached_table
from bundles.io.labels.raster import get_border_pixels, has_white_border
from bundles.io.labels.segments import (
    BINARY_MASK_VALUES,
    has_multiple_structures,
    map_segments_to_classes,
    rasterize_segments,
)
from bundles.io.labels.structure_names import extract_structure_name, is_default_name
from bundles.io.labels.value_mapping import apply_lookup_table, convert_to_class_indices, map_segment_by_number
from bundles.io.raster import open_raster_image
from bundles.io.reader import check_file
from bundles.utils.errors import InputError


def read_label(
    sources: Sequence[ImageSource],
    image: MedicalImage,
    classes: int | ClassMapping,
    label_ids: Sequence[int] | None = None,
) -> np.ndarray:
    """Read the union of the labels in `sources`.

    Args:
        sources: label files of one case.
        image: image that they belong to.
        classes: the class mapping, or the number of classes including the background.
        label_ids: class index for each value in the files, if they number the classes differently. The label table of
            a file takes precedence.

    Returns:
        Class indices as uint8 in the shape of `image`, with `IGNORE_INDEX` for ignored voxels.

    Raises:
        InputError: if a file is unreadable, is on a different grid, has a value or name without a class, or
            contradicts another file.
    """
    class_mapping = ClassMapping.from_class_count(classes) if isinstance(classes, int) else classes
    if label_ids:
        label_keys = {str(value): class_index for value, class_index in enumerate(label_ids)}
        class_mapping = ClassMapping(class_mapping.classes, label_keys)
    mask = None
    segments = []
    for content in _read_label_files(sources, image, class_mapping):
        if isinstance(content, LabelSegment):
            segments.append(content)
        elif mask is None:
            mask = content.values
        else:
            mask = _merge_label_maps(mask, content, sources[0].path)
    if mask is not None and not segments:
        return mask
    memory_order = "C" if image.is_2d else "F"
    mask = np.zeros(image.shape, np.uint8, memory_order) if mask is None else mask.copy("K")
    class_indices = [
        map_segment_by_number(segment, class_mapping) if class_index is None else class_index
        for segment, class_index in zip(segments, map_segments_to_classes(segments, class_mapping), strict=True)
    ]
    rasterize_segments(mask, segments, class_indices)
    return mask


def is_label_inverted(sources: Sequence[ImageSource], mask: np.ndarray) -> bool:
    """Return whether the white background of a raster label was read as foreground.

    Args:
        sources: label files of one case.
        mask: result of `read_label` for these files.
    """
    if mask.ndim > 2 or np.mean(get_border_pixels(mask) > 0) < 0.95:
        return False
    raster_paths = [source.path for source in sources if get_suffix(source.path) in RASTER_SUFFIXES]
    return any(has_white_border(open_raster_image(path)[0]) for path in raster_paths)


def _read_label_files(
    sources: Sequence[ImageSource], image: MedicalImage, class_mapping: ClassMapping
) -> Iterator[RawLabelMap | LabelSegment]:
    """Yield the segments of each file that names structures, and a mapped label map for every other file."""
    names = [extract_structure_name(source.path, image.path) for source in sources]
    has_file_per_structure = has_multiple_structures(names)
    unmatched_names = tuple(name for name in names if name and class_mapping.find_class(name) is None)
    # TotalSegmentator writes over a hundred files, of which a bundle needs only a few.
    skipped_names = unmatched_names if has_file_per_structure and class_mapping.is_covered_by(names) else ()
    warn_unmapped_names(skipped_names)
    for source, name in zip(sources, names, strict=True):
        if name in skipped_names:
            continue
        is_class_name = bool(name) and name not in unmatched_names
        is_named_by_file = bool(name) and (
            has_file_per_structure or (is_class_name and not class_mapping.label_metadata)
        )
        check_file(source.files[0])
        table = read_attached_table(source.files[0])
        file_mapping = replace(class_mapping, label_metadata=table) if table else class_mapping
        is_binary = (is_named_by_file and is_class_name) or (class_mapping.is_binary and not file_mapping.lookup_table)
        content = read_label_file(source, image, is_binary)
        if isinstance(content, list):
            yield from content
            continue
        if is_named_by_file and (segment := _convert_to_segment(content, name, has_file_per_structure)):
            yield segment
            continue
        if table:
            _check_table_consistency(content, table, class_mapping)
        yield _map_label_file(content, source, image, file_mapping)


def _convert_to_segment(label_map: RawLabelMap, name: str, has_file_per_structure: bool) -> LabelSegment | None:
    """Return `label_map` as the segment `name`, or None if its values identify the classes instead."""
    foreground_values = [value for value in label_map.unique_values if value]
    if len(foreground_values) > 1:
        return None
    value = max(foreground_values, default=0) if label_map.is_indexed else 1
    if not has_file_per_structure and value not in BINARY_MASK_VALUES:
        return None
    return LabelSegment.from_mask(label_map.path, name, value, label_map.values, is_named_by_file=True)


def _map_label_file(
    label_map: RawLabelMap, source: ImageSource, image: MedicalImage, class_mapping: ClassMapping
) -> RawLabelMap:
    """Map `label_map`, which was read from `source`, to class indices."""
    _check_values_have_classes(label_map, class_mapping)
    class_indices = apply_lookup_table(label_map, class_mapping)
    if class_indices is None:
        if class_mapping.is_binary and class_mapping.lookup_table:
            # The table does not apply, but the file may be a binary mask that is anti-aliased or has another color.
            binary_content = read_label_file(source, image, is_binary=True)
            if isinstance(binary_content, RawLabelMap):
                label_map = binary_content
        class_indices = convert_to_class_indices(label_map, class_mapping)
    return RawLabelMap(label_map.path, class_indices, is_mapped=True)


def _check_values_have_classes(label_map: RawLabelMap, class_mapping: ClassMapping) -> None:
    """Raise `InputError` if the label table names a value of `label_map` as a structure that has no class."""
    unmatched_names = class_mapping.unmatched_names
    if not class_mapping.label_metadata or not unmatched_names:
        return
    names = [unmatched_names[key] for key in map(str, label_map.unique_values) if key in unmatched_names]
    if names:
        raise class_mapping.create_unknown_class_error(class_mapping.label_metadata.path, names)


def _check_table_consistency(label_map: RawLabelMap, table: LabelMetadata, class_mapping: ClassMapping) -> None:
    """Raise `InputError` if the file's `table` and the dataset's label metadata map a value to different classes.

    Either can be outdated: a script that renumbers a label often copies its header.
    """
    dataset_metadata = class_mapping.label_metadata
    if not dataset_metadata:
        return
    table_names = dict(table.names)
    dataset_names = dict(dataset_metadata.names)
    for key in map(str, label_map.unique_values):
        if key not in table_names or key not in dataset_names or is_default_name(dataset_names[key]):
            continue
        if class_mapping.find_class(table_names[key]) != class_mapping.find_class(dataset_names[key]):
            raise InputError(
                table.path,
                f"has a label table that names the value {key} {table_names[key]!r}, but {dataset_metadata.path} "
                f"names it {dataset_names[key]!r}. Correct or remove the one that is outdated.",
            )


def _merge_label_maps(mask: np.ndarray, label_map: RawLabelMap, first_path: Path) -> np.ndarray:
    """Return the union of `mask` and `label_map`, or raise `InputError` if they give a voxel different classes."""
    union = np.maximum(mask, label_map.values)
    is_overlap = (mask > 0) & (label_map.values > 0)
    conflict_count = np.count_nonzero(is_overlap & (mask != label_map.values) & (union != IGNORE_INDEX))
    if conflict_count:
        raise InputError(
            label_map.path,
            f"assigns different classes than {first_path.name} to {conflict_count} voxels. "
            "Correct the overlap, or keep only one of the label files.",
        )
    return union
