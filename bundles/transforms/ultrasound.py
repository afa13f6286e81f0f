"""Detection of the ultrasound region of interest (ROI) in a scanner screenshot whose header does not declare it."""

import numpy as np
from scipy import ndimage

from bundles.utils.masks import compute_bounding_box

_MIN_ROI_SIZE = 96  # height and width, in pixels
_MAX_ROI_FRACTION = 0.6  # of the screenshot's area; cropping to a larger ROI gains little resolution
_BACKGROUND_TOLERANCE = 2  # gray values


def find_ultrasound_roi(pixels: np.ndarray) -> tuple[slice, slice] | None:
    """Find a gray, speckled region on a large, uniformly dark background.

    Args:
        pixels: uint8 RGB image of shape (H, W, 3).

    Returns:
        The row range and the column range of the region, or None unless every criterion for a screenshot is met.
    """
    stride = max(max(pixels.shape) // 300, 1)
    thumbnail = pixels[::stride, ::stride]
    background = _estimate_background(thumbnail)
    if background is None:
        return None
    brightness = np.maximum.reduce([thumbnail[..., channel] for channel in range(3)])
    foreground = _compute_foreground_mask(brightness, background)
    if foreground.mean() > _MAX_ROI_FRACTION:
        return None
    bounding_box = _find_tissue_box(foreground)
    if bounding_box is None:
        return None

    roi_brightness = brightness[bounding_box]
    roi_foreground = foreground[bounding_box]
    outside_area = max(foreground.size - roi_foreground.size, 1)
    outside_foreground_fraction = (foreground.sum() - roi_foreground.sum()) / outside_area
    is_solid = min(roi_foreground.shape) * stride >= _MIN_ROI_SIZE and roi_foreground.mean() > 0.5
    is_isolated = roi_foreground.size <= _MAX_ROI_FRACTION * foreground.size and outside_foreground_fraction < 0.15
    # Echoes attenuate with depth, so only a dark margin to the left or right indicates a screen background.
    has_lateral_margin = roi_foreground.shape[1] <= 0.85 * foreground.shape[1]
    is_gray = (np.ptp(thumbnail[bounding_box], axis=2) > 12).mean() < 0.3
    is_speckled = np.median(np.abs(np.diff(roi_brightness.astype(np.int16), axis=0))) >= 1
    if not (is_solid and is_isolated and has_lateral_margin and is_gray and is_speckled):
        return None
    return _refine_box(pixels, bounding_box, stride, background)


def _estimate_background(thumbnail: np.ndarray) -> float | None:
    """Return the median brightness of the image's edge, or None if the edge is not dark and mostly constant."""
    edge_brightness = np.concatenate([thumbnail[0], thumbnail[-1], thumbnail[:, 0], thumbnail[:, -1]]).max(1)
    background = float(np.median(edge_brightness))
    if background > 40 or (np.abs(edge_brightness - background) <= _BACKGROUND_TOLERANCE).mean() < 0.6:
        return None
    return background


def _compute_foreground_mask(brightness: np.ndarray, background: float) -> np.ndarray:
    """Return where `brightness` differs from `background` by more than the tolerance."""
    return np.abs(brightness - np.float32(background)) > _BACKGROUND_TOLERANCE


def _find_tissue_box(foreground: np.ndarray) -> tuple[slice, ...] | None:
    """Return the bounding box of the large connected components of `foreground`, or None if there are none."""
    component_map, component_count = ndimage.label(ndimage.minimum_filter(foreground, 3))  # erodes text and rulers
    if component_count == 0:
        return None
    component_sizes = np.bincount(component_map.ravel())[1:]
    # An acoustic shadow can divide the tissue, so every large component belongs to the ROI.
    is_large = np.r_[False, component_sizes >= 0.1 * component_sizes.max()]
    eroded_box = compute_bounding_box(is_large[component_map])
    assert eroded_box is not None
    return tuple(slice(max(axis_range.start - 1, 0), axis_range.stop + 1) for axis_range in eroded_box)


def _refine_box(
    pixels: np.ndarray, thumbnail_box: tuple[slice, ...], stride: int, background: float
) -> tuple[slice, slice] | None:
    """Convert a box on the thumbnail to the ROI's exact edges, or return None if its green channel is background."""
    search_box = [
        slice(max(axis_range.start - 1, 0) * stride, (axis_range.stop + 1) * stride) for axis_range in thumbnail_box
    ]
    foreground = _compute_foreground_mask(pixels[*search_box, 1], background)
    roi_ranges = []
    for search_range, coverage in zip(search_box, (foreground.mean(1), foreground.mean(0)), strict=True):
        bounding_box = compute_bounding_box(coverage > 0.02)
        if bounding_box is None:
            return None
        (axis_range,) = bounding_box
        roi_ranges.append(slice(search_range.start + axis_range.start, search_range.start + axis_range.stop))
    return roi_ranges[0], roi_ranges[1]
