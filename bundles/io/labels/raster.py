"""Decode labels in raster formats: grayscale, RGB, palette, or a layer with a transparent background."""

from pathlib import Path

import numpy as np
from PIL import Image

from bundles.io.labels.label_map import IGNORE_INDEX, MIN_GRAY_VALUE, RawLabelMap, convert_to_unsigned
from bundles.utils.errors import InputError

VOID_COLOR = (224, 224, 192)  # Pascal VOC's color for the ignored boundary around each object

_MIN_FOREGROUND_INTENSITY = 32  # of an anti-aliased mask
_MIN_WHITE_INTENSITY = 224
_MAX_EDGE_FRACTION = 0.2  # of the pixels of an anti-aliased mask
_MAX_DISCRETE_COLORS = 8  # more colors or intensities in a binary mask indicate anti-aliasing or compression
_MAX_COLORS = 2**16


def decode_label_map(path: Path, raster: Image.Image) -> RawLabelMap:
    """Decode the intensities, palette indices or colors of a label without thresholding.

    Args:
        path: label file.
        raster: its decoded content.

    Raises:
        InputError: if it has non-integer values or more than 65,536 colors.
    """
    if _is_grayscale(raster):
        return RawLabelMap(path, _decode_grayscale(path, raster))
    if raster.mode == "P":
        return _decode_palette_indices(path, raster)
    rgb = _remove_alpha(np.array(raster.convert("RGBA")))
    if _has_equal_channels(rgb):
        return RawLabelMap(path, rgb[..., 0].copy())
    color_ids = (rgb[..., 0].astype(np.uint32) << 16) | (rgb[..., 1].astype(np.uint32) << 8) | rgb[..., 2]
    unique_ids = np.union1d(color_ids[color_ids > 0], np.zeros(1, np.uint32))
    if len(unique_ids) > _MAX_COLORS:
        raise InputError(
            path,
            f"has {len(unique_ids):,} colors, expected at most {_MAX_COLORS:,} in a label. "
            "If it is an image, remove it from the labels.",
        )
    colors = {value: format_color_key(*color_id.to_bytes(3)) for value, color_id in enumerate(unique_ids.tolist())}
    return RawLabelMap(path, np.searchsorted(unique_ids, color_ids).astype(np.uint16), colors, is_indexed=False)


