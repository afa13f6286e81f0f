"""Conversion of 2D images of any dtype and intensity range to 8-bit RGB."""

from pathlib import Path

import numpy as np

from bundles.utils.errors import InputError

# Fraction of the nominal range by which resizing or sharpening can overshoot in a floating-point image.
_MAX_OVERSHOOT = 0.1
_UINT16_MAX = 65535


def convert_to_uint8(path: Path, pixels: np.ndarray, inverted: bool = False) -> np.ndarray:
    """Scale the nominal intensity range of `pixels` to [0, 255].

    Args:
        path: file name for error messages.
        pixels: array of any shape and real dtype.
        inverted: whether the lowest value is displayed as white. If so, the result is inverted.

    Raises:
        InputError: if a pixel is not finite.
    """
    if pixels.dtype == np.uint8:
        return 255 - pixels if inverted else pixels
    pixel_min = float(pixels.min())
    pixel_max = float(pixels.max())
    if not np.isfinite([pixel_min, pixel_max]).all():
        raise InputError(path, "has NaN or infinite pixels. Replace them, for example with 0.")
    range_min, range_max = _infer_nominal_range(pixels, pixel_min, pixel_max)
    if inverted and pixels.dtype.kind != "f" and range_max - pixel_min < (range_max - range_min) / 4:
        # Data of a low bit depth was inverted over a higher bit depth.
        return convert_to_uint8(path, int(range_max) - pixels.astype(np.int64))
    shifted_pixels = pixels.astype(np.float32) - np.float32(range_min) if range_min else pixels
    scale = np.float32(255 / (range_max - range_min))
    scaled_pixels = np.rint(shifted_pixels * scale).clip(0, 255).astype(np.uint8)
    return 255 - scaled_pixels if inverted else scaled_pixels


def convert_to_rgb(path: Path, pixels: np.ndarray) -> np.ndarray:
    """Return a copy of grayscale, RGB or RGBA `pixels` with shape (H, W, 3). Alpha is dropped.

    Raises:
        InputError: if the shape is not (H, W), (H, W, 1), (H, W, 3) or (H, W, 4). The message names `path`.
    """
    if pixels.ndim not in (2, 3) or (pixels.ndim == 3 and pixels.shape[2] not in (1, 3, 4)):
        raise InputError(
            path, f"has the shape {pixels.shape}, expected (height, width) or (height, width, 3) for a 2D image."
        )
    color_channels = np.atleast_3d(pixels)[..., :3]
    return np.broadcast_to(color_channels, (*pixels.shape[:2], 3)).copy()


def convert_legacy_pixels(path: Path, pixels: np.ndarray) -> np.ndarray:
    """Convert `pixels` to 8-bit RGB as version 0.2 did, which treated every dtype as unsigned integers.

    See `MedicalImage.legacy_decoder`.
    """
    if pixels.dtype == np.uint8 or pixels.min() < 0 or pixels.max() > _UINT16_MAX:
        return convert_to_rgb(path, convert_to_uint8(path, pixels))
    scale = np.float32(255 / _infer_unsigned_max(pixels, float(pixels.max())))
    return convert_to_rgb(path, np.rint(pixels * scale).astype(np.uint8))


def _infer_nominal_range(pixels: np.ndarray, pixel_min: float, pixel_max: float) -> tuple[float, float]:
    """Return the conventional intensity range that `pixels` fit, or their actual range if they fit none."""
    if pixels.dtype.kind == "f" and (pixels % 1).any():
        for range_max in (1, 255):
            tolerance = _MAX_OVERSHOOT * range_max
            if -tolerance <= pixel_min and range_max / 8 < pixel_max <= (1 + _MAX_OVERSHOOT) * range_max:
                return 0, range_max
    elif pixel_min >= 0 and pixel_max <= _UINT16_MAX:
        return 0, _infer_unsigned_max(pixels, pixel_max)
    elif pixel_min < 0:
        for half_range in (2**7, 2**11, 2**15):  # signed integers that span their full range
            if -half_range <= pixel_min < -0.7 * half_range and 0 < pixel_max < half_range:
                return -half_range, half_range - 1
    if pixel_max > pixel_min:
        return pixel_min, max(pixel_max, pixel_min + 1e-9)
    return pixel_min, pixel_min + 1


def _infer_unsigned_max(pixels: np.ndarray, pixel_max: float) -> int:
    """Return the maximum of the effective bit depth. Cameras store 10, 12 or 14 bits in 16."""
    if pixel_max > 255 and not (pixels % 257).any():  # 8-bit data that was scaled to 16 bits
        return _UINT16_MAX
    return next(2**bit_depth - 1 for bit_depth in (1, 8, 10, 12, 14, 16) if pixel_max <= 2**bit_depth - 1)
