"""Tests for the slices that the review page shows."""

import io
import zlib
from base64 import b64decode
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from bundles.io.image import create_volume
from bundles.io.raster import create_2d_image
from bundles.models.recipe import Preprocessing
from bundles.visualize.slice_stack import encode_slice_stack
from tests.utils.phantoms import AFFINE, create_2d_phantom, create_ct_phantom

CT_SETTINGS = Preprocessing(modality="ct", window=(-125, 275), spacing=2.0)
RASTER_SETTINGS = Preprocessing(modality="picture", size=64)


def decode_masks(stack):
    contents = [zlib.decompress(b64decode(encoded["mask"])) for encoded in stack["frames"][0]]
    return np.frombuffer(b"".join(contents), np.uint8).reshape(-1, *stack["maskShape"])


def decode_image(stack, slice_index=0):
    return np.array(Image.open(io.BytesIO(b64decode(stack["frames"][0][slice_index]["image"]))))


def test_ct_slices_are_in_radiological_orientation():
    intensities, label = create_ct_phantom()

    stack = encode_slice_stack(create_volume(Path("ct"), intensities, AFFINE), label, CT_SETTINGS)

    expected = label.T[:, ::-1, ::-1]  # from RAS to rows toward posterior and columns toward the left
    assert np.array_equal(decode_masks(stack), expected)
    assert np.abs(decode_image(stack, 3) - expected[3] * (255 / 8)).mean() < 4


def test_slice_numbers_follow_file_axis():
    intensities, label = create_ct_phantom()
    image = create_volume(Path("ct"), intensities, np.diag([2.0, 2, -5, 1]))

    assert encode_slice_stack(image, label, CT_SETTINGS)["sliceNumbers"] == [6, 5, 4, 3, 2, 1]


def test_cine_starts_at_highest_uncertainty():
    intensities, label = (np.stack([array] * 3, -1) for array in create_ct_phantom())
    uncertainty = np.zeros((3, 6))
    uncertainty[2, 4] = 1
    image = create_volume(Path("cine"), intensities, AFFINE)

    assert encode_slice_stack(image, label, CT_SETTINGS, uncertainty.ravel())["start"] == (2, 4)


def test_large_volume_keeps_every_slice_at_lower_resolution(monkeypatch):
    monkeypatch.setattr("bundles.visualize.slice_stack._MAX_VOXEL_COUNT", 1000)
    intensities, label = create_ct_phantom(shape=(512, 512, 3))

    stack = encode_slice_stack(create_volume(Path("ct"), intensities, AFFINE), label, CT_SETTINGS)

    assert decode_masks(stack).shape == (3, 256, 256)


def test_2d_image_is_cropped_to_its_region():
    pixels, label = create_2d_phantom()
    image = replace(create_2d_image(Path("screenshot"), pixels), region=np.s_[10:50, 20:40], pixel_mm=(1.0, 3.0))

    stack = encode_slice_stack(image, label, RASTER_SETTINGS)

    assert decode_image(stack).shape == (40, 20, 3)
    assert np.array_equal(decode_masks(stack)[0], label[10:50, 20:40])
    assert stack["aspectRatio"] == pytest.approx(1.5)
