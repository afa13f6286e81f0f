"""The rows of `measurements.csv`, and the names and precision that their values have in tables."""

import math
import re
from typing import Any, NamedTuple

from bundles.io.image import QualityFlag

MeasurementRow = dict[str, Any]

VOXEL_SIZE_COLUMNS = ("voxel_size_x_mm", "voxel_size_y_mm", "voxel_size_z_mm")
VOLUME = "volume"
VOLUME_IN_VIEW = "volume in view"
CUT_OFF = "cut_off"
IMPLAUSIBLE = "implausible"

_SIGNIFICANT_DIGITS = 4


class Measure(NamedTuple):
    """A quantity, as the columns `measure` and `unit` of `measurements.csv` give it."""

    name: str
    unit: str


def make_measurement(
    structure: str,
    frame: int | None,
    measure: Measure,
    value: float | None,
    quality_flag: QualityFlag | None = None,
) -> MeasurementRow:
    """Create one row of `measurements.csv`.

    Args:
        structure: class name.
        frame: frame number, counted from 1. None for a 3D image and for a value of a whole cine.
        measure: name and unit of `value`.
        value: None if it is invalid, in which case `quality_flag` must give the reason.
        quality_flag: the row's flag and note.
    """
    flag, note = quality_flag or ("", "")
    return {
        "structure": structure,
        "frame": frame,
        "measure": measure.name,
        "value": value,
        "unit": measure.unit,
        "flag": flag,
        "note": note,
    }


def append_note(quality_flag: QualityFlag | None, note: str) -> QualityFlag:
    """Return `quality_flag` with `note` appended to its note. For None, the result has an empty flag."""
    flag, existing_note = quality_flag or ("", "")
    return QualityFlag(flag, f"{existing_note} {note}".strip())


def format_column_name(structure: str, measure_name: str, unit: str = "") -> str:
    """Return the name of a measure's column in a wide table, such as `left_ventricle_ejection_fraction_percent`."""
    unit_suffix = "percent" if unit.startswith("%") else unit.replace("²", "2").lower()
    words = filter(None, (structure, measure_name.replace("-", " "), unit_suffix))
    return re.sub(r"\s", "_", " ".join(words))


def round_value(value: float) -> float:
    """Round `value` to four significant digits, but keep at least one decimal. An integer is returned unchanged."""
    if value == 0:
        return value
    integer_digit_count = math.floor(math.log10(abs(value))) + 1
    return round(value, max(_SIGNIFICANT_DIGITS - integer_digit_count, 1))
