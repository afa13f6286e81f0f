"""Pixel values and pixel spacing of 2D DICOM images."""

import numpy as np
import pytest
from PIL import Image

from tests.utils.dicom_files import create_ultrasound_region, read_single_image, write_ultrasound
from tests.utils.phantoms import create_2d_phantom
from tests.utils.raster_files import convert_to_12_bits

pytest.importorskip("pydicom", minversion="3")

GRAY_8_BIT = create_2d_phantom()[0][..., 0].copy()
GRAY_8_BIT[0, :2] = 0, 255  # spans the full range, so that min-max scaling preserves it
GRAY_12_BIT = convert_to_12_bits(GRAY_8_BIT)


@pytest.mark.parametrize(
    ("pixels", "photometric", "bits"),
    [
        (4095 - GRAY_12_BIT, "MONOCHROME1", 12),
        (4095 - GRAY_12_BIT, "MONOCHROME1", 16),
        (65535 - GRAY_12_BIT, "MONOCHROME1", 16),
        (2047 - GRAY_12_BIT.astype(np.int16), "MONOCHROME1", 12),
        (GRAY_12_BIT.astype(np.int16), "MONOCHROME2", 16),
        (GRAY_12_BIT.astype(np.int16) - 2048, "MONOCHROME2", 12),
        (GRAY_12_BIT.astype(np.int16) - 300, "MONOCHROME2", 16),
        ((GRAY_8_BIT.astype(np.int16) - 128).astype(np.int8), "MONOCHROME2", 8),
    ],
)
def test_inverted_or_signed_pixels_are_converted_to_8_bits(pixels, photometric, bits):
    image = read_single_image(write_ultrasound("a.dcm", pixels, photometric, bits), is_2d=True)
    assert np.array_equal(image.array[..., 0], GRAY_8_BIT)


@pytest.mark.parametrize("photometric", ["YBR_FULL", "YBR_FULL_422"])
def test_ybr_is_converted_to_rgb(photometric):
    rgb = np.random.default_rng(0).integers(40, 200, (16, 8, 3), np.uint8).repeat(2, 1)
    samples = np.array(Image.fromarray(rgb).convert("YCbCr"))
    if photometric == "YBR_FULL_422":
        samples = np.dstack([samples[:, ::2, 0], samples[:, 1::2, 0], samples[:, ::2, 1], samples[:, ::2, 2]])
    path = write_ultrasound("a.dcm", rgb, "RGB", PhotometricInterpretation=photometric, PixelData=samples.tobytes())
    assert np.abs(read_single_image(path, is_2d=True).array - rgb.astype(int)).max() <= 3


def test_pixel_spacing_is_read_from_header():
    path = write_ultrasound("a.dcm", GRAY_8_BIT, PixelSpacing=[0.1, 0.3])
    assert read_single_image(path, is_2d=True).pixel_mm == (0.1, 0.3)


def test_regions_with_different_spacings_give_no_pixel_spacing():
    regions = [
        create_ultrasound_region((0, 64), (0, 32), spacing_cm=0.01),
        create_ultrasound_region((0, 64), (32, 64), spacing_cm=0.02),
    ]
    path = write_ultrasound("a.dcm", GRAY_8_BIT, SequenceOfUltrasoundRegions=regions)
    assert read_single_image(path, is_2d=True).pixel_mm is None
