"""Tests for tracing the contours of a 2D mask."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

pytest.importorskip("contourpy")
pytest.importorskip("skimage")

from skimage.draw import polygon2mask

from bundles.io.writers.contours import trace_contours

VERTEX_OFFSET = (1e-3, 2e-3)  # moves the zero-width channels off the pixel centers


@given(arrays(bool, st.tuples(st.integers(1, 12), st.integers(1, 12)), fill=st.nothing()))
def test_filled_contours_equal_mask(mask):
    filled_mask = np.zeros_like(mask)
    for polygon in trace_contours(mask):
        filled_mask |= polygon2mask(mask.shape, polygon[:, ::-1] + VERTEX_OFFSET)

    assert np.array_equal(filled_mask, mask)
