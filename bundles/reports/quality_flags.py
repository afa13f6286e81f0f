"""Attach the flags of a quality assessment to rows of measurements."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bundles.io.image import MedicalImage, QualityFlag
from bundles.metrics.measurement_rows import MeasurementRow
from bundles.metrics.measurements import measure_structures
from bundles.models.recipe import Preprocessing
from bundles.quality.assessment import OUT_OF_DISTRIBUTION_FLAG, QualityAssessment


def measure_with_flags(
    mask: np.ndarray,
    image: MedicalImage,
    classes: Sequence[str],
    settings: Preprocessing,
    assessment: QualityAssessment,
) -> list[MeasurementRow]:
    """Return the rows of `measure_structures` for `mask`, with the flags of `assessment` and of `image`."""
    rows = measure_structures(mask, image, classes, settings)
    assessment = replace(assessment, quality_flags=merge_quality_flags(assessment, image))
    return attach_quality_flags(rows, assessment, classes[1:])


def merge_quality_flags(assessment: QualityAssessment, image: MedicalImage) -> tuple[QualityFlag, ...]:
    """Return the distinct flags of a case: those of its mask, then those of its image."""
    return tuple(dict.fromkeys((*assessment.quality_flags, *image.quality_flags)))


def attach_quality_flags(
    rows: Sequence[MeasurementRow], assessment: QualityAssessment, structures: Sequence[str]
) -> list[MeasurementRow]:
    """Return `rows` with the flags and notes of `assessment`. Values are kept unless the image is out of distribution.

    A row has one flag: the one that it already has, else that of its structure, else the first one of the case.

    Args:
        rows: the measurements of one case.
        assessment: the assessment of its mask.
        structures: the names of the foreground classes, in class order.
    """
    if OUT_OF_DISTRIBUTION_FLAG in assessment.quality_flags:
        return [row | OUT_OF_DISTRIBUTION_FLAG._asdict() | {"value": None} for row in rows]
    flags_by_structure = dict(zip(structures, assessment.class_quality_flags, strict=False))
    case_flag = next((quality_flag for quality_flag in assessment.quality_flags if quality_flag.flag), None)
    flagged_rows = []
    for row in rows:
        if structure_flag := flags_by_structure.get(row["structure"]):
            named_note = structure_flag.note.replace("This structure", f"The {row['structure']}")
            row = _attach_flag(row, structure_flag._replace(note=named_note))
        if case_flag and not row["flag"]:
            row = _attach_flag(row, case_flag)
        flagged_rows.append(row)
    return flagged_rows


def _attach_flag(row: MeasurementRow, quality_flag: QualityFlag) -> MeasurementRow:
    """Append the note of `quality_flag` to `row`, and set its flag unless the row has one."""
    notes = dict.fromkeys(filter(None, (row["note"], quality_flag.note)))
    return row | {"flag": row["flag"] or quality_flag.flag, "note": " ".join(notes)}
