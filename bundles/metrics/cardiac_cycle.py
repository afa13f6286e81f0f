"""Checks that the frames of a cine include end-diastole and end-systole.

A cine need not cover the whole cycle: prospective gating omits late diastole. It must show that the largest and the
smallest volume are turning points of the curve, and not merely where the recording starts or ends.
"""

import numpy as np

from bundles.io.image import QualityFlag

PARTIAL_CYCLE = "partial_cycle"
MIN_FRAME_COUNT = 6  # with fewer, end-systole can lie far from every frame, and any curve can look periodic

_REMEDY = "Segment a cine of the whole cardiac cycle."
_NO_END_SYSTOLE = QualityFlag(
    PARTIAL_CYCLE, f"The cavity is smallest in the first or last frame, so the cine may lack end-systole. {_REMEDY}"
)
_NO_END_DIASTOLE = QualityFlag(
    PARTIAL_CYCLE, f"The cine starts after the contraction has begun, so it may lack end-diastole. {_REMEDY}"
)

# Normalized volumes and their steps are fractions of the stroke volume.
_MAX_FLAT_STEP_RATIO = 0.7  # relative to the largest step between two frames
_WRAP_STEP_LIMITS = (0.2, 0.5)
_MIN_EJECTION = 0.5
_MIN_STARTING_VOLUME = 0.8


def find_partial_cycle(volumes: np.ndarray) -> QualityFlag | None:
    """Return the quality flag for a cine that may lack end-diastole or end-systole, or None if it shows both.

    Args:
        volumes: left ventricular volume in each usable frame, in temporal order. Two frames are a pair of phases,
            which have no curve to check.
    """
    if len(volumes) < 3 or not np.ptp(volumes):
        return None
    normalized_volumes = (volumes - volumes.min()) / np.ptp(volumes)
    steps = np.abs(np.diff(normalized_volumes))
    is_start_flat, is_end_flat = steps[[0, -1]] <= _MAX_FLAT_STEP_RATIO * steps.max()
    # A whole cycle may start at any phase, as with pulse gating. Its last frame then leads smoothly into its first.
    max_wrap_step = np.clip(steps.max(), *_WRAP_STEP_LIMITS)
    wrap_step = abs(normalized_volumes[-1] - normalized_volumes[0])
    is_continuous = len(volumes) >= MIN_FRAME_COUNT and wrap_step <= max_wrap_step
    is_periodic = is_continuous and (is_start_flat or is_end_flat)

    diastole_index = int(normalized_volumes.argmax())
    if normalized_volumes.argmin() in (0, len(volumes) - 1) and not is_periodic:
        return _NO_END_SYSTOLE
    has_ejection = normalized_volumes[diastole_index:].min() <= 1 - _MIN_EJECTION
    if has_ejection:
        has_end_diastole = diastole_index > 0 or is_start_flat or is_periodic
    elif is_start_flat and normalized_volumes[0] >= _MIN_STARTING_VOLUME:
        has_end_diastole = True  # the last frames are slightly larger than the first, which is end-diastole too
    else:
        has_end_diastole = is_periodic or (is_continuous and normalized_volumes[0] < _MIN_STARTING_VOLUME)
    return None if has_end_diastole else _NO_END_DIASTOLE
