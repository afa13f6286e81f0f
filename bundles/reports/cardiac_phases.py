"""Pair the end-diastolic and end-systolic files of a heart."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from bundles.io.case_names import get_cine_id
from bundles.io.nifti import read_nifti
from bundles.metrics.cardiac import (
    FUNCTION_MEASURES,
    compute_pair_cardiac_function,
    flag_truncated_pair,
    get_left_ventricle_volume,
)
from bundles.metrics.cardiac_structures import LEFT_VENTRICLE
from bundles.reports.manifest import CaseRecord
from bundles.utils.errors import InputError

_AFFINE_TOLERANCE_MM = 1e-3

_NO_PARTNER_NOTE = "No ejection fraction is given: no other phase has both the same input directory and the same grid."
_UNKNOWN_DIRECTORY_NOTE = (
    "No ejection fraction is given: the input directory of a phase is not on record. Segment both phases again."
)
_AMBIGUOUS_NOTE = (
    "No ejection fraction is given: more than two files are phases of this heart. "
    "Segment only end-diastole and end-systole, or the whole cine as one 4D file."
)
_ASSUMED_DIRECTORY_NOTE = "Both files are assumed to come from one input directory, which is not on record."

type Grid = tuple[Sequence[int], Sequence[float]]  # the shape, and the elements of the affine


def pair_cardiac_phases(
    records: Sequence[CaseRecord], output_dir: Path
) -> tuple[list[CaseRecord], list[list[CaseRecord]]]:
    """Group the records by heart, and add the cardiac function of each pair of phases to its end-diastolic record.

    Two records are a pair if their names differ only in the phase, they come from one input directory, they share a
    grid, and no third record does. A record that is named like a phase of another but is not paired gets a note.

    Args:
        records: all records of the output directory.
        output_dir: contains the masks, which give the grid where a record does not.

    Returns:
        The updated `records` in the same order, and the updated records of each heart. A pair starts with end-diastole.
    """
    hearts = []
    phases_by_name = defaultdict(list)
    for record in records:
        if LEFT_VENTRICLE not in record.structures:
            continue
        cine_id = get_cine_id(record.case)
        if cine_id is None or has_frames(record):
            hearts.append([record])
        else:
            phases_by_name[cine_id, record.bundle].append(_drop_function_rows(record))
    for phases in phases_by_name.values():
        if len(phases) == 1:
            hearts.append(phases)
        else:
            hearts += map(_combine_phases, _group_phases(phases, output_dir))
    updated_records = {record.stem: record for heart in hearts for record in heart}
    return [updated_records.get(record.stem, record) for record in records], hearts


def has_frames(record: CaseRecord) -> bool:
    """Return whether `record` is that of a 4D image."""
    return any(row["frame"] for row in record.rows)


def _drop_function_rows(record: CaseRecord) -> CaseRecord:
    """Drop the function of an earlier pairing, which a record has if it was rebuilt from a table."""
    rows = [row for row in record.rows if (row["measure"], row["unit"]) not in FUNCTION_MEASURES]
    return replace(record, rows=rows)


def _group_phases(phases: Sequence[CaseRecord], output_dir: Path) -> Iterator[list[CaseRecord]]:
    """Yield the groups of phases that are connected by a common input directory and grid."""
    grids = {phase.stem: _read_grid(phase, output_dir) for phase in phases}
    remaining_phases = list(phases)
    while remaining_phases:
        group = [remaining_phases.pop(0)]
        for phase in group:  # breadth-first search: the loop also visits the phases that it appends
            for candidate in list(remaining_phases):
                if _may_share_directory(phase, candidate) and _is_same_grid(grids[phase.stem], grids[candidate.stem]):
                    group.append(candidate)
                    remaining_phases.remove(candidate)
        yield group


def _combine_phases(phases: Sequence[CaseRecord]) -> list[CaseRecord]:
    """Return the records of one heart with its function, or with a note that says why it has none."""
    if len(phases) != 2:
        return _append_note(phases, _NO_PARTNER_NOTE if len(phases) == 1 else _AMBIGUOUS_NOTE)
    is_directory_known = all(phase.directory_digest for phase in phases)
    if not is_directory_known and not get_cine_id(phases[0].case):  # a name such as frame01 identifies no patient
        return _append_note(phases, _UNKNOWN_DIRECTORY_NOTE)
    systole, diastole = sorted(phases, key=lambda phase: (get_left_ventricle_volume(phase.rows), phase.stem))
    note = f"With {systole.case} as end-systole."
    if not is_directory_known:
        note = f"{note} {_ASSUMED_DIRECTORY_NOTE}"
    diastolic_rows, systolic_rows = flag_truncated_pair(diastole.rows, systole.rows)
    diastolic_rows += compute_pair_cardiac_function(diastole.rows, systole.rows, note)
    return [replace(diastole, rows=diastolic_rows), replace(systole, rows=systolic_rows)]


def _may_share_directory(first: CaseRecord, second: CaseRecord) -> bool:
    """Return whether two records have the same input directory, or that of either is unknown."""
    digests = (first.directory_digest, second.directory_digest)
    return digests[0] == digests[1] or not all(digests)


def _read_grid(record: CaseRecord, output_dir: Path) -> Grid | None:
    """Return the grid of the input, or that of the mask for a record of version 0.3.0. None if it is unreadable."""
    if record.shape:
        return record.shape, record.affine
    try:
        mask = read_nifti(output_dir / record.mask)
    except InputError:
        return None
    assert mask.affine is not None
    return mask.shape, mask.affine.ravel().tolist()


def _is_same_grid(first: Grid | None, second: Grid | None) -> bool:
    """Return whether both grids are known, and have the same shape and affine."""
    if first is None or second is None or tuple(first[0]) != tuple(second[0]):
        return False
    element_pairs = zip(first[1], second[1], strict=False)
    return all(abs(element - other_element) <= _AFFINE_TOLERANCE_MM for element, other_element in element_pairs)


def _append_note(records: Sequence[CaseRecord], note: str) -> list[CaseRecord]:
    """Return `records` with `note` as a further note without a flag."""
    return [replace(record, caveats=[*record.caveats, ("", note)]) for record in records]
