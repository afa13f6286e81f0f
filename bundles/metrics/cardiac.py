"""Cardiac function, from the volumes in the frames of a cine or in a pair of files."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from bundles.io.image import QualityFlag
from bundles.metrics.cardiac_cycle import MIN_FRAME_COUNT, find_partial_cycle
from bundles.metrics.cardiac_structures import LEFT_VENTRICLE, MYOCARDIUM, is_ventricle
from bundles.metrics.cine_frames import BAD_FRAME
from bundles.metrics.measurement_rows import (
    IMPLAUSIBLE,
    VOLUME,
    VOLUME_IN_VIEW,
    Measure,
    MeasurementRow,
    append_note,
    make_measurement,
)
from bundles.metrics.short_axis import COVERAGE_ASSUMPTION, MISSING_BASE, is_pair_truncated

END_DIASTOLIC_VOLUME = Measure("end-diastolic volume", "ml")
END_SYSTOLIC_VOLUME = Measure("end-systolic volume", "ml")
STROKE_VOLUME = Measure("stroke volume", "ml")
EJECTION_FRACTION = Measure("ejection fraction", "%")
MASS = Measure("mass", "g")
FUNCTION_MEASURES = (END_DIASTOLIC_VOLUME, END_SYSTOLIC_VOLUME, STROKE_VOLUME, EJECTION_FRACTION, MASS)

_MYOCARDIUM_G_PER_ML = 1.05
_MIN_EJECTION_PERCENT = 3
_MAX_EJECTION_PERCENT = 95

_CINE_ASSUMPTION = "The frames with the largest and the smallest cavity are assumed to be end-diastole and end-systole."
_PAIR_ASSUMPTION = (
    "The two {phases} are assumed to be end-diastole and end-systole, which the images cannot confirm. "
    "If they are other phases, the ejection fraction is too low."
)


def compute_ejection_fraction(end_diastolic_volume: float, end_systolic_volume: float) -> float:
    """Compute the ejection fraction in percent from two volumes in one unit. It is 0 for an empty ventricle."""
    if not end_diastolic_volume:
        return 0.0
    return 100 * (1 - end_systolic_volume / end_diastolic_volume)


def compute_structure_function(structure: str, end_diastolic_ml: float, end_systolic_ml: float) -> dict[Measure, float]:
    """Compute the measures of cardiac function that apply to one structure.

    Args:
        structure: class name.
        end_diastolic_ml: its volume at end-diastole.
        end_systolic_ml: its volume at end-systole.

    Returns:
        Both volumes, the stroke volume and the ejection fraction of a ventricle; the end-diastolic mass of the
        myocardium; nothing for another structure.
    """
    if structure == MYOCARDIUM:
        return {MASS: _MYOCARDIUM_G_PER_ML * end_diastolic_ml}
    if not is_ventricle(structure):
        return {}
    return {
        END_DIASTOLIC_VOLUME: end_diastolic_ml,
        END_SYSTOLIC_VOLUME: end_systolic_ml,
        STROKE_VOLUME: end_diastolic_ml - end_systolic_ml,
        EJECTION_FRACTION: compute_ejection_fraction(end_diastolic_ml, end_systolic_ml),
    }


def list_function_measures(structures: Iterable[str]) -> list[tuple[str, Measure]]:
    """List each structure and measure of cardiac function that a model with the classes `structures` reports."""
    return [(structure, measure) for structure in structures for measure in compute_structure_function(structure, 0, 0)]


def compute_cine_function(
    curves: Mapping[str, np.ndarray],
    bad_frames: Collection[int],
    errors: Mapping[str, QualityFlag],
    warning: QualityFlag | None,
    stack_note: str,
) -> list[MeasurementRow]:
    """Compute the rows of cardiac function of a cine.

    Args:
        curves: volume of each structure in each frame, in ml.
        bad_frames: indices of the frames to exclude.
        errors: the reason why each invalid structure has no values. That of the left ventricle applies to all
            structures, because it determines the phases.
        warning: the quality flag of the valid values.
        stack_note: what was assumed about the extent of the stack, or "".
    """
    left_volumes = np.delete(curves[LEFT_VENTRICLE], list(bad_frames))
    frame_count = len(left_volumes)
    if bad_frames:
        frame_list = ", ".join(str(index + 1) for index in sorted(bad_frames))
        note = f"End-diastole and end-systole were chosen without the bad frames: {frame_list}."
        warning = QualityFlag(BAD_FRAME, note)
    elif not warning and 2 < frame_count < MIN_FRAME_COUNT:
        warning = QualityFlag("few_frames", f"With only {frame_count} frames, the ejection fraction may be too low.")
    phase_note = _PAIR_ASSUMPTION.format(phases="frames") if frame_count == 2 else _CINE_ASSUMPTION
    warning = append_note(warning, f"{phase_note} {stack_note}")
    rows = list(_build_function_rows(curves, bad_frames, errors, warning))
    has_phases = any(row["frame"] for row in rows)
    if has_phases and (cycle_error := find_partial_cycle(left_volumes)):
        # The rows keep their frames, so that the preview shows the curve that caused the flag.
        return [row | cycle_error._asdict() | {"value": None} for row in rows]
    return rows


def compute_pair_cardiac_function(
    first_rows: Sequence[MeasurementRow], second_rows: Sequence[MeasurementRow], note: str
) -> list[MeasurementRow]:
    """Compute the rows of cardiac function of two files, which are end-diastole and end-systole in either order.

    Args:
        first_rows: the stored rows of a file with a single frame. Values may be strings.
        second_rows: the stored rows of the other file.
        note: the start of the note of each value, which names the other file.

    Returns:
        The rows, or none if a file has no left ventricular volume in ml.
    """
    phases = [_get_volume_rows(rows) for rows in flag_truncated_pair(first_rows, second_rows)]
    if any(LEFT_VENTRICLE not in phase for phase in phases):
        return []
    curves = {name: np.array([float(phase[name]["value"] or 0) for phase in phases]) for name in phases[0]}
    flagged_rows = [row for phase in phases for row in phase.values() if row["flag"]]
    errors = {row["structure"]: QualityFlag(row["flag"], row["note"]) for row in flagged_rows if not row["value"]}
    warning_flag = next((row["flag"] for row in flagged_rows if row["value"]), "")
    assumptions = f"{_PAIR_ASSUMPTION.format(phases='files')} {COVERAGE_ASSUMPTION}"
    warning = append_note(QualityFlag(warning_flag, note), assumptions)
    return [row | {"frame": None} for row in _build_function_rows(curves, (), errors, warning)]


def flag_truncated_pair(
    first_rows: Sequence[MeasurementRow], second_rows: Sequence[MeasurementRow]
) -> tuple[list[MeasurementRow], list[MeasurementRow]]:
    """Return the rows of two files of one heart, with their volumes flagged if together they show a missing base."""
    end_systolic_rows, end_diastolic_rows = sorted((first_rows, second_rows), key=get_left_ventricle_volume)
    if not is_pair_truncated(end_diastolic_rows, end_systolic_rows):
        return list(first_rows), list(second_rows)
    return list(_flag_missing_base(first_rows)), list(_flag_missing_base(second_rows))


def get_left_ventricle_volume(rows: Sequence[MeasurementRow]) -> float:
    """Return the left ventricle's volume, or else its volume in view, from the rows of one frame. 0 if it has none."""
    volumes = [
        float(row["value"] or 0)
        for row in rows
        if row["structure"] == LEFT_VENTRICLE and row["measure"] in (VOLUME, VOLUME_IN_VIEW)
    ]
    return max(volumes, default=0)


