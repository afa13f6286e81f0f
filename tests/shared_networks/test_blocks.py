"""Tests of the building blocks."""

import pytest

from benchmarks.reference_networks import upsample_bilinear
from shared_networks import UpConv
from tests.utils.network_inputs import assert_matches_reference, create_random_inputs


@pytest.mark.parametrize("training", [True, False])
def test_upconv_matches_reference(training):
    inputs = create_random_inputs((3, 4, 5, 7))

    assert_matches_reference(UpConv(4, 2), lambda module, x: module.conv(upsample_bilinear(x, 2)), inputs, training)
