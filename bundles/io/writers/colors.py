"""Display colors of the classes."""

from collections.abc import Sequence

import numpy as np

# The Okabe-Ito palette, which is distinguishable with most color vision deficiencies, and two additional colors.
CLASS_COLORS = ("#00c896", "#f0e442", "#56b4e9", "#0072b2", "#e69f00", "#cc79a7", "#d55e00", "#b39dff", "#ffffff")
# From linear sRGB to XYZ with the white point D50, which DICOM prescribes (Bradford adaptation).
_SRGB_TO_XYZ = np.array(
    [[0.436075, 0.385065, 0.143080], [0.222504, 0.716879, 0.060617], [0.013932, 0.097105, 0.714173]]
)


def get_class_color(class_index: int) -> str:
    """Return the color of a foreground class as "#rrggbb". Class indices start at 1, and the colors repeat."""
    return CLASS_COLORS[(class_index - 1) % len(CLASS_COLORS)]


def convert_rgb_to_cielab(rgb: Sequence[int]) -> list[int]:
    """Convert an sRGB color with channels from 0 to 255 to DICOM's 16-bit encoding of CIELab."""
    channels = np.divide(rgb, 255)
    linear_channels = np.where(channels > 0.04045, ((channels + 0.055) / 1.055) ** 2.4, channels / 12.92)
    relative_xyz = _SRGB_TO_XYZ @ linear_channels / _SRGB_TO_XYZ.sum(axis=1)
    x, y, z = np.where(relative_xyz > 216 / 24389, np.cbrt(relative_xyz), (24389 / 27 * relative_xyz + 16) / 116)
    normalized_lab = [(116 * y - 16) / 100, (500 * (x - y) + 128) / 255, (200 * (y - z) + 128) / 255]
    return [round(value * 0xFFFF) for value in normalized_lab]
