"""The columns and rows of `measurements.csv`, `cases.csv` and `patients.csv`.

The columns of a bundle depend only on its class names and its type of image, so that the tables of separate cohorts
can be concatenated. A result of a release before 0.4.0 keeps the digits and the columns that it was reported with.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from bundles.io.case_names import get_cine_id
from bundles.metrics.areas import AREA, DENSITY
from bundles.metrics.cardiac import END_DIASTOLIC_VOLUME, END_SYSTOLIC_VOLUME, list_function_measures
from bundles.metrics.hounsfield import HOUNSFIELD_MEASURES
from bundles.metrics.measurement_rows import VOXEL_SIZE_COLUMNS, format_column_name, round_value
from bundles.metrics.measurements import ImageType, list_measures
from bundles.reports.cardiac_phases import has_frames
from bundles.reports.case_summaries import CaseSummary, remove_repeated_sentences
from bundles.reports.manifest import CaseRecord
from bundles.reports.spreadsheet import Table
from bundles.transforms.abdomen import ABDOMINAL_ORGANS

_MEASUREMENT_COLUMNS = (
    *("case", "structure", "frame", "measure", "value", "unit", "flag", "note"),
    *("bundle", "mask", "corrected", "model", *VOXEL_SIZE_COLUMNS),
)
_ASSESSMENT_COLUMNS = ("confidence", "flags", "review_decision")
_TRAILING_COLUMNS = ("note", "mask", "model")
_FRAME_COLUMNS = {END_DIASTOLIC_VOLUME.name: "end_diastolic_frame", END_SYSTOLIC_VOLUME.name: "end_systolic_frame"}
_VOXEL_SIZE_DIGITS = 6  # headers store the spacing in single precision

_VOXEL_UNIT_NOTE = "The file has no voxel size. Its volumes are in measurements.csv, in voxels."
_FRAMES_NOTE = "The image has several frames. The values of each are in measurements.csv."
_SINGLE_PHASE_NOTE = "No ejection fraction is given: only one phase of this heart was segmented."


class BundleSchema(NamedTuple):
    """What determines the columns of a bundle.

    Attributes:
        structures: names of the foreground classes.
        image_type: the result of `get_image_type`.
    """

    structures: tuple[str, ...]
    image_type: ImageType


def build_measurement_table(records: Sequence[CaseRecord]) -> Table:
    """Build `measurements.csv`, which has one row for each case, structure, frame and measure."""
    rows = []
    for record in records:
        case_cells = {"case": record.case, "corrected": record.corrected, **_get_origin_cells(record)}
        rows += [row | case_cells | {"value": _format_value(row["value"], record)} for row in record.rows]
    return Table(_MEASUREMENT_COLUMNS, rows)


def build_case_table(summaries: Sequence[CaseSummary], bundle_schemas: Mapping[str, BundleSchema]) -> Table:
    """Build `cases.csv`, which has one row for each case and bundle.

    Args:
        summaries: all cases of the output directory.
        bundle_schemas: schemas by bundle name. Those of other bundles are inferred from their records.
    """
    schemas = set(bundle_schemas.items())
    legacy_columns = []
    for summary in summaries:
        if record := summary.case_record:
            schemas.add((record.bundle, _infer_schema(record)))
            if _is_legacy(record):
                legacy_columns += [format_column_name(*key) for key in summary.measures]
    measure_columns = [column for _, schema in sorted(schemas) for column in _list_schema_columns(schema)]
    columns = [
        *("case", "bundle", "status", *_ASSESSMENT_COLUMNS, *VOXEL_SIZE_COLUMNS),
        *dict.fromkeys(measure_columns + legacy_columns),
        *_TRAILING_COLUMNS,
    ]
    return Table(columns, [_build_case_row(summary) for summary in summaries])


def build_patient_table(hearts: Sequence[Sequence[CaseRecord]], summaries: Sequence[CaseSummary]) -> Table:
    """Build `patients.csv`, which has one row for each heart.

    Args:
        hearts: the records of each heart, as `pair_cardiac_phases` groups them.
        summaries: all cases of the output directory. A heart is omitted if the last run rejected one of its images.
    """
    summaries_by_stem = {summary.case_record.stem: summary for summary in summaries if summary.case_record}
    function_columns: dict[str, None] = {}
    rows = []
    for records in sorted(hearts, key=lambda records: records[0].bundle):
        for structure, measure in list_function_measures(records[0].structures):
            function_columns[format_column_name(structure, *measure)] = None
        if all(record.stem in summaries_by_stem for record in records):
            rows.append(_build_patient_row(records, [summaries_by_stem[record.stem] for record in records]))
    name_counts = Counter((row["patient"], row["bundle"]) for row in rows)
    for row in rows:
        if name_counts[row["patient"], row["bundle"]] > 1:  # such as equal file names in two input directories
            row["patient"] = row["case"]
    columns = [
        *("patient", "bundle", "cases", *_ASSESSMENT_COLUMNS, *VOXEL_SIZE_COLUMNS),
        *(*function_columns, *_FRAME_COLUMNS.values(), *_TRAILING_COLUMNS),
    ]
    return Table(columns, sorted(rows, key=lambda row: (row["patient"], row["bundle"])))


def _build_case_row(summary: CaseSummary) -> dict[str, Any]:
    """Build one row of `cases.csv`."""
    row = {
        "case": summary.case,
        "bundle": summary.bundle,
        "status": summary.status,
        "confidence": summary.confidence,
        "flags": ";".join(summary.flags),
        "review_decision": summary.review_decision,
    }
    notes = list(summary.notes)
    if record := summary.case_record:
        row |= _get_origin_cells(record)
        row |= {format_column_name(*key): _format_value(value, record) for key, value in summary.measures.items()}
        row |= {format_column_name(name, "confidence"): value for name, value in summary.class_confidence.items()}
        if has_frames(record):
            notes.append(_FRAMES_NOTE)
        if any(unit == "voxels" for _, _, unit in summary.measures):
            notes.append(_VOXEL_UNIT_NOTE)
    return row | {"note": " ".join(notes)}


def _build_patient_row(records: Sequence[CaseRecord], summaries: Sequence[CaseSummary]) -> dict[str, Any]:
    """Build one row of `patients.csv` from the records of a heart, of which the first has its function."""
    first_record = records[0]
    confidences = [summary.confidence for summary in summaries if summary.confidence is not None]
    notes = remove_repeated_sentences(note for summary in summaries for note in summary.notes)
    is_single_phase = len(records) == 1 and not has_frames(first_record)
    if is_single_phase and not any("ejection fraction" in note for note in notes):
        notes.append(_SINGLE_PHASE_NOTE)
    row = _build_case_row(summaries[0]) | {
        "patient": get_cine_id(first_record.case) or first_record.case,
        "cases": ";".join(record.case for record in records),
        "confidence": min(confidences, default=None),
        "flags": ";".join(dict.fromkeys(flag for summary in summaries for flag in summary.flags)),
        "review_decision": _join_unless_equal([summary.review_decision for summary in summaries]),
        "note": " ".join(notes),
        "mask": ";".join(record.mask for record in records),
        "model": _join_unless_equal([record.model for record in records]),
    }
    for measurement in first_record.rows:
        if column := _FRAME_COLUMNS.get(measurement["measure"]):
            row[column] = measurement["frame"]
    return row


def _join_unless_equal(values: Sequence[str]) -> str:
    """Return the common value of the phases of a heart, or else all values with semicolons between them."""
    return values[0] if len(set(values)) == 1 else ";".join(values)


def _list_schema_columns(schema: BundleSchema) -> Iterator[str]:
    """Yield the names of a bundle's columns in `cases.csv`."""
    for structure, measure in list_measures(*schema):
        yield format_column_name(structure, *measure)
    for structure in schema.structures:
        yield format_column_name(structure, "confidence")


