"""Inferring classes from the values and colors of labels that declare no names."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from bundles.apps.label_analysis import CaseEncodings, LabelEncoding
from bundles.io.label_values import derive_label_values
from bundles.io.labels import IGNORE_INDEX
from bundles.io.labels.label_map import MIN_GRAY_VALUE
from bundles.io.labels.raster import VOID_COLOR, format_color_key
from bundles.io.mask_writer import select_label_values
from bundles.utils.errors import InputError

_MAX_COLOR_COUNT = 32  # more colors come from anti-aliasing, or from random palettes
_MAX_SINGLE_CLASS_COLOR_RANGE = 64  # of any uint8 channel
_BINARY_FOREGROUND_KEYS = {"1", "255", "65535"}


def infer_unnamed_classes(
    cases: Sequence[CaseEncodings], encodings: Sequence[LabelEncoding], is_2d: bool
) -> tuple[tuple[str, ...], dict[str, int]]:
    """Make each value or color a class, unless it stands for the background or for ignored voxels.

    Args:
        cases: the encodings of each case.
        encodings: the distinct encodings of all cases.
        is_2d: whether the cases are 2D images rather than volumes.

    Returns:
        The class names, including the background, and the class index of each value and color.

    Raises:
        InputError: if there are several classes and a label is anti-aliased.
    """
    antialiased_path = next((case.path for case in cases if case.solid_colors), None)
    if antialiased_path and _compute_solid_color_range(cases) > _MAX_SINGLE_CLASS_COLOR_RANGE:
        raise _create_antialiasing_error(antialiased_path)
    use_palette_indices = _are_colors_ambiguous(cases, encodings)
    keys = {encoding: encoding.label_key for encoding in encodings}
    if use_palette_indices:
        keys |= {encoding: str(encoding.palette_index) for encoding in encodings if encoding.palette_index is not None}
    nonzero_keys = _sort_nonzero_keys(keys)
    if sum("," in key for key in nonzero_keys) > _MAX_COLOR_COUNT:
        raise _create_antialiasing_error(max(cases, key=lambda case: len(case.samples)).path)

    label_keys = _find_non_foreground_keys(cases, keys, nonzero_keys)
    foreground_keys = [key for key in nonzero_keys if key not in label_keys]
    keys_cooccur = any(len({keys[encoding] for encoding in case.samples} & {*foreground_keys}) > 1 for case in cases)
    if not keys_cooccur and (len(foreground_keys) <= 1 or set(foreground_keys) <= _BINARY_FOREGROUND_KEYS):
        label_keys |= dict.fromkeys(foreground_keys, 1)
        return _create_class_names(label_keys, 2 if encodings else 1, is_2d), label_keys
    if antialiased_path:
        raise _create_antialiasing_error(antialiased_path)
    label_keys |= {key: class_index for class_index, key in enumerate(foreground_keys, start=1)}
    if not use_palette_indices:
        label_keys = _find_palette_keys(encodings, label_keys) | label_keys
    return _create_class_names(label_keys, len(foreground_keys) + 1, is_2d), label_keys


def _compute_solid_color_range(cases: Sequence[CaseEncodings]) -> float:
    """Return the largest range of any channel among the foreground colors of the anti-aliased masks."""
    samples = [colors for case in cases for colors in case.solid_colors if len(colors)]
    if not samples:
        return 0
    low, high = np.percentile(np.concatenate(samples), [2, 98], axis=0)
    return float((high - low).max())


def _are_colors_ambiguous(cases: Sequence[CaseEncodings], encodings: Sequence[LabelEncoding]) -> bool:
    """Return whether palette indices must identify the classes.

    Colors are preferred, because PNG optimizers renumber the palette of each file.
    """
    palette_colors = {encoding.label_key for encoding in encodings if encoding.palette_index is not None}
    if len(palette_colors) > _MAX_COLOR_COUNT:
        return True
    for case in cases:
        indices = {encoding.palette_index for encoding in case.samples}
        colors = {encoding.label_key for encoding in case.samples}
        if len(indices) > len(colors):
            return True
    return False


def _sort_nonzero_keys(keys: Mapping[LabelEncoding, str]) -> list[str]:
    """Return the distinct keys other than "" and "0", sorted by their lowest palette index and then by value."""
    palette_indices: dict[str, int] = {}
    for encoding, key in keys.items():
        palette_index = encoding.palette_index or 0
        palette_indices[key] = min(palette_index, palette_indices.get(key, palette_index))
    nonzero_keys = palette_indices.keys() - {"", "0"}
    return sorted(nonzero_keys, key=lambda key: (palette_indices[key], [int(value) for value in key.split(",")]))


def _find_non_foreground_keys(
    cases: Sequence[CaseEncodings], keys: Mapping[LabelEncoding, str], nonzero_keys: Sequence[str]
) -> dict[str, int]:
    """Return the class index of those of `nonzero_keys` that stand for the background or for ignored voxels."""
    label_keys = {}
    if format_color_key(*VOID_COLOR) in nonzero_keys:
        label_keys[format_color_key(*VOID_COLOR)] = IGNORE_INDEX
    border_counts = Counter(keys[case.border_encoding] for case in cases if case.border_encoding)
    if border_counts and not any(case.has_zero_value for case in cases):
        border_key = max(border_counts, key=border_counts.__getitem__)
        if border_key in nonzero_keys:
            label_keys[border_key] = 0
    if _uses_ignore_index(cases, nonzero_keys):
        label_keys.setdefault(str(IGNORE_INDEX), IGNORE_INDEX)
    return label_keys


def _uses_ignore_index(cases: Sequence[CaseEncodings], nonzero_keys: Sequence[str]) -> bool:
    """Return whether 255 occurs with class numbers. Alone, or with other gray levels, it is a foreground value."""
    class_numbers = {key for key in nonzero_keys if key.isdigit() and int(key) < MIN_GRAY_VALUE}
    if str(IGNORE_INDEX) not in nonzero_keys or not class_numbers:
        return False
    keys_by_case = ({encoding.label_key for encoding in case.samples} - {"0"} for case in cases)
    return len(class_numbers) > 1 or any(keys > {str(IGNORE_INDEX)} for keys in keys_by_case)


def _find_palette_keys(encodings: Sequence[LabelEncoding], label_keys: Mapping[str, int]) -> dict[str, int]:
    """Return the class of each palette index if all labels use one index for each class, other than its class index."""
    foreground = [encoding for encoding in encodings if 0 < label_keys.get(encoding.label_key, 0) < IGNORE_INDEX]
    pairs = {(encoding.palette_index, label_keys[encoding.label_key]) for encoding in foreground}
    palette_keys = {str(palette_index): class_index for palette_index, class_index in pairs if palette_index}
    is_one_to_one = len(palette_keys) == len(pairs) == len(set(palette_keys.values()))
    if not is_one_to_one or all(palette_index == class_index for palette_index, class_index in pairs):
        return {}
    return dict(sorted(palette_keys.items()))


def _create_class_names(label_keys: Mapping[str, int], class_count: int, is_2d: bool) -> tuple[str, ...]:
    """Name each foreground class after the value that it has in the bundle's masks."""
    label_values = select_label_values(derive_label_values(label_keys, class_count), class_count, is_2d)
    return ("background", *(f"class {value}" for value in (label_values or range(class_count))[1:]))


def _create_antialiasing_error(path: Path) -> InputError:
    """Return the error for an anti-aliased label file in a dataset with several classes."""
    return InputError(
        path,
        "has blended colors along its edges, but the dataset has several classes. Save the labels as PNG, without "
        "anti-aliasing, and resize them with nearest-neighbor interpolation.",
    )