def decode_binary_mask(path: Path, raster: Image.Image) -> RawLabelMap:
    """Decode a label with one foreground class, which any single color or gray intensity represents.

    Args:
        path: label file.
        raster: its decoded content.

    Returns:
        The thresholded mask, or the unmapped intensities if they are not a binary mask.

    Raises:
        InputError: if it has several distinct foreground colors or non-integer values.
    """
    if _is_grayscale(raster):
        return _threshold_intensities(path, _decode_grayscale(path, raster), raster)
    rgba = np.array(raster.convert("RGBA"))
    alpha = rgba[..., 3]
    if _has_transparent_background(alpha):
        return _create_binary_label_map(path, alpha > alpha.max() // 2)
    intensities = _compute_brightness(rgba)
    if raster.format == "JPEG" or _has_equal_channels(rgba):
        return _threshold_intensities(path, intensities, raster)
    color_ids = rgba.view(np.uint32)[..., 0]
    foreground_ids = np.unique(color_ids[intensities > 0])
    void_id = np.frombuffer(bytes([*VOID_COLOR, 255]), np.uint32)[0]
    is_ignored = None
    if void_id in foreground_ids:
        is_ignored = color_ids == void_id
        intensities[is_ignored] = 0
        foreground_ids = foreground_ids[foreground_ids != void_id]
    color_count = len(foreground_ids)
    if raster.mode == "P" and color_count == 2 and intensities.min() > 0:  # without black, index 0 is the background
        return _create_binary_label_map(path, np.array(raster) > 0)
    if 1 < color_count <= _MAX_DISCRETE_COLORS and not _has_intermediate_values_only_at_edges(intensities):
        raise InputError(
            path,
            f"has {color_count} colors besides black, expected 1 for one foreground class. "
            "Create a multi-class bundle with `medseg new`.",
        )
    return _create_binary_label_map(path, intensities > intensities.max() // 2, is_ignored)


def is_antialiased(raster: Image.Image) -> bool:
    """Return whether the intermediate intensities of a mask result from anti-aliasing or lossy compression."""
    if _is_grayscale(raster):
        return raster.mode == "L" and _has_antialiased_edges(np.array(raster), raster)
    rgba = np.array(raster.convert("RGBA"))
    if rgba[..., 3].min() == 0:
        return False
    return _has_antialiased_edges(_compute_brightness(rgba), raster)


def sample_solid_colors(raster: Image.Image) -> np.ndarray:
    """Return up to 1000 RGB colors, of shape (N, 3), from the uniform foreground regions of an anti-aliased mask."""
    rgb = np.array(raster.convert("RGB"))
    local_minimum, local_maximum = _compute_local_range(_compute_brightness(rgb))
    is_uniform = local_maximum - local_minimum < 8
    colors = rgb[is_uniform & (local_minimum > _MIN_FOREGROUND_INTENSITY)]
    return colors[:: len(colors) // 1000 + 1]


def has_white_border(raster: Image.Image) -> bool:
    """Return whether more than 95% of the border pixels are nearly white."""
    border_colors = get_border_pixels(np.array(raster.convert("RGB")))
    return bool(np.mean(border_colors.min(-1) >= _MIN_WHITE_INTENSITY) > 0.95)


def get_border_pixels(values: np.ndarray) -> np.ndarray:
    """Return the first and last rows and columns of an array of shape (H, W, ...), concatenated."""
    return np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])


def format_color_key(red: int, green: int, blue: int) -> str:
    """Return the label key of a color: "red,green,blue", or the intensity alone for a gray."""
    return str(red) if red == green == blue else f"{red},{green},{blue}"


def _decode_grayscale(path: Path, raster: Image.Image) -> np.ndarray:
    """Return the intensities of a single-channel image as uint8 or uint16."""
    return convert_to_unsigned(path, np.array(raster.convert("L") if raster.mode == "1" else raster))


def _decode_palette_indices(path: Path, raster: Image.Image) -> RawLabelMap:
    """Return the indices of a palette image, with the color of every index that occurs."""
    indices = np.array(raster)
    # A crop keeps the palette and its transparency, so Pillow converts all 256 indices to their displayed colors.
    palette_image = raster.crop((0, 0, 256, 1))
    palette_image.frombytes(bytes(range(256)))
    palette = _remove_alpha(np.array(palette_image.convert("RGBA")))[0].tolist()
    colors = {index: format_color_key(*palette[index]) for index in np.unique(indices).tolist()}
    return RawLabelMap(path, indices, colors)


def _threshold_intensities(path: Path, intensities: np.ndarray, raster: Image.Image) -> RawLabelMap:
    """Threshold a binary mask at half its maximum, and leave any other `intensities` unmapped."""
    if intensities.dtype == np.uint8:
        nonzero_values = np.flatnonzero(_compute_histogram(intensities)[1:]) + 1
        maximum = int(nonzero_values.max(initial=0))
        if maximum >= MIN_GRAY_VALUE and (len(nonzero_values) == 1 or _has_antialiased_edges(intensities, raster)):
            return _create_binary_label_map(path, intensities > maximum // 2)
    return RawLabelMap(path, intensities)


def _has_antialiased_edges(intensities: np.ndarray, raster: Image.Image) -> bool:
    """Return whether there are intermediate intensities on only a few pixels, as JPEG and anti-aliasing produce."""
    histogram = _compute_histogram(intensities)
    unique_values = np.flatnonzero(histogram)
    maximum = unique_values[-1]
    if maximum < _MIN_FOREGROUND_INTENSITY:
        return False
    max_edge_count = _MAX_EDGE_FRACTION * intensities.size
    has_white = maximum >= _MIN_WHITE_INTENSITY
    if len(unique_values) > _MAX_DISCRETE_COLORS and (has_white or raster.format == "JPEG"):
        midpoint = maximum // 2
        foreground_intensity = 256 if has_white else midpoint + histogram[midpoint:].argmax()
        edge_count = histogram[foreground_intensity // 8 : foreground_intensity * 7 // 8].sum()
        return bool(edge_count < max_edge_count)
    if len(unique_values) <= 2 or histogram[1:maximum].sum() >= max_edge_count:
        return False
    return _has_intermediate_values_only_at_edges(intensities)


def _has_intermediate_values_only_at_edges(intensities: np.ndarray) -> bool:
    """Return whether there are intensities between black and the maximum, and they form edges instead of areas."""
    is_intermediate = (intensities >= MIN_GRAY_VALUE) & (intensities < intensities.max())
    intermediate_values = intensities[is_intermediate]
    if not intermediate_values.size or not np.ptp(intermediate_values):  # a single value may be a thin structure
        return False
    local_minimum, local_maximum = _compute_local_range(intensities)
    uniform_fraction = np.mean(local_minimum[is_intermediate] == local_maximum[is_intermediate])
    brighter_neighbor_fraction = np.mean(local_maximum[is_intermediate] > intermediate_values)
    return bool(uniform_fraction < 0.01 and brighter_neighbor_fraction > 0.4)


def _compute_histogram(intensities: np.ndarray) -> np.ndarray:
    """Return the pixel count of each of the 256 values of a uint8 array."""
    return np.array(Image.fromarray(intensities).histogram())


def _compute_local_range(intensities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and the maximum of every 3x3 neighborhood."""
    from scipy import ndimage

    return ndimage.minimum_filter(intensities, 3), ndimage.maximum_filter(intensities, 3)


def _compute_brightness(rgb: np.ndarray) -> np.ndarray:
    """Return the maximum of the red, green and blue channels."""
    return np.maximum(np.maximum(rgb[..., 0], rgb[..., 1]), rgb[..., 2])


def _create_binary_label_map(path: Path, foreground: np.ndarray, is_ignored: np.ndarray | None = None) -> RawLabelMap:
    """Return class indices that reuse the memory of the boolean array `foreground`."""
    values = foreground.view(np.uint8)
    if is_ignored is not None:
        values[is_ignored] = IGNORE_INDEX
    return RawLabelMap(path, values, is_mapped=True)


def _is_grayscale(raster: Image.Image) -> bool:
    """Return whether the image mode has one channel and no palette."""
    return raster.mode in ("1", "L", "F") or raster.mode.startswith("I")


def _has_equal_channels(rgb: np.ndarray) -> bool:
    """Return whether red, green and blue are equal in every pixel."""
    return not (rgb[..., :2] != rgb[..., 1:3]).any()


def _has_transparent_background(alpha: np.ndarray) -> bool:
    """Return whether some pixels, but not all, are fully transparent."""
    return bool(alpha.min() == 0 and alpha.max() > 0)


def _remove_alpha(rgba: np.ndarray) -> np.ndarray:
    """Return RGB with a transparent background set to black. An entirely black foreground becomes white."""
    rgb = rgba[..., :3]
    alpha = rgba[..., 3]
    if not _has_transparent_background(alpha):
        return rgb
    is_opaque = alpha > int(alpha.max()) // 2
    composite = np.zeros(rgb.shape, np.uint8)
    composite[is_opaque] = rgb[is_opaque] if rgb[is_opaque].any() else 255
    return composite