def _infer_schema(record: CaseRecord) -> BundleSchema:
    """Infer the schema of the bundle that made `record` from the measures that it has."""
    structures = tuple(record.structures)
    measures = {(row["measure"], row["unit"]) for row in record.rows}
    if DENSITY in measures:
        return BundleSchema(structures, "fundus")
    if AREA in measures:
        return BundleSchema(structures, "picture")
    is_legacy_ct = _is_legacy(record) and not set(structures).isdisjoint(ABDOMINAL_ORGANS)
    is_ct = is_legacy_ct or not measures.isdisjoint(HOUNSFIELD_MEASURES)
    return BundleSchema(structures, "ct" if is_ct else "mri")


def _is_legacy(record: CaseRecord) -> bool:
    """Return whether a release before 0.4.0 measured the case. Those releases stored neither of these fields."""
    return not record.model and not record.shape


def _get_origin_cells(record: CaseRecord) -> dict[str, Any]:
    """Return the cells that name the bundle, mask and weights of `record`, and its voxel size if that is known."""
    cells: dict[str, Any] = {"bundle": record.bundle, "mask": record.mask, "model": record.model}
    first_row = record.rows[0] if record.rows else {}
    for column in VOXEL_SIZE_COLUMNS:
        size = first_row.get(column)
        cells[column] = float(f"{float(size):.{_VOXEL_SIZE_DIGITS}g}") if size else None
    return cells


def _format_value(value: Any, record: CaseRecord) -> Any:
    """Round a measured value. Text from a rebuilt record is parsed, or a negative number would be quoted as text."""
    if isinstance(value, str):
        for parse_number in (int, float):
            with suppress(ValueError):
                return parse_number(value)
        return value
    if value is None or _is_legacy(record):
        return value
    return round_value(value)
