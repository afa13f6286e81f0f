"""The PNG encoder."""

import io

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from bundles.io.png import write_png


@given(arrays(np.uint8, st.tuples(st.integers(1, 9), st.integers(1, 9), st.sampled_from([1, 3]))))
def test_write_png_round_trips_through_pillow(pixels):
    if pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    file = io.BytesIO()

    write_png(file, pixels, {"key": "value"})

    Image.open(file).verify()
    assert np.array_equal(Image.open(file), pixels)
    assert Image.open(file).info == {"key": "value"}
