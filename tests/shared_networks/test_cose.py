"""Tests of the cascaded conv-SE module."""

import pytest

from benchmarks.reference_networks import forward_cose
from shared_networks import CoSE
from tests.utils.network_inputs import assert_matches_reference, create_random_inputs


@pytest.mark.parametrize("training", [True, False])
def test_cose_matches_reference(training):
    inputs = create_random_inputs((3, 32, 5, 7))

    assert_matches_reference(CoSE(32), forward_cose, inputs, training)
