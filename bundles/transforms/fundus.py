"""Field-of-view (FOV) detection and illumination correction for fundus photographs."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from bundles.utils.masks import compute_bounding_box

_ILLUMINATION_CELL_SIZE = 24  # pixels; wider than any vessel at the FOV diameters in use
_LOG_OFFSET = 8.0  # added before the logarithm, so that noise in black corners is not amplified
_MAX_BLUE_FRACTION = 0.25  # of the summed RGB channels; gray has a third
_TARGET_CONTRAST = 7.0  # gray values per median absolute deviation from the illumination


def remove_background_border(pixels: np.ndarray) -> np.ndarray:
    """Replace a white or gray border around a photograph with black.

    Args:
        pixels: uint8 RGB image of shape (H, W, 3). It is not modified.

    Returns:
        A new array of the same shape, or `pixels` itself if there is no such border.
    """
    border_color = _detect_border_color(pixels)
    if border_color is None:
        return pixels
    channel_matches = [np.abs(pixels[..., channel] - border_color[channel]) < 30 for channel in range(3)]
    component_map, component_count = ndimage.label(np.all(channel_matches, axis=0))
    # The optic disc can have the border's color, but does not touch the image's edge.
    edge_ids = np.concatenate([component_map[0], component_map[-1], component_map[:, 0], component_map[:, -1]])
    touches_edge = np.zeros(component_count + 1, bool)
    touches_edge[edge_ids] = True
    touches_edge[0] = False
    border_mask = ndimage.maximum_filter(touches_edge[component_map], 5)  # dilated over the photograph's blurred edge
    if border_mask.mean() > 0.99:
        return pixels
    return pixels * ~border_mask[..., None]


def find_fov_box(pixels: np.ndarray) -> tuple[slice, slice]:
    """Find the bounding box of the FOV, with a margin of 3%.

    Args:
        pixels: uint8 RGB image of shape (H, W, 3).

    Returns:
        The row range and the column range. They cover the entire image if it has no dark corners.
    """
    fov_mask, stride = _compute_fov_mask(pixels)
    fov_ranges: list[slice] = []
    for coverage in (fov_mask.mean(1), fov_mask.mean(0)):
        bounding_box = compute_bounding_box(coverage > 0.1 * coverage.max())
        assert bounding_box is not None  # the FOV mask is never empty
        fov_ranges.extend(bounding_box)
    margin = round(0.03 * max(fov_range.stop - 1 - fov_range.start for fov_range in fov_ranges))
    row_range, column_range = (
        slice(max(fov_range.start - margin, 0) * stride, min((fov_range.stop + margin) * stride, size))
        for fov_range, size in zip(fov_ranges, pixels.shape[:2], strict=True)
    )
    return row_range, column_range


def compute_outside_fov_mask(pixels: np.ndarray) -> np.ndarray:
    """Compute a low-resolution mask of the dark corners around the FOV.

    The mask excludes dim regions of the FOV, and every pixel that has FOV pixels in all four axis directions.

    Args:
        pixels: uint8 RGB image of shape (H, W, 3).

    Returns:
        A boolean mask of the image subsampled by an integer stride, which is 1 below 1400 pixels.
    """
    fov_mask, _ = _compute_fov_mask(pixels, relative_threshold=0.05)
    fov_mask = ndimage.minimum_filter(fov_mask, 5)  # removes noise
    fov_mask = ndimage.maximum_filter(fov_mask, 9)  # restores the size and adds a margin
    has_fov_in_direction = []
    for axis in (0, 1):
        has_fov_in_direction.append(np.maximum.accumulate(fov_mask, axis))
        has_fov_in_direction.append(np.flip(np.maximum.accumulate(np.flip(fov_mask, axis), axis), axis))
    return ~np.all(has_fov_in_direction, 0)


def is_fundus_image(pixels: np.ndarray, outside_fov_mask: np.ndarray) -> bool:
    """Return whether an image has dark corners and is red or orange.

    The network cannot detect this, because illumination correction removes both properties from its input.

    Args:
        pixels: uint8 RGB image of shape (H, W, 3).
        outside_fov_mask: result of `compute_outside_fov_mask`.
    """
    stride = max(len(pixels) // 64, 1)
    mean_color = pixels[::stride, ::stride].mean((0, 1))
    return bool(outside_fov_mask.mean() > 0.01 and mean_color[2] < _MAX_BLUE_FRACTION * mean_color.sum())


def compute_fov_fraction(pixels: np.ndarray) -> float:
    """Return the fraction of a uint8 RGB image of shape (H, W, 3) that the FOV covers, in [0, 1]."""
    fov_mask, _ = _compute_fov_mask(remove_background_border(pixels))
    return float(fov_mask.mean())


def correct_illumination(pixels: Tensor) -> Tensor:
    """Subtract the local mean from the logarithm of every channel, and normalize the contrast.

    Args:
        pixels: RGB images of shape (B, 3, H, W) with values in [0, 255].

    Returns:
        uint8 images of the same shape, centered on 128. The contrast is measured in the center of the green channel.
    """
    height, width = pixels.shape[-2:]
    log_intensity = (pixels.float() + _LOG_OFFSET).log()
    grid_size = (max(height // _ILLUMINATION_CELL_SIZE, 1), max(width // _ILLUMINATION_CELL_SIZE, 1))
    coarse_illumination = F.interpolate(log_intensity, grid_size, mode="bilinear", antialias=True)
    detail = log_intensity - F.interpolate(coarse_illumination, (height, width), mode="bicubic")
    central_green = detail[:, 1, height // 4 : height - height // 4, width // 4 : width - width // 4]
    gain = _TARGET_CONTRAST / central_green.abs().median().clamp(min=0.005)
    return (128 + detail * gain).round_().clamp_(0, 255).to(torch.uint8)


def _detect_border_color(pixels: np.ndarray) -> np.ndarray | None:
    """Return the RGB color of the corners if at least two are uniformly white or gray, and None otherwise."""
    corner_size = max(min(pixels.shape[:2]) // 100, 2)
    corner_ranges = (slice(corner_size), slice(-corner_size, None))
    corners = np.array([pixels[rows, columns].reshape(-1, 3) for rows in corner_ranges for columns in corner_ranges])
    mean_colors = corners.mean(1)
    noise_std = corners.std(1).max(1)
    brightness = mean_colors.min(1)
    is_neutral = np.ptp(mean_colors, axis=1) < 25
    is_white = (brightness > 200) & (noise_std < 8)
    is_constant_gray = (brightness > 100) & (noise_std < 1)
    is_border = is_neutral & (is_white | is_constant_gray)
    if is_border.sum() < 2:
        return None
    return np.median(mean_colors[is_border], axis=0).astype(np.float32)


def _compute_fov_mask(pixels: np.ndarray, relative_threshold: float = 0.15) -> tuple[np.ndarray, int]:
    """Return a subsampled FOV mask and its stride. The threshold runs from 0 (background) to 1 (the FOV's median)."""
    stride = max(max(pixels.shape) // 700, 1)
    brightness = np.maximum.reduce([pixels[::stride, ::stride, channel] for channel in range(3)])
    background, peak = np.percentile(brightness[::2, ::2], [2, 99.5])
    if background == 0 < peak:  # a black border around the photograph can be darker than the photograph's corners
        photograph = brightness[compute_bounding_box(brightness)][::2, ::2]
        corner_brightness = np.percentile(photograph, 2)
        if corner_brightness < 0.4 * np.median(photograph):
            background = corner_brightness
    fov_median = np.median(brightness[brightness >= background + 0.2 * (peak - background)])
    if background < 0.5 * fov_median:
        return brightness > background + relative_threshold * (fov_median - background), stride
    return np.ones(brightness.shape, bool), stride  # no dark corners
