"""Raster image files with more than 8 bits per sample or an inverted photometric interpretation."""

import struct
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from tests.utils.phantoms import save_image

RGB_PATTERN = (np.arange(24 * 32 * 3).reshape(24, 32, 3) * 37 % 256).astype(np.uint8)
GRAY_PATTERN = RGB_PATTERN[..., 0]


def convert_to_12_bits(pixels):
    """Scale uint8 `pixels` to [0, 4095], as uint16."""
    return np.rint(pixels * (4095 / 255)).astype(np.uint16)


def write_rgb_with_itk(name, pixels):
    """Write RGB `pixels` of a dtype that Pillow cannot write."""
    sitk.WriteImage(sitk.GetImageFromArray(pixels, isVector=True), name)
    return Path(name)


def write_white_is_zero_tiff(pixels):
    """Write `a.tif` with the PhotometricInterpretation WhiteIsZero."""
    path = save_image("a.tif", pixels)
    black_is_zero_entry = struct.pack("<HHIH", 262, 3, 1, 1)
    white_is_zero_entry = struct.pack("<HHIH", 262, 3, 1, 0)
    path.write_bytes(path.read_bytes().replace(black_is_zero_entry, white_is_zero_entry))
    return path


def write_overshooting_float_tiff():
    """Write `GRAY_PATTERN` to `a.tif` in [0, 1], with 1.03 as its maximum."""
    return save_image("a.tif", (GRAY_PATTERN / 255 + 0.03 * (GRAY_PATTERN == 255)).astype(np.float32))
