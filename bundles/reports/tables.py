"""Write the files that list all cases of an output directory. The caller must hold the directory's lock."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from bundles.reports.cardiac_phases import pair_cardiac_phases
from bundles.reports.case_summaries import CaseKey, CaseSummary, load_current_records, summarize_cases
from bundles.reports.manifest import Manifest, compute_file_digest, find_unused_path, generate_numbered_paths
from bundles.reports.recovery import read_measurement_rows, rebuild_missing_records
from bundles.reports.review import write_review
from bundles.reports.spreadsheet import Table, write_spreadsheet
from bundles.reports.table_contents import BundleSchema, build_case_table, build_measurement_table, build_patient_table
from bundles.utils.errors import UserError
from bundles.utils.files import escape_csv_cell, exists, read_json, unescape_csv_cell, write_json

log = logging.getLogger(__name__)

MEASUREMENTS_FILE = "measurements.csv"
CASES_FILE = "cases.csv"
PATIENTS_FILE = "patients.csv"
REVIEW_FILE = "review.html"

_STATE_FILE = "tables.json"
# The start of each file, ignoring quotes. A file with the same name and another start is the user's.
_SIGNATURES = {
    MEASUREMENTS_FILE: "case,structure,frame,measure,value,unit",
    CASES_FILE: "case,bundle,status,confidence,flags",
    PATIENTS_FILE: "patient,bundle,cases,confidence,flags",
    REVIEW_FILE: r"(?s)<!doctype html>.*<title>Review of \d+ cases</title>",
}
_SIGNATURE_BYTES = 1024
_COMPARED_COLUMNS = ("mask", "structure", "frame", "measure", "unit", "value")
_MAX_NAMED_CASES = 5


class _FileState(NamedTuple):
    """The name that a file has in this directory, and its digest when it was written. None requests a backup."""

    file_name: str
    digest: str | None


type _State = dict[str, _FileState]
type _Rows = Sequence[Mapping[str, Any]]

_STATE_ADAPTER = TypeAdapter(dict[str, _FileState])


def recover_records(manifest: Manifest) -> None:
    """Quarantine damaged records, and rebuild missing ones from the table of measurements.

    The tables may hold more than can be rebuilt, so the next `write_tables` then keeps a backup of them.
    """
    state = _read_state(manifest)
    file_name, digest = _get_file_state(manifest, state, MEASUREMENTS_FILE)
    table_path = manifest.output_dir / file_name
    is_edited = digest is not None and exists(table_path) and compute_file_digest(table_path) != digest
    damaged_count = manifest.quarantine_damaged_files()
    rebuilt_count = rebuild_missing_records(manifest, table_path, is_edited)
    if rebuilt_count:
        log.warning("Rebuilt the records of %d cases from %s.", rebuilt_count, table_path)
    if damaged_count or rebuilt_count:
        _write_state(manifest, _request_backup(state))


def write_tables(
    manifest: Manifest,
    keep_backup: bool = False,
    review_decisions: Mapping[CaseKey, str] | None = None,
    bundle_schemas: Mapping[str, BundleSchema] | None = None,
) -> tuple[list[CaseSummary], Path]:
    """Regenerate the tables and the review page from the records of an output directory.

    Args:
        manifest: the records.
        keep_backup: keep the earlier tables. They are also kept if they were edited, or if a value would be lost.
        review_decisions: the value of the column `review_decision`, by the names of the case and the bundle.
        bundle_schemas: the schema of the running bundle by its name, so that `cases.csv` has all its columns even if
            no case was segmented.

    Returns:
        The summary of each case, and the path of the review page.

    Raises:
        UserError: if a file cannot be replaced, as while it is open in Excel. All other files are written first.
    """
    records, hearts = pair_cardiac_phases(load_current_records(manifest), manifest.output_dir)
    summaries = summarize_cases(records, manifest.list_unsegmented(), review_decisions or {})
    tables: dict[str, Table] = {
        MEASUREMENTS_FILE: build_measurement_table(records),
        CASES_FILE: build_case_table(summaries, bundle_schemas or {}),
        PATIENTS_FILE: build_patient_table(hearts, summaries),
    }
    state = _read_state(manifest)
    if _check_lost_values(manifest, state, tables[MEASUREMENTS_FILE].rows) or keep_backup:
        state = _request_backup(state)

    writers: dict[str, tuple[Callable[[Path], None], bool]] = {
        name: (partial(write_spreadsheet, table=table), bool(table.rows)) for name, table in tables.items()
    }
    writers[REVIEW_FILE] = (lambda path: write_review(path, summaries, manifest), bool(summaries))
    locked_paths = []
    for name, (write_file, has_content) in writers.items():
        path = manifest.output_dir / name
        try:
            file_name, digest = _get_file_state(manifest, state, name)
            path = manifest.output_dir / file_name
            if has_content or exists(path):
                _back_up_if_changed(path, digest)
                write_file(path)
                state[name] = _FileState(file_name, compute_file_digest(path))
        except PermissionError:
            locked_paths.append(str(path))
    _write_state(manifest, state)
    if locked_paths:
        raise UserError(
            f"{', '.join(locked_paths)}: cannot be replaced, because permission is denied. If it is open in Excel or "
            "another program, close it and run the same command again. The masks and all other files were written, "
            "and finished cases are not segmented again."
        )
    return summaries, manifest.output_dir / _get_file_state(manifest, state, REVIEW_FILE).file_name


def _read_state(manifest: Manifest) -> _State:
    """Return the content of `tables.json`, which is empty if the file is missing or damaged."""
    try:
        return _STATE_ADAPTER.validate_python(read_json(manifest.directory / _STATE_FILE))
    except FileNotFoundError, ValueError:
        return {}


def _write_state(manifest: Manifest, state: _State) -> None:
    """Write `tables.json`."""
    write_json(manifest.directory / _STATE_FILE, dict(sorted(state.items())))


def _request_backup(state: _State) -> _State:
    """Return `state` without the digests of the tables. A table without a digest is never overwritten."""
    return {name: file if name == REVIEW_FILE else file._replace(digest=None) for name, file in state.items()}


def _get_file_state(manifest: Manifest, state: _State, name: str) -> _FileState:
    """Return the stored state of a file, or else the first numbered variant of `name` that is not the user's file."""
    if name in state:
        return state[name]
    paths = generate_numbered_paths(manifest.output_dir / name)
    path = next(path for path in paths if not exists(path) or _has_signature(path, _SIGNATURES[name]))
    return _FileState(path.name, None)


