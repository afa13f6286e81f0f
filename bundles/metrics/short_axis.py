"""Checks that a short-axis stack covers the heart from base to apex.

A complete stack often starts at the base, so a wide cavity in an end slice is no evidence of truncation. The evidence
is a short left ventricle together with a right ventricle that fills the basal slice. It is strongest at end-systole,
when the tricuspid valve has moved toward the apex and the right ventricle has left the basal slice of a complete stack.
The thresholds were chosen on the labels of ACDC's 70 training patients.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bundles.io.image import QualityFlag
from bundles.metrics.cardiac_structures import CARDIAC_STRUCTURES, LEFT_VENTRICLE, RIGHT_VENTRICLE
from bundles.metrics.measurement_rows import CUT_OFF, Measure, MeasurementRow, make_measurement

_REMEDY = "Segment the whole short-axis stack."
PARTIAL_STACK = QualityFlag(CUT_OFF, f"The slices cover only part of the heart. {_REMEDY}")
MISSING_APEX = QualityFlag(CUT_OFF, f"The cavity is still wide in the apical slice, so slices are missing. {_REMEDY}")
MISSING_BASE = QualityFlag(
    CUT_OFF, f"The heart is short and both ventricles fill the basal slice, so slices are missing. {_REMEDY}"
)
COVERAGE_ASSUMPTION = (
    "The stack is assumed to cover the heart from base to apex. "
    "If basal or apical slices are missing, volumes and mass are too low."
)

_ELONGATION = Measure("elongation", "ratio")
_BASAL_FRACTION = Measure("basal share", "%")
_BASAL_DEPTH_MM = 10.0
_MAX_BASAL_DEPTH_PER_DIAMETER = 0.2  # scales the depth for hearts that are smaller than an adult's
_WIDE_AREA_RATIO = 0.6
_MAX_APICAL_AREA_RATIO = 0.55
_MIN_LENGTH_PER_DIAMETER = 0.85
# Basal slices are missing if basal_fraction > _FRACTION_PER_ELONGATION * elongation + margin.
_FRACTION_PER_ELONGATION = 0.3
_END_SYSTOLIC_MARGIN = 0.06
_UNKNOWN_PHASE_MARGIN = 0.1


@dataclass(frozen=True)
class StackProfile:
    """The cross-sectional areas of one frame of a heart, ordered from base to apex.

    Attributes:
        left_areas: area of the left ventricle's cavity in each slice, in mm². At least one is positive.
        right_areas: the same for the right ventricle. All zero if the model has no such class.
        myocardium_areas: the same for the myocardium.
        slice_spacing: distance between slices, in mm.
    """

    left_areas: np.ndarray
    right_areas: np.ndarray
    myocardium_areas: np.ndarray
    slice_spacing: float

    @property
    def elongation(self) -> float:
        """The left ventricle's volume over its largest cross-section, relative to the diameter of that section."""
        max_area = self.left_areas.max()
        return float(self.left_areas.sum() * self.slice_spacing / max_area / _compute_diameter(max_area))

    @property
    def basal_fraction(self) -> float:
        """The fraction of the right ventricle's volume that lies within 10 mm of the basal end of the stack."""
        if not self.right_areas.any():
            return 0.0
        outer_diameter = _compute_diameter((self.left_areas + self.myocardium_areas).max())
        depth = min(_BASAL_DEPTH_MM, _MAX_BASAL_DEPTH_PER_DIAMETER * outer_diameter)
        weights = np.clip(depth / self.slice_spacing - np.arange(len(self.right_areas)), 0, 1)
        return float(weights @ self.right_areas / self.right_areas.sum())

    @property
    def reaches_end_slice(self) -> bool:
        """Whether the heart is present in the first or the last slice, so that it may continue beyond the stack."""
        return bool((self.left_areas + self.right_areas + self.myocardium_areas)[[0, -1]].any())