def _flag_missing_base(rows: Sequence[MeasurementRow]) -> Iterator[MeasurementRow]:
    """Yield `rows` with each volume replaced by a volume in view."""
    for row in rows:
        if row["measure"] == VOLUME and row["value"]:
            yield row | MISSING_BASE._asdict() | {"value": None}
            yield row | MISSING_BASE._asdict() | {"measure": VOLUME_IN_VIEW}
        else:
            yield row


def _get_volume_rows(rows: Sequence[MeasurementRow]) -> dict[str, MeasurementRow]:
    """Return the row of each structure's volume in ml."""
    return {row["structure"]: row for row in rows if (row["measure"], row["unit"]) == (VOLUME, "ml")}


def _build_function_rows(
    curves: Mapping[str, np.ndarray],
    bad_frames: Collection[int],
    errors: Mapping[str, QualityFlag],
    warning: QualityFlag,
) -> Iterator[MeasurementRow]:
    """Yield the rows for the usable frames in which the left ventricle is largest and smallest."""
    diastole_index = 0
    systole_index = 0
    phase_error = errors.get(LEFT_VENTRICLE)
    if phase_error is None:
        left_volumes = curves[LEFT_VENTRICLE].astype(float)
        left_volumes[list(bad_frames)] = np.nan
        diastole_index = int(np.nanargmax(left_volumes))
        systole_index = int(np.nanargmin(left_volumes))
        phase_error = _check_ejection(LEFT_VENTRICLE, left_volumes[diastole_index], left_volumes[systole_index])
    frame_numbers = {
        END_DIASTOLIC_VOLUME: diastole_index + 1,
        END_SYSTOLIC_VOLUME: systole_index + 1,
        MASS: diastole_index + 1,
    }
    for structure, curve in curves.items():
        volumes = curve[[diastole_index, systole_index]].tolist()
        error = phase_error or errors.get(structure)
        if error is None and is_ventricle(structure):
            error = _check_ejection(structure, *volumes)
        for measure, value in compute_structure_function(structure, *volumes).items():
            frame = None if phase_error else frame_numbers.get(measure)
            yield make_measurement(structure, frame, measure, None if error else value, error or warning)


def _check_ejection(ventricle: str, end_diastolic_ml: float, end_systolic_ml: float) -> QualityFlag | None:
    """Return a quality flag if the ejection fraction is outside the physiological range."""
    if _MIN_EJECTION_PERCENT <= compute_ejection_fraction(end_diastolic_ml, end_systolic_ml) <= _MAX_EJECTION_PERCENT:
        return None
    return QualityFlag(
        IMPLAUSIBLE,
        f"The {ventricle} goes from {end_diastolic_ml:.0f} to {end_systolic_ml:.0f} ml; expected an ejection fraction "
        f"of {_MIN_EJECTION_PERCENT}% to {_MAX_EJECTION_PERCENT}%.",
    )