def _has_signature(path: Path, signature: str) -> bool:
    """Return whether `path` is a file that is blank or whose start matches the pattern `signature`."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_SIGNATURE_BYTES).decode("utf-8-sig", "replace").replace('"', "")
    return not start.strip() or re.match(signature, start) is not None


def _check_lost_values(manifest: Manifest, state: _State, rows: _Rows) -> bool:
    """Return whether replacing `measurements.csv` with `rows` loses a case or a value, and log the lost cases."""
    with suppress(PermissionError):
        table_path = manifest.output_dir / _get_file_state(manifest, state, MEASUREMENTS_FILE).file_name
        earlier_rows = read_measurement_rows(table_path)
        return _report_dropped_cases(manifest, earlier_rows, rows) > 0 or _has_changed_values(earlier_rows, rows)
    return False  # an unreadable table is not replaced either, so the next run compares it


def _report_dropped_cases(manifest: Manifest, earlier_rows: _Rows, rows: _Rows) -> int:
    """Log the cases of the earlier table whose masks no longer exist, and return their number."""
    current_masks = {_format_cell(row["mask"]) for row in rows}
    cases_by_mask = {row["mask"]: row["case"] for row in earlier_rows if row.get("mask")}
    dropped_cases = [
        case
        for mask_name, case in cases_by_mask.items()
        if mask_name not in current_masks and not exists(manifest.output_dir / mask_name)
    ]
    if dropped_cases:
        log.warning(
            "Dropped the rows of %d case(s) from the tables, because their masks were moved or deleted: %s%s.",
            len(dropped_cases),
            ", ".join(dropped_cases[:_MAX_NAMED_CASES]),
            " and others" if len(dropped_cases) > _MAX_NAMED_CASES else "",
        )
    return len(dropped_cases)


def _has_changed_values(earlier_rows: _Rows, rows: _Rows) -> bool:
    """Return whether `rows` lack or change a value of `earlier_rows`, other than by a correction of its mask."""
    corrected_masks = {_format_cell(row["mask"]) for row in rows if row["corrected"]}
    current_cells = {tuple(_format_cell(row[column]) for column in _COMPARED_COLUMNS) for row in rows}
    return any(
        tuple(row.get(column) for column in _COMPARED_COLUMNS) not in current_cells
        for row in earlier_rows
        if row["value"] and row.get("mask") not in corrected_masks
    )


def _format_cell(value: Any) -> str:
    """Return `value` as `read_measurement_rows` reads it back from a table."""
    text = "" if value is None else unescape_csv_cell(str(escape_csv_cell(value)))
    return text.encode(errors="backslashreplace").decode()


def _back_up_if_changed(path: Path, digest: str | None) -> None:
    """Rename the file at `path` to `*-earlier` unless it has the digest `digest`."""
    if exists(path) and compute_file_digest(path) != digest:
        backup_path = path.rename(find_unused_path(path.with_stem(f"{path.stem}-earlier")))
        log.warning("%s is regenerated. The earlier file is kept as %s.", path, backup_path.name)
