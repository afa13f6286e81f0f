"""Removal of abdominal organs from the head."""

import numpy as np
import pytest

from bundles.transforms.abdomen import restrict_to_abdomen
from tests.utils.measurement_phantoms import ORGAN_CLASSES, create_ct_image, create_trunk_with_head


@pytest.mark.parametrize("trunk_slice_count", [21, 30, 100])
def test_restriction_removes_only_head_voxels(trunk_slice_count):
    array, mask = create_trunk_with_head(trunk_slice_count)
    expected = mask.copy()
    expected[..., trunk_slice_count:] = 0
    np.testing.assert_array_equal(restrict_to_abdomen(mask, create_ct_image(array), ORGAN_CLASSES), expected)


def test_restriction_preserves_its_input():
    array, mask = create_trunk_with_head(30)
    restrict_to_abdomen(mask, create_ct_image(array), ORGAN_CLASSES)
    assert mask[..., 30:].any()
