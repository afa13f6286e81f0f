"""The precision of values in tables."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bundles.metrics.measurement_rows import round_value


@pytest.mark.parametrize(
    ("value", "expected"),
    [(1523.4567, "1523.5"), (57.31234, "57.31"), (-98.7654, "-98.77"), (0.0123456, "0.01235"), (123456, "123456")],
)
def test_rounding_keeps_four_significant_digits(value, expected):
    assert str(round_value(value)) == expected


@given(st.floats(-1e7, 1e7, allow_subnormal=False))
def test_rounding_error_is_relative(value):
    assert round_value(value) == pytest.approx(value, rel=5.1e-4)
