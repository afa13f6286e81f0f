"""Convert between class indices and the label values of the user's dataset."""

from collections.abc import Mapping, Sequence

import numpy as np

_MAX_LABEL_VALUE = np.iinfo(np.uint16).max


def derive_label_values(label_keys: Mapping[str, int], class_count: int) -> tuple[int, ...] | None:
    """Return the value that represents each class in a mask, starting with the background.

    A class with several values gets the smallest. The background is 0 unless `label_keys` gives 0 another meaning.

    Args:
        label_keys: class index of each value ("100"), color ("200,30,30") or name in the label files.
        class_count: number of classes, including the background.

    Returns:
        None if masks hold class indices: the values equal the indices, or a class has only a color or a name.
    """
    values_by_class: dict[int, list[int]] = {class_index: [] for class_index in range(class_count)}
    for label_key, class_index in {"0": 0, **label_keys}.items():
        if class_index in values_by_class and label_key.isdecimal() and int(label_key) <= _MAX_LABEL_VALUE:
            values_by_class[class_index].append(int(label_key))
    if not all(values_by_class.values()):
        return None
    label_values = tuple(min(values) for values in values_by_class.values())
    return None if label_values == tuple(range(class_count)) else label_values


def encode_label_values(mask: np.ndarray, label_values: Sequence[int] | None) -> np.ndarray:
    """Replace each class index in `mask` with its label value.

    Args:
        mask: class indices, of any shape.
        label_values: value of each class, or None to return `mask` itself.

    Returns:
        An array of the same shape: uint8, or uint16 if a label value exceeds 255.
    """
    if label_values is None:
        return mask
    lookup_table = np.array(label_values, np.min_scalar_type(max(label_values)))
    return lookup_table[mask]


def decode_label_values(mask: np.ndarray, label_values: Sequence[int] | None) -> np.ndarray:
    """Invert `encode_label_values`. `mask` must contain only `label_values`; the result is uint8."""
    if label_values is None:
        return mask
    lookup_table = np.zeros(max(label_values) + 1, np.uint8)
    lookup_table[list(label_values)] = np.arange(len(label_values))
    return lookup_table[mask]