def compute_profile(mask: np.ndarray, classes: Sequence[str], spacing: Sequence[float]) -> StackProfile | None:
    """Compute the profile of one frame, or None if it has no left ventricle.

    Args:
        mask: label map of shape (slice, row, column), in either slice order.
        classes: class names, indexed by the values of `mask`.
        spacing: voxel size along the axes of `mask`, in mm.
    """
    areas = np.zeros((3, len(mask)))
    for index, name in enumerate(CARDIAC_STRUCTURES):
        if name in classes:
            areas[index] = np.count_nonzero(mask == classes.index(name), axis=(1, 2)) * spacing[1] * spacing[2]
    if not areas[0].any():
        return None
    # The heart tapers toward the apex. Slices without both ventricles may lie above a valve, so they give no direction.
    has_both_ventricles = (areas[0] > 0) & (areas[1] > 0)
    indices = np.flatnonzero(has_both_ventricles if has_both_ventricles.sum() > 1 else areas[0])
    if np.average(indices, weights=areas.sum(axis=0)[indices]) > indices.mean():
        areas = areas[:, ::-1]
    return StackProfile(areas[0], areas[1], areas[2], spacing[0])


def find_truncation(end_diastolic: StackProfile, end_systolic: StackProfile | None = None) -> QualityFlag | None:
    """Return the quality flag for a stack that lacks slices, or None if there is no evidence of that.

    Args:
        end_diastolic: the frame with the largest left ventricle, or the only frame.
        end_systolic: the frame with the smallest left ventricle, if there are several.
    """
    max_area = end_diastolic.left_areas.max()
    basal_ratio, apical_ratio = end_diastolic.left_areas[[0, -1]] / max_area
    length = np.count_nonzero(end_diastolic.left_areas) * end_diastolic.slice_spacing
    is_short = length < _MIN_LENGTH_PER_DIAMETER * _compute_diameter(max_area)
    if is_short and max(basal_ratio, apical_ratio) > _WIDE_AREA_RATIO:
        return PARTIAL_STACK
    if apical_ratio > _MAX_APICAL_AREA_RATIO:
        return MISSING_APEX
    if _is_base_missing(end_diastolic.elongation, end_diastolic.basal_fraction, _UNKNOWN_PHASE_MARGIN):
        return MISSING_BASE
    if end_systolic and _is_base_missing(end_diastolic.elongation, end_systolic.basal_fraction, _END_SYSTOLIC_MARGIN):
        return MISSING_BASE
    return None


def build_shape_rows(profile: StackProfile, warning: QualityFlag | None) -> list[MeasurementRow]:
    """Build the rows that `is_pair_truncated` reads, since two files are paired from their stored rows alone.

    Args:
        profile: the profile of a heart in a single phase.
        warning: the quality flag of the rows.
    """
    rows = [make_measurement(LEFT_VENTRICLE, None, _ELONGATION, profile.elongation, warning)]
    if profile.right_areas.any():
        rows.append(make_measurement(RIGHT_VENTRICLE, None, _BASAL_FRACTION, 100 * profile.basal_fraction, warning))
    return rows


def is_pair_truncated(
    end_diastolic_rows: Sequence[MeasurementRow], end_systolic_rows: Sequence[MeasurementRow]
) -> bool:
    """Return whether two files of one heart lack basal slices. False if either has no shape rows."""
    elongation = _get_value(end_diastolic_rows, _ELONGATION)
    basal_percent = _get_value(end_systolic_rows, _BASAL_FRACTION)
    if elongation is None or basal_percent is None:
        return False
    return _is_base_missing(elongation, basal_percent / 100, _END_SYSTOLIC_MARGIN)


def _get_value(rows: Sequence[MeasurementRow], measure: Measure) -> float | None:
    """Return the first value of `measure` in `rows`, or None."""
    for row in rows:
        if row["measure"] == measure.name and row["value"] not in (None, ""):
            return float(row["value"])
    return None


def _is_base_missing(elongation: float, basal_fraction: float, margin: float) -> bool:
    """Return whether the basal fraction of the right ventricle is too large for a complete stack."""
    return basal_fraction > _FRACTION_PER_ELONGATION * elongation + margin


def _compute_diameter(area: float) -> float:
    """Return the diameter of a circle with the given area."""
    return float(2 * np.sqrt(area / np.pi))
