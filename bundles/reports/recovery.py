"""Rebuild the missing records of an output directory from its table of measurements."""

import csv
import io
from collections import defaultdict
from pathlib import Path

from bundles.io.mask_writer import read_unmodified_mask
from bundles.metrics.measurement_rows import VOXEL_SIZE_COLUMNS
from bundles.reports.manifest import CaseRecord, Manifest, compute_file_digest
from bundles.utils.errors import InputError
from bundles.utils.files import exists, unescape_csv_cell

MEASURE_COLUMNS = ("structure", "frame", "measure", "value", "unit")
_RECORD_COLUMNS = (*MEASURE_COLUMNS, "flag", "note", *VOXEL_SIZE_COLUMNS)
_REBUILT_NOTE = "The record of this case was rebuilt from the table of measurements. Segment it again to complete it."

type TableRow = dict[str, str]


def read_measurement_rows(path: Path) -> list[TableRow]:
    """Return the rows of a table of measurements, or none if the file is missing or has other columns."""
    text = path.read_bytes().decode("utf-8-sig", "replace") if exists(path) else ""
    reader = csv.DictReader(io.StringIO(text, newline=""))
    try:
        if list(reader.fieldnames or ())[:6] != ["case", *MEASURE_COLUMNS]:
            return []
        return [{key: unescape_csv_cell(cell or "") for key, cell in cells.items() if key} for cells in reader]
    except csv.Error:
        return []


def rebuild_missing_records(manifest: Manifest, table_path: Path, is_edited: bool) -> int:
    """Store a record for each mask that the table lists and the manifest lacks, and return their number.

    Rows whose mask is gone, or whose name a spreadsheet has altered, get no record.

    Args:
        manifest: the records of the output directory. The caller must hold its lock.
        table_path: its table of measurements.
        is_edited: whether the table is known to have changed since it was written.
    """
    rows_by_mask = defaultdict(list)
    for row in read_measurement_rows(table_path):
        suffix = "_seg.nii.gz" if row["unit"] in ("ml", "voxels", "g", "%") else "_seg.png"
        rows_by_mask[row.get("mask") or row["case"] + suffix].append(row)
    record_count = 0
    for mask_name, rows in rows_by_mask.items():
        stem = mask_name.rpartition("_seg.")[0]
        if manifest.get_last_record(stem):
            continue
        mask_path = manifest.output_dir / mask_name
        if not exists(mask_path) or manifest.output_dir.resolve() not in mask_path.resolve().parents:
            continue
        structures = list(dict.fromkeys(row["structure"] for row in rows))
        had_record = "bundle" in rows[0]  # versions before 0.3.0 kept no records
        is_corrected = rows[0].get("corrected") == "True"
        is_outdated = had_record and (
            is_edited or is_corrected or not _is_unchanged_since(mask_path, table_path, len(structures) + 1)
        )
        record = CaseRecord(
            case=rows[0]["case"],
            stem=stem,
            bundle=rows[0].get("bundle", ""),
            structures=structures,
            mask=mask_name,
            mask_digest="" if is_outdated else compute_file_digest(mask_path),
            corrected=is_corrected,
            rows=[{key: row.get(key, "") for key in _RECORD_COLUMNS} for row in rows],
            caveats=[("", _REBUILT_NOTE)] if had_record else [],
            model=rows[0].get("model", ""),
        )
        manifest.write_record(record)
        record_count += 1
    return record_count


def _is_unchanged_since(mask_path: Path, table_path: Path, class_count: int) -> bool:
    """Return whether the mask is uncorrected and no newer than the table, so that the table's values describe it."""
    try:
        is_unmodified = read_unmodified_mask(mask_path, class_count) is not None
    except InputError:
        return False
    return is_unmodified and mask_path.stat().st_mtime <= table_path.stat().st_mtime
