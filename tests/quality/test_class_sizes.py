import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bundles.quality.class_sizes import ClassSize, compute_size_factors, fit_volume_priors, measure_class_sizes


def test_class_sizes_are_maximum_over_frames():
    mask = np.zeros((12, 12, 12, 2), np.uint8)
    mask[4:6, 4:6, 4:6, 0] = 1
    mask[4:7, 4:7, 4:7, 1] = 1
    mask[8:10, 8:10, :2, 0] = 2

    assert measure_class_sizes(mask, 0.02, 3) == (
        ClassSize(27, pytest.approx(0.54), is_truncated=False),
        ClassSize(8, pytest.approx(0.16), is_truncated=True),
        ClassSize(),
    )


@given(st.floats(0.01, 500), st.floats(0.01, 500))
def test_size_factor_is_monotonic_in_volume(first_ml, second_ml):
    priors = fit_volume_priors([[ClassSize(1000, volume)] for volume in range(50, 150, 10)])
    smaller_factor, larger_factor = (
        compute_size_factors([ClassSize(1000, volume)], priors)[0] for volume in sorted([first_ml, second_ml])
    )

    assert 0 < smaller_factor <= larger_factor + 1e-12 <= 1 + 1e-9
