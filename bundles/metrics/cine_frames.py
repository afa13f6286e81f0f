"""Detect the corrupt frames of a cine, and 4D images whose frames are not one cardiac cycle."""

from collections.abc import Mapping

import numpy as np

from bundles.io.image import QualityFlag
from bundles.metrics.cardiac_structures import LEFT_VENTRICLE, MYOCARDIUM

BAD_FRAME = "bad_frame"

_NOT_A_CINE = QualityFlag(
    "not_a_cine",
    "The frames differ in brightness or contrast, as echoes or channels do, so they are not one cardiac cycle.",
)
_SAMPLE_SIZE = 64  # slices are subsampled to about this edge length
_MAX_MYOCARDIUM_CHANGE = 0.4  # relative to the median volume; muscle is incompressible
_MIN_SMOOTH_FRAME_COUNT = 10  # with this many frames, adjacent frames have similar volumes


def find_bad_frames(
    image: np.ndarray, curves: Mapping[str, np.ndarray]
) -> tuple[dict[int, QualityFlag], QualityFlag | None]:
    """Find the frames whose volumes are invalid.

    Args:
        image: intensities of shape (frame, slice, row, column).
        curves: volume of each structure in each frame.

    Returns:
        The quality flag of each bad frame by index, and the reason why the frames give no cardiac function, or None.
    """
    is_corrupt, has_mixed_contrast = _compare_frames(image)
    if has_mixed_contrast:
        return {}, _NOT_A_CINE
    reasons = dict.fromkeys(_find_volume_outliers(curves, ~is_corrupt), "its mask is inconsistent with the others")
    reasons |= dict.fromkeys(np.flatnonzero(is_corrupt).tolist(), "its image is blank, noisy or unlike the others")
    bad_frames = {
        index: QualityFlag(BAD_FRAME, f"Frame {index + 1} is excluded: {reason}.") for index, reason in reasons.items()
    }
    if 3 * len(bad_frames) <= len(image):
        return bad_frames, None
    note = f"{len(bad_frames)} of {len(image)} frames are bad, so the cardiac cycle cannot be measured."
    return bad_frames, QualityFlag(BAD_FRAME, note)


def _compare_frames(image: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return whether each frame is corrupt, and whether over a third of the frames have another contrast."""
    gains, residuals = _fit_gains(image)
    if not len(gains):
        return np.zeros(len(image), bool), False
    max_residuals = np.maximum(3.5 * np.median(residuals, axis=1, keepdims=True), 0.1)
    is_corrupt = ((residuals > max_residuals) | (gains < 0.5) | (gains > 2)).any(axis=0)
    has_other_brightness = np.abs(np.median(gains, axis=0) - 1) > 0.15
    has_other_contrast = has_other_brightness | (np.median(residuals, axis=0) > 0.2)
    return is_corrupt, bool(3 * has_other_contrast.sum() > len(image))


def _fit_gains(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit each frame as a multiple of the median frame, and return gains and residuals of shape (slice, frame).

    Most of the chest is static in a cine, so a frame has a gain near 1 and a small residual. Blank slices are omitted.
    """
    stride = max(max(image.shape[2:]) // _SAMPLE_SIZE, 1)
    frames = image[:, :, ::stride, ::stride].astype(np.float32)
    reference = np.median(frames, axis=0) if len(frames) > 2 else frames[0]
    gains = []
    residuals = []
    for slice_frames, reference_slice in zip(frames.swapaxes(0, 1), reference, strict=True):
        is_tissue = (reference_slice > reference_slice.mean()) & (reference_slice > 0)
        if not is_tissue.any():
            continue
        actual = slice_frames[:, is_tissue]
        expected = reference_slice[is_tissue]
        gain = np.median(actual / expected, axis=1)
        gains.append(gain)
        residuals.append(np.median(np.abs(actual - gain[:, None] * expected), axis=1) / np.median(expected))
    return np.array(gains), np.array(residuals)


def _find_volume_outliers(curves: Mapping[str, np.ndarray], is_usable: np.ndarray) -> list[int]:
    """Return the usable frames in which the left ventricle is absent or discontinuous, or the myocardium deviates."""
    frame_indices = np.flatnonzero(is_usable)
    frame_count = len(frame_indices)
    cavity_volumes = curves[LEFT_VENTRICLE][frame_indices]
    is_outlier = cavity_volumes == 0
    if MYOCARDIUM in curves and frame_count > 2:
        myocardium_volumes = curves[MYOCARDIUM][frame_indices]
        if median_volume := np.median(myocardium_volumes):
            is_outlier |= np.abs(myocardium_volumes / median_volume - 1) > _MAX_MYOCARDIUM_CHANGE
    if frame_count >= _MIN_SMOOTH_FRAME_COUNT:
        rolling_median = np.median([np.roll(cavity_volumes, shift) for shift in range(-2, 3)], axis=0)
        tolerance = max(0.12, 3.5 / frame_count) * rolling_median.max()
        is_outlier |= np.abs(cavity_volumes - rolling_median) > tolerance
    return frame_indices[is_outlier].tolist()
