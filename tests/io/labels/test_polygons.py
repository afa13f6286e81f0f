"""Tests for polygon rasterization."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bundles.io.labels.polygons import rasterize_polygon

draw = pytest.importorskip("skimage.draw")

SHAPE = (30, 40)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(seed=st.integers(0, 10**6), vertex_count=st.integers(3, 12), margin=st.sampled_from([0, 5, 200]))
def test_polygon_matches_scikit_image(seed, vertex_count, margin):
    vertices = np.random.default_rng(seed).uniform(-margin, 40 + margin, (vertex_count, 2))
    vertices = np.floor(vertices) + (vertices % 1).clip(0.02, 0.98)  # a vertex near a pixel center is snapped to it

    assert np.array_equal(rasterize_polygon(vertices, SHAPE), draw.polygon2mask(SHAPE, vertices[:, ::-1]))


def test_outline_through_pixel_centers_is_included():
    diamond = np.array([[10, 5], [15, 10], [10, 15], [5, 10]]) + 0.001
    rows, columns = np.indices(SHAPE)

    assert np.array_equal(rasterize_polygon(diamond, SHAPE), abs(rows - 10) + abs(columns - 10) <= 5)
