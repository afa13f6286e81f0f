"""Tests of the channel spatial interaction module."""

import pytest

from benchmarks.reference_networks import forward_csi
from shared_networks import CSI
from tests.utils.network_inputs import assert_matches_reference, create_random_inputs


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("channels", "skip_channels"), [(6, None), (4, 6)])
def test_csi_matches_reference(channels, skip_channels, training):
    inputs = create_random_inputs((3, 6, 5, 7), (3, channels, 5, 7))

    assert_matches_reference(CSI(channels, skip_channels), forward_csi, inputs, training)
