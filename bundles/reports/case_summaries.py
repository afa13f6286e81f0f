"""The status, flags, notes and measures of each case, as the tables and the review page show them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bundles.metrics.cardiac import FUNCTION_MEASURES
from bundles.metrics.measurement_rows import CUT_OFF, MeasurementRow
from bundles.reports.manifest import CaseRecord, Manifest, UnsegmentedCase, compute_file_digest

type CaseKey = tuple[str, str]  # the names of the case and the bundle

_CHANGED = "changed"
_CHANGED_CELLS = {
    "value": None,
    "flag": _CHANGED,
    "note": "The mask was changed. Segment its image again to measure it.",
}


@dataclass(frozen=True)
class CaseSummary:
    """The result of one bundle for one case.

    Attributes:
        status: "segmented", "corrected", "changed", "kept" or "refused".
        flags: the distinct flags of the case and of its measurements.
        notes: their notes, with each sentence stated once.
        measures: values by structure, measure and unit, without those of the single frames of a 4D image.
        case_record: None for the statuses "kept" and "refused".
        review_decision: the reviewer's decision on the current mask, or "".
    """

    case: str
    bundle: str
    status: str
    flags: Sequence[str]
    notes: Sequence[str]
    measures: dict[tuple[str, str, str], Any]
    case_record: CaseRecord | None = None
    review_decision: str = ""

    @property
    def confidence(self) -> float | None:
        """The estimated Dice of the case, or None without an estimate."""
        return self.case_record.confidence if self.case_record else None

    @property
    def class_confidence(self) -> dict[str, float | None]:
        """The estimated Dice of each structure. Empty without an estimate."""
        if self.case_record is None:
            return {}
        return dict(zip(self.case_record.structures, self.case_record.class_confidence, strict=False))

    @property
    def class_flags(self) -> dict[str, str]:
        """The flag of each structure whose mask probably failed."""
        if self.case_record is None:
            return {}
        class_flags = zip(self.case_record.structures, self.case_record.class_caveats, strict=False)
        return {structure: flag[0] for structure, flag in class_flags if flag and flag[0]}


def load_current_records(manifest: Manifest) -> list[CaseRecord]:
    """Return the records of an output directory. Those whose mask changed after it was measured have no values."""
    records = []
    for record in manifest.list_records():
        is_current = compute_file_digest(manifest.output_dir / record.mask) == record.mask_digest
        records.append(record if is_current else _invalidate_record(record))
    return records


def summarize_cases(
    records: Sequence[CaseRecord], unsegmented_cases: Sequence[UnsegmentedCase], review_decisions: Mapping[CaseKey, str]
) -> list[CaseSummary]:
    """Summarize each case, sorted by the names of the case and the bundle.

    Args:
        records: the current records.
        unsegmented_cases: the cases without a mask. Each replaces a record of the same name, whose values may belong
            to another image.
        review_decisions: the reviewer's decisions. One is ignored if the mask changed after it was measured.
    """
    summaries = {}
    for record in records:
        key = (record.case, record.bundle)
        summaries[key] = _summarize_record(record, review_decisions.get(key, ""))
    for case in unsegmented_cases:
        key = (case.case, case.bundle)
        summaries[key] = CaseSummary(*key, case.status, (), [case.note], {}, None, review_decisions.get(key, ""))
    return [summaries[key] for key in sorted(summaries)]


def remove_repeated_sentences(notes: Iterable[str]) -> list[str]:
    """Return the `notes` that are not empty, without the sentences that an earlier note has."""
    earlier_sentences = {""}
    unique_notes = []
    for note in notes:
        sentences = [sentence for sentence in re.split(r"(?<=\.) ", note) if sentence not in earlier_sentences]
        earlier_sentences.update(sentences)
        if sentences:
            unique_notes.append(" ".join(sentences))
    return unique_notes


def _invalidate_record(record: CaseRecord) -> CaseRecord:
    """Return `record` without the values and estimates that describe its earlier mask."""
    rows = [row | _CHANGED_CELLS for row in record.rows]
    return replace(
        record, rows=rows, corrected=True, confidence=None, caveats=(), class_confidence=(), class_caveats=()
    )


def _summarize_record(record: CaseRecord, review_decision: str) -> CaseSummary:
    """Collect the flags, notes and measures of one record."""
    # Nearly every CT truncates the aorta, so that flag would mark every case.
    reported_rows = [row for row in record.rows if (row["structure"], row["flag"]) != ("aorta", CUT_OFF)]
    quality_flags = [*record.caveats, *filter(None, record.class_caveats)]
    all_flags = [flag for flag, _ in quality_flags] + [row["flag"] for row in reported_rows]
    flags = list(dict.fromkeys(filter(None, all_flags)))
    case_notes = [note for _, note in quality_flags]
    row_notes = _merge_row_notes(reported_rows, case_notes)
    notes = remove_repeated_sentences([*case_notes, *row_notes])
    measures = {
        (row["structure"], row["measure"], row["unit"]): row["value"]
        for row in record.rows
        if not row["frame"] or (row["measure"], row["unit"]) in FUNCTION_MEASURES
    }
    status = "corrected" if record.corrected else "segmented"
    if _CHANGED in flags:
        status = _CHANGED
        review_decision = ""
    return CaseSummary(record.case, record.bundle, status, flags, notes, measures, record, review_decision)


def _merge_row_notes(rows: Sequence[MeasurementRow], case_notes: Sequence[str]) -> Iterator[str]:
    """Yield the notes of `rows` without `case_notes`. Notes that differ only in their structure are merged."""
    names_by_context = defaultdict[tuple[str, str], dict[str, None]](dict)
    for row in rows:
        note = row["note"]
        for case_note in filter(None, case_notes):
            note = note.replace(f" {case_note}", "").replace(case_note, "")
        if note := note.strip():
            prefix, name, suffix = note.partition(f" {row['structure']}")
            names_by_context[prefix, suffix][name] = None
    for (prefix, suffix), names in names_by_context.items():
        yield prefix + ",".join(names) + suffix
