"""Tests for decoding labels in raster formats."""

import numpy as np
import pytest
from PIL import Image

from bundles import UserError
from tests.utils.label_files import create_palette_image, read_2d_label
from tests.utils.phantoms import create_2d_phantom, save_image

IMAGE, LABEL = create_2d_phantom(shape=(40, 50))
LABEL_WITH_IGNORED_PIXELS = np.where(np.arange(50) < 4, np.uint8(255), LABEL)
VOC_LABEL = create_palette_image(LABEL_WITH_IGNORED_PIXELS, [0, 0, 0, 128, 0, 0, *bytes(3 * 253), 224, 224, 192])


def colorize_label(background_color, foreground_color):
    return np.array([background_color, foreground_color], np.uint8)[LABEL]


def read_saved_label(file_name, content, class_count=2, **options):
    return read_2d_label([save_image(file_name, content, **options)], save_image("image.png", IMAGE), class_count)


BINARY_ENCODINGS = {
    "01.png": LABEL,
    "0255.png": LABEL * 255,
    "1bit.png": LABEL > 0,
    "16bit.png": LABEL.astype(np.uint16) * 65535,
    "float.tif": LABEL.astype(np.float32),
    "white.png": colorize_label([0, 0, 0], [255, 255, 255]),
    "ones.png": colorize_label([0, 0, 0], [1, 1, 1]),
    "red.png": colorize_label([0, 0, 0], [128, 0, 0]),
    "opaque.png": colorize_label([0, 0, 0, 255], [255, 255, 255, 255]),
    "layer.png": colorize_label([255, 255, 255, 0], [0, 0, 0, 180]),
    "palette.png": create_palette_image(LABEL, [0, 0, 0, 128, 0, 0]),
    "reversed.png": create_palette_image(1 - LABEL, [255, 255, 255, 0, 0, 0]),
    "viridis.png": create_palette_image(LABEL, [68, 1, 84, 253, 231, 37]),
    "lossy.jpg": LABEL * 255,
    "slicer.nii.gz": LABEL.T[..., None],
}


@pytest.mark.parametrize("file_name", BINARY_ENCODINGS)
def test_binary_mask_is_independent_of_encoding(file_name):
    assert np.array_equal(read_saved_label(file_name, BINARY_ENCODINGS[file_name]), LABEL)


def test_palette_indices_are_class_indices():
    indices = LABEL + 2 * LABEL[::-1]
    palette_image = create_palette_image(indices, list(range(12, 0, -1)))

    assert np.array_equal(read_saved_label("a.png", palette_image, class_count=4), indices)


@pytest.mark.parametrize("intensity", [15, 38, 128, 254])
def test_single_gray_intensity_is_foreground(intensity):
    assert np.array_equal(read_saved_label("a.png", LABEL * np.uint8(intensity)), LABEL)


@pytest.mark.parametrize("color", [(255, 255, 255), (100, 100, 100), (200, 30, 30)])
def test_antialiased_mask_is_thresholded_at_half_coverage(color):
    disk = np.hypot(*(np.indices((80, 100)) - 40.3)) < 25
    downsampled = Image.fromarray(disk[..., None] * np.array(color, np.uint8)).reduce(2)
    coverage = disk.reshape(40, 2, 50, 2).mean((1, 3))

    mask = read_saved_label("a.png", downsampled)

    assert mask[coverage > 0.5].all()
    assert not mask[coverage < 0.5].any()


def test_dark_color_in_jpeg_is_foreground():
    mask = read_saved_label("a.jpg", colorize_label([0, 0, 0], [128, 0, 0]), quality=90)

    assert np.mean(mask != LABEL) < 0.005


@pytest.mark.parametrize(
    "content", [LABEL_WITH_IGNORED_PIXELS, VOC_LABEL, VOC_LABEL.convert("RGB")], ids=["gray", "palette", "rgb"]
)
def test_void_pixels_map_to_ignore_index(content):
    assert np.array_equal(read_saved_label("a.png", content), LABEL_WITH_IGNORED_PIXELS)


@pytest.mark.parametrize(
    ("file_name", "content", "expected_message"),
    [
        ("two.png", LABEL + LABEL[::-1] * 2, "outside the classes: 2"),
        ("gray.png", np.maximum(LABEL * 255, LABEL[::-1] * 128), "outside the classes: 128"),
        ("photo.png", IMAGE, "outside the classes"),
        ("small.png", LABEL[1:], r"different grid .* \(39, 50\), expected \(40, 50\)"),
    ],
)
def test_invalid_binary_mask_is_rejected(file_name, content, expected_message):
    with pytest.raises(UserError, match=f"{file_name}: .*{expected_message}"):
        read_saved_label(file_name, content)


def test_multiclass_color_label_requires_color_mapping():
    with pytest.raises(UserError, match="no mapping from colors to classes"):
        read_saved_label("a.png", colorize_label([0, 0, 0], [0, 200, 0]), class_count=3)
