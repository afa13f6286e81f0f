"""Write `review.html`, a static page on which each mask of an output directory is accepted or rejected."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from bundles.io.writers.colors import CLASS_COLORS
from bundles.metrics.cardiac import FUNCTION_MEASURES
from bundles.metrics.measurement_rows import MeasurementRow, round_value
from bundles.reports.case_summaries import CaseSummary
from bundles.reports.manifest import CaseRecord, Manifest
from bundles.reports.review_decisions import DECISIONS_FILE, ReviewRow, compute_review_digest, read_review_rows
from bundles.reports.templates import load_template
from bundles.utils.errors import InputError
from bundles.utils.files import write_text

_UNRELIABLE_CONFIDENCE_FLAGS = frozenset(("unfamiliar", "implausible"))


def write_review(path: Path, summaries: Sequence[CaseSummary], manifest: Manifest) -> None:
    """Write the review page, with the least reliable case first.

    The page embeds the measurements and the rows of `review.csv`. It loads the images of a case when it shows it.

    Args:
        path: the file to write, in the output directory.
        summaries: all cases of the output directory.
        manifest: its records.
    """
    saved_rows: list[ReviewRow] = []
    with suppress(InputError):  # `load_review_decisions` reports it
        saved_rows = read_review_rows(manifest.output_dir / DECISIONS_FILE)
    data = {
        "cases": [_describe_case(summary, manifest) for summary in sorted(summaries, key=_compute_sort_key)],
        "savedRows": [row._asdict() for row in saved_rows],
        "colors": CLASS_COLORS,
    }
    flagged_count = sum(bool(summary.flags) for summary in summaries)
    write_text(path, load_template("review").render(data=data, case_count=len(summaries), flagged_count=flagged_count))


def _describe_case(summary: CaseSummary, manifest: Manifest) -> dict[str, Any]:
    """Return the page's data for one case. Only a case with a "digest" can be reviewed."""
    status_tags = [] if summary.status == "segmented" else [summary.status]
    description = {
        "name": summary.case,
        "bundle": summary.bundle,
        "confidence": summary.confidence,
        "tags": list(dict.fromkeys([*summary.flags, *status_tags])),
        "notes": summary.notes,
    }
    record = summary.case_record
    if record is None or summary.status == "changed":  # the images of a changed mask show an earlier one
        return description
    return description | {
        "model": record.model,
        "digest": compute_review_digest(record),
        "previewUrl": _get_relative_url(manifest.get_preview_path(record.stem), manifest),
        "stackUrl": _get_relative_url(manifest.get_slice_stack_path(record.stem), manifest),
        "structures": _describe_structures(summary, record),
    }


def _describe_structures(summary: CaseSummary, record: CaseRecord) -> list[dict[str, Any]]:
    """Return the confidence, the flag and the measures of each structure, in class order."""
    measures = defaultdict(list)
    for row in record.rows:
        if row["value"] not in (None, ""):
            measures[row["structure"]].append(_describe_measure(row))
    class_confidence = summary.class_confidence
    class_flags = summary.class_flags
    return [
        {
            "name": name,
            "confidence": class_confidence.get(name),
            "flag": class_flags.get(name),
            "measures": measures[name],
        }
        for name in record.structures
    ]


def _describe_measure(row: MeasurementRow) -> tuple[str, str, int | None]:
    """Return the name, the formatted value and, for a measure of one frame of a 4D image, the frame number."""
    value = row["value"]
    text = value if isinstance(value, str) else f"{round_value(value):,}"  # a rebuilt record holds text
    is_function_measure = (row["measure"], row["unit"]) in FUNCTION_MEASURES
    frame_number = int(row["frame"]) if row["frame"] and not is_function_measure else None
    return row["measure"], f"{text} {row['unit']}".strip(), frame_number


def _get_relative_url(path: Path, manifest: Manifest) -> str:
    relative_parts = path.parts[len(manifest.output_dir.parts) :]
    return quote(os.fsencode("/".join(relative_parts)))


def _compute_sort_key(summary: CaseSummary) -> tuple[int, float]:
    """Order rejected inputs, cases with an unreliable confidence, the others by confidence, and then edited masks.

    A case with a flagged structure is ranked by the confidence of that structure, if it is lower.
    """
    if summary.status == "refused":
        return 0, 0
    if summary.status != "segmented":
        return 4, 0
    if not _UNRELIABLE_CONFIDENCE_FLAGS.isdisjoint(summary.flags):
        return 1, summary.confidence or 0
    if summary.confidence is None:
        return 3, -len(summary.flags)
    flagged_confidences = [summary.class_confidence.get(structure) for structure in summary.class_flags]
    return 2, min([summary.confidence, *(value for value in flagged_confidences if value is not None)])
