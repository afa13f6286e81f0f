"""Convert the values and colors of a raw label map to class indices."""

from collections.abc import Mapping

import numpy as np

from bundles.io.labels.class_mapping import ClassMapping
from bundles.io.labels.label_map import IGNORE_INDEX, LabelSegment, RawLabelMap, create_label_value_error
from bundles.io.labels.raster import VOID_COLOR, format_color_key
from bundles.io.labels.segments import BINARY_MASK_VALUES, get_segment_number
from bundles.io.labels.structure_names import is_default_name
from bundles.io.reader import is_dicom
from bundles.utils.errors import InputError

_VOID_KEY = format_color_key(*VOID_COLOR)


def apply_lookup_table(label_map: RawLabelMap, class_mapping: ClassMapping) -> np.ndarray | None:
    """Map the colors or values of `label_map` through the lookup table of `class_mapping`.

    Returns:
        Class indices as uint8, or None if `label_map` is mapped already or the table lacks one of its keys.
    """
    if label_map.is_mapped or not class_mapping.lookup_table:
        return None
    table = class_mapping.lookup_table
    max_value = int(label_map.values.max())
    label_keys = _select_label_keys(label_map, table, max_value)
    if label_keys is None:
        return None
    ignored_keys = {_VOID_KEY}
    foreground_value_count = len(label_keys.keys() - {0})
    if not class_mapping.is_binary or foreground_value_count > 1:  # otherwise 255 is the foreground of a binary mask
        ignored_keys.add(str(IGNORE_INDEX))
    if not set(label_keys.values()) <= table.keys() | ignored_keys:
        return None
    class_indices = np.zeros(max_value + 1, np.uint8)
    class_indices[list(label_keys)] = [table.get(key, IGNORE_INDEX) for key in label_keys.values()]
    return class_indices[label_map.values]


def convert_to_class_indices(label_map: RawLabelMap, class_mapping: ClassMapping) -> np.ndarray:
    """Interpret the values of `label_map` as class indices, or as a binary mask if there is one foreground class.

    This is the fallback for `apply_lookup_table`. It also reads the masks that this package writes.

    Returns:
        Class indices as uint8.

    Raises:
        InputError: if a value or color has no class, or if the lookup table assigns other classes to these values.
    """
    values = label_map.values
    if label_map.is_mapped:
        return values
    if not label_map.is_indexed and not class_mapping.lookup_table:
        raise InputError(
            label_map.path,
            "is a color image, but no mapping from colors to classes is defined. Save class indices as gray values "
            "or palette indices, list the colors in a labelmap.txt, or create a bundle with `medseg new`.",
        )
    has_metadata_table = bool(class_mapping.lookup_table and class_mapping.label_metadata)
    if label_map.is_indexed and not class_mapping.has_remapped_indices and not has_metadata_table:
        class_count = len(class_mapping.classes)
        max_value = values.max()
        if max_value < class_count:
            return values.astype(np.uint8, copy=False)
        may_be_binary_mask = class_mapping.is_binary and max_value in BINARY_MASK_VALUES
        if may_be_binary_mask and ((values == 0) | (values == max_value)).all():
            return (values > 0).view(np.uint8)
        if not _find_out_of_range_values(label_map, class_count):
            return values.astype(np.uint8, copy=False)
    raise _create_unmapped_values_error(label_map, class_mapping)


def map_segment_by_number(segment: LabelSegment, class_mapping: ClassMapping) -> int:
    """Return the class index of a segment whose name matches no class, or 0 if the segment is empty.

    Raises:
        InputError: if the number has no class, or if the number in a 3D Slicer default name differs from the value.
    """
    if not segment.mask.size:
        return 0
    segment_number = get_segment_number(segment)
    if class_mapping.is_binary and str(segment_number) not in class_mapping.lookup_table:
        return 1
    has_number_in_name = is_default_name(segment.name) and segment.name[-1:].isdigit()
    if not segment.has_value and not has_number_in_name:
        raise class_mapping.create_unknown_class_error(segment.path, [segment.name])
    has_other_value = segment.has_value and segment_number != segment.value
    if has_other_value and segment.name.startswith("Segment") and not is_dicom(segment.path):
        raise InputError(
            segment.path,
            f"gives {segment.name} the value {segment.value}, expected {segment_number}, so its class is ambiguous. "
            f"Rename each segment to its class: {', '.join(class_mapping.classes[1:])}.",
        )
    label_map = RawLabelMap(segment.path, np.array([segment_number]))
    class_indices = apply_lookup_table(label_map, class_mapping)
    if class_indices is None:
        class_indices = convert_to_class_indices(label_map, class_mapping)
    return int(class_indices[0])


def _select_label_keys(label_map: RawLabelMap, table: Mapping[str, int], max_value: int) -> Mapping[int, str] | None:
    """Return the key to look up for each value: its color if `table` has all colors, or else the stored value."""
    colors = label_map.colors
    if colors and all(key in table or key == _VOID_KEY for key in colors.values()):
        has_duplicate_colors = len(set(colors.values())) < len(colors)
        if label_map.is_indexed and has_duplicate_colors:  # the palette does not distinguish the indices
            return {value: str(value) for value in colors}
        return colors
    if not label_map.is_indexed:
        return None
    if all(str(value) in table for value in range(max_value + 1)):  # avoids the pass over all voxels below
        return {value: str(value) for value in range(max_value + 1)}
    return {value: str(value) for value in label_map.unique_values}


def _find_out_of_range_values(label_map: RawLabelMap, class_count: int) -> list[int]:
    """Return the values of `label_map` that are neither a class index nor `IGNORE_INDEX`."""
    return [value for value in label_map.unique_values if value >= class_count and value != IGNORE_INDEX]


def _create_unmapped_values_error(label_map: RawLabelMap, class_mapping: ClassMapping) -> InputError:
    """Return an error that lists the values or colors without a class, and the valid ones."""
    table = class_mapping.lookup_table
    if not table:
        class_count = len(class_mapping.classes)
        invalid_keys = [str(value) for value in _find_out_of_range_values(label_map, class_count)]
        expected = "0 and 1, or 0 and 255" if class_mapping.is_binary else f"integers from 0 to {class_count - 1}"
        return create_label_value_error(label_map.path, invalid_keys, expected)
    if label_map.is_indexed:
        label_keys = [str(value) for value in label_map.unique_values]
    else:
        label_keys = list((label_map.colors or {}).values())
    invalid_keys = [key for key in label_keys if key not in table]
    table_source = class_mapping.label_metadata.path.name if class_mapping.label_metadata else "the bundle"
    expected = f"the values that {table_source} lists: {'; '.join(table)}"
    return create_label_value_error(label_map.path, invalid_keys, expected)
