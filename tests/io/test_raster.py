"""Conversion of raster images of any mode and bit depth to 8-bit RGB."""

import gzip
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from bundles.io.raster import read_raster_image
from tests.utils.dicom_files import read_single_image
from tests.utils.phantoms import create_2d_phantom, save_image
from tests.utils.raster_files import (
    GRAY_PATTERN,
    RGB_PATTERN,
    convert_to_12_bits,
    write_overshooting_float_tiff,
    write_rgb_with_itk,
    write_white_is_zero_tiff,
)

IMAGE, LABEL = create_2d_phantom(shape=(60, 90))
GRAY_IMAGE = IMAGE[..., 0]
RGB_12_BIT = convert_to_12_bits(RGB_PATTERN)


def write_12_bit_ppm():
    path = Path("a.ppm")
    path.write_bytes(b"P6 32 24 65535\n" + RGB_12_BIT.astype(">u2").tobytes())
    return path


def insert_exif_chunk(png_path, exif):
    ihdr_end = 33
    data = exif.tobytes().removeprefix(b"Exif\0\0")
    chunk = struct.pack(">I", len(data)) + b"eXIf" + data + struct.pack(">I", zlib.crc32(b"eXIf" + data))
    content = png_path.read_bytes()
    png_path.write_bytes(content[:ihdr_end] + chunk + content[ihdr_end:])


# A function that writes the file, and the expected 8-bit pixels.
SAMPLE_FORMATS = {
    "12-bit color PNG": (lambda: write_rgb_with_itk("a.png", RGB_12_BIT), RGB_PATTERN),
    "12-bit color TIFF": (lambda: write_rgb_with_itk("a.tif", RGB_12_BIT), RGB_PATTERN),
    "12-bit color PPM": (write_12_bit_ppm, RGB_PATTERN),
    "8 bits in 16": (lambda: write_rgb_with_itk("a.png", RGB_PATTERN.astype(np.uint16)), RGB_PATTERN),
    "dark 8-bit color": (lambda: save_image("a.png", RGB_PATTERN // 16), RGB_PATTERN // 16),
    "float color": (lambda: write_rgb_with_itk("a.tif", RGB_PATTERN / np.float32(255)), RGB_PATTERN),
    "float above 1": (write_overshooting_float_tiff, GRAY_PATTERN),
    "float around 0": (lambda: save_image("a.tif", (GRAY_PATTERN / 127.5 - 1).astype(np.float32)), GRAY_PATTERN),
    "8-bit WhiteIsZero": (lambda: write_white_is_zero_tiff(255 - GRAY_PATTERN), GRAY_PATTERN),
    "12-bit WhiteIsZero": (lambda: write_white_is_zero_tiff(4095 - convert_to_12_bits(GRAY_PATTERN)), GRAY_PATTERN),
    "16-bit WhiteIsZero": (lambda: write_white_is_zero_tiff(65535 - GRAY_PATTERN * np.uint16(257)), GRAY_PATTERN),
}


@pytest.mark.parametrize("sample_format", SAMPLE_FORMATS)
def test_sample_format_is_converted_to_8_bits(sample_format):
    write_file, expected = SAMPLE_FORMATS[sample_format]
    assert (read_single_image(write_file(), is_2d=True).array == np.atleast_3d(expected)).all()


@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_orientation_applies_to_high_bit_depth_color(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = write_rgb_with_itk("a.png", RGB_12_BIT)
    insert_exif_chunk(path, exif)
    expected = read_raster_image(save_image("b.png", RGB_PATTERN, exif=exif)).array
    assert np.array_equal(read_raster_image(path).array, expected)


@pytest.mark.parametrize(
    ("name", "image"),
    [
        *((f"{mode}.png", Image.fromarray(IMAGE).convert(mode)) for mode in ("L", "LA", "RGBA")),
        ("cmyk.tif", Image.fromarray(IMAGE).convert("CMYK")),
        ("palette.png", Image.fromarray(IMAGE).quantize(256, Image.Quantize.MEDIANCUT)),
        ("16.png", GRAY_IMAGE.astype(np.uint16) * 257),
        ("16.tif", GRAY_IMAGE.astype(np.uint16) * 257),
        ("12.png", convert_to_12_bits(GRAY_IMAGE)),
        ("float.tif", (GRAY_IMAGE / 255).astype(np.float32)),
    ],
)
def test_pillow_mode_is_converted_to_rgb(name, image):
    assert np.array_equal(read_raster_image(save_image(name, image)).array, IMAGE)


@pytest.mark.parametrize(("file_format", "options"), [("PPM", {}), ("TIFF", {"compression": "tiff_lzw"})])
@pytest.mark.parametrize("pixels", [IMAGE, LABEL])
def test_gzipped_file_matches_uncompressed_file(file_format, options, pixels):
    uncompressed_path = save_image("uncompressed", pixels, format=file_format, **options)
    Path("a.ppm.gz").write_bytes(gzip.compress(uncompressed_path.read_bytes()))
    assert np.array_equal(read_raster_image(Path("a.ppm.gz")).array, read_raster_image(uncompressed_path).array)


def test_1_bit_image_is_scaled_to_255():
    assert np.array_equal(read_raster_image(save_image("a.png", LABEL > 0)).array[..., 1], LABEL * 255)


def test_raster_image_has_no_pixel_spacing():
    assert read_raster_image(save_image("a.png", GRAY_IMAGE)).pixel_mm is None
