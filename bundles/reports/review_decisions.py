"""Read `review.csv`, and match its decisions to the masks that they were made for."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from bundles.reports.manifest import CaseRecord, Manifest
from bundles.utils.csv_tables import read_csv_rows
from bundles.utils.errors import MAX_LISTED_ITEMS, InputError
from bundles.utils.files import exists

log = logging.getLogger(__name__)

DECISIONS_FILE = "review.csv"
_DECISIONS = {"accept": "accept", "accepted": "accept", "reject": "reject", "rejected": "reject"}


class ReviewRow(NamedTuple):
    """One row of `review.csv`. The attribute names are its columns."""

    case: str
    bundle: str
    decision: str
    comment: str
    mask_digest: str


def compute_review_digest(record: CaseRecord) -> str:
    """Return the value of the column `mask_digest` for a case.

    It also identifies the case and the bundle, because a spreadsheet changes names such as 007. Its prefix keeps a
    spreadsheet from parsing it as a number.
    """
    identity = (record.case, record.bundle, record.content_digest or record.mask_digest)
    return f"sha256:{sha256(ascii(identity).encode()).hexdigest()[:16]}"


def read_review_rows(path: Path) -> list[ReviewRow]:
    """Read `review.csv` as the review page or a spreadsheet saved it. A missing file has no rows.

    Raises:
        InputError: if the file is unreadable or lacks a column.
    """
    if not exists(path):
        return []
    # Decisions and digests are ASCII, so they survive a spreadsheet's legacy encoding.
    rows = read_csv_rows(path, lambda columns: [name for name in ReviewRow._fields if name not in columns], "replace")
    return [_parse_row(cells) for cells in rows.values()]


def load_review_decisions(manifest: Manifest) -> dict[tuple[str, str], str]:
    """Return "accept" or "reject" by case and bundle, for each mask that is unchanged since its review.

    An invalid file or row is logged and ignored, so that it cannot prevent the tables from being written.
    """
    path = manifest.output_dir / DECISIONS_FILE
    try:
        rows = [row for row in read_review_rows(path) if row.decision]
    except InputError as error:
        log.warning("The column review_decision is left empty. %s", error)
        return {}
    if not rows:
        return {}
    rows_by_digest = defaultdict(list)
    for row in rows:
        rows_by_digest[row.mask_digest].append(row)
    unsegmented_keys = {(item.case, item.bundle) for item in manifest.list_unsegmented()}

    decisions = {}
    invalid_cases = []
    for record in manifest.list_records():
        key = (record.case, record.bundle)
        digest = compute_review_digest(record)
        if digest not in rows_by_digest or key in unsegmented_keys or not manifest.is_mask_unchanged(record):
            continue
        values = {row.decision for row in rows_by_digest.pop(digest)}
        if values in ({"accept"}, {"reject"}):
            decisions[key] = values.pop()
        else:
            invalid_cases.append(f"{record.case} ({' and '.join(sorted(values))})")
    lapsed_cases = [row.case for unmatched_rows in rows_by_digest.values() for row in unmatched_rows]
    _log_ignored_cases(path, "expected either accept or reject in the column decision", invalid_cases)
    _log_ignored_cases(path, "their masks changed or are missing, so they need another review", lapsed_cases)
    return decisions


def _parse_row(cells: dict[str, str]) -> ReviewRow:
    """Convert the cells of one line. A decision that is not recognized is kept as it is."""
    row = ReviewRow(*(cells[column] for column in ReviewRow._fields))
    return row._replace(decision=_DECISIONS.get(row.decision.lower(), row.decision))


def _log_ignored_cases(path: Path, reason: str, cases: Sequence[str]) -> None:
    if cases:
        names = ", ".join(cases[:MAX_LISTED_ITEMS]) + (" and others" if len(cases) > MAX_LISTED_ITEMS else "")
        log.warning("%s: ignored the decisions of %d case(s), %s: %s.", path, len(cases), reason, names)
