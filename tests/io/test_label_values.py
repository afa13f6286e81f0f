"""Conversion between class indices and the user's label values."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bundles.io.label_values import derive_label_values, encode_label_values


@pytest.mark.parametrize(
    ("label_keys", "class_count", "expected"),
    [
        ({}, 3, None),
        ({"1": 1, "2": 2, "255": 255}, 3, None),
        ({"2": 1, "3": 2}, 3, (0, 2, 3)),
        ({"100": 1, "200": 2, "4": 255, "femur": 1}, 3, (0, 100, 200)),
        ({"2": 1, "1": 2}, 3, (0, 2, 1)),
        ({"7": 1, "5": 1, "9": 0}, 2, (0, 5)),
        ({"0": 1, "1": 2, "2": 0}, 3, (2, 0, 1)),
        ({"500": 1, "600": 2}, 3, (0, 500, 600)),
        ({"100": 1, "200,30,30": 2}, 3, None),
    ],
)
def test_derive_label_values_returns_smallest_value_of_each_class(label_keys, class_count, expected):
    assert derive_label_values(label_keys, class_count) == expected


@given(st.lists(st.integers(1, 65535), min_size=1, max_size=8, unique=True))
def test_encoding_inverts_label_keys(values):
    label_keys = {str(value): class_index for class_index, value in enumerate(values, start=1)}
    mask = np.arange(len(values) + 1, dtype=np.uint8)

    encoded = encode_label_values(mask, derive_label_values(label_keys, len(mask)))

    assert encoded.tolist() == [0, *values]
    assert encoded.dtype == (np.uint8 if max(values) <= 255 else np.uint16)
