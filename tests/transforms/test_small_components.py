"""Tests for the removal of small connected components."""

import numpy as np

from bundles.utils.masks import remove_small_components
from tests.utils.phantoms import create_ct_phantom


def test_small_components_are_removed():
    label = create_ct_phantom()[1]
    mask = label.copy()
    mask[0, 0, 0] = 3
    mask[-1, -1, -2:] = 5

    remove_small_components(mask, min_size_ratio=0.2)

    assert np.array_equal(mask, label)
