"""Tests for converting label values to class indices without label metadata."""

import numpy as np
import pytest

from bundles import UserError
from bundles.io.labels import IGNORE_INDEX
from tests.utils.label_files import read_volume_label
from tests.utils.phantoms import create_ct_phantom, save_image

IMAGE, LABEL = create_ct_phantom()


def read_saved_label(values, class_count):
    return read_volume_label([save_image("a.nii", values)], save_image("image.nii", IMAGE), class_count)


@pytest.mark.parametrize(("values", "listed_values"), [(LABEL + 3, "9, 10, 11"), (LABEL / 2, "0.5")])
def test_values_without_class_are_rejected(values, listed_values):
    with pytest.raises(UserError, match=f"a.nii: .*outside the classes: {listed_values}"):
        read_saved_label(values, class_count=9)


def test_value_255_is_ignored_in_multiclass_label():
    values = np.where(LABEL == 3, np.uint8(255), LABEL)

    assert np.array_equal(read_saved_label(values, class_count=9), np.where(LABEL == 3, IGNORE_INDEX, LABEL))


def test_value_255_is_foreground_in_binary_label():
    assert np.array_equal(read_saved_label((LABEL == 3) * np.uint8(255), class_count=2), LABEL == 3)
