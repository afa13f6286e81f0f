"""Converting a table of cases in CSV format to datalist entries."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bundles.utils.csv_tables import read_csv_rows
from bundles.utils.errors import InputError

CSV_SUFFIXES = (".csv", ".tsv")

# Column names are matched in lower case and without separators.
_PATH_COLUMN = re.compile(r"(?P<role>image|label|mask|segmentation)s?(path|file|filename|filepath)?(?P<number>\d*)")
_GROUP_COLUMN = re.compile(r"(patient|subject)(id)?")
_LABEL_ROLES = ("label", "mask", "segmentation")  # in order of precedence
_CATEGORY_KEYS = ("group", "site", "diagnosis", "fold")
_MISSING_VALUES = ("na", "n/a", "#n/a", "nan", "null")  # how R, spreadsheets and databases write an empty cell
_FORMATTED_NUMBER = re.compile(r"\d+([.,]0+|([.,]\d+)?E\+0\d)", re.IGNORECASE)


def read_csv_entries(path: Path) -> dict[int, dict[str, Any]]:
    """Read a table with a header and one case in each row.

    The columns are the keys of a JSON datalist entry. Numbered columns, such as `image_1` and `image_2`, list several
    files. Without a `group` column, a `patient` or `subject` column defines the groups.

    Returns:
        The datalist entries by line number. Empty cells are omitted.

    Raises:
        InputError: if the file is unreadable, has no image or label column, has a row without an image, or spells
            one group, site, diagnosis or fold in several ways.
    """
    rows = read_csv_rows(path, _find_missing_columns)
    columns = list(next(iter(rows.values()), ()))
    image_columns = _find_path_columns(columns, "image")
    label_columns = _select_label_columns(columns, list(rows.values()))
    group_columns = ["group", *(column for column in columns if _GROUP_COLUMN.fullmatch(_remove_separators(column)))]
    path_columns = {column for column in columns if _PATH_COLUMN.fullmatch(_remove_separators(column))}
    entries = {}
    for line_number, row in rows.items():
        for column in image_columns:
            if not row[column]:
                raise InputError(
                    path, f"has no path in the column {column!r} in line {line_number}. Add it, or delete the row."
                )
        entry: dict[str, Any] = {column: cell for column, cell in row.items() if cell and column not in path_columns}
        entry["image"] = [row[column] for column in image_columns]
        if label_paths := [row[column] for column in label_columns if row[column]]:
            entry["label"] = label_paths
        if groups := [row[column] for column in group_columns if row.get(column)]:
            entry["group"] = groups[0]
        entries[line_number] = entry
    for key in _CATEGORY_KEYS:
        _normalize_categories(path, entries, key)
    return entries


def _normalize_categories(path: Path, entries: Mapping[int, dict[str, Any]], key: str) -> None:
    """Normalize the values of `key` in place, and reject near-duplicates, which could split one patient in two."""
    first_spellings: dict[str, str] = {}
    for line_number, entry in entries.items():
        value = unicodedata.normalize("NFKC", entry.pop(key, ""))
        if not value or (key == "fold" and value.lower() in _MISSING_VALUES):
            continue
        if _FORMATTED_NUMBER.fullmatch(value):
            value = repr(float(value.replace(",", "."))).removesuffix(".0")
        first_spelling = first_spellings.setdefault(value.casefold().rstrip("."), value)
        if value != first_spelling:
            raise InputError(
                path,
                f"has the {key} {value!r} in line {line_number}, but {first_spelling!r} in an earlier line. "
                "Use one spelling, or clearly different names.",
            )
        entry[key] = value


def _remove_separators(column: str) -> str:
    """Return a column name without spaces, underscores and punctuation."""
    return re.sub(r"[\W_]", "", column)


def _find_path_columns(columns: Sequence[str], role: str) -> list[str]:
    """Return the columns that hold the paths for `role`, sorted by their number."""
    numbers = {}
    for column in columns:
        match = _PATH_COLUMN.fullmatch(_remove_separators(column))
        if match and match["role"] == role:
            numbers[column] = int(match["number"] or 0)
    return sorted(numbers, key=numbers.__getitem__)


def _find_missing_columns(columns: Sequence[str]) -> list[str]:
    """Return which of "image" and "label" a header lacks."""
    missing_columns = [] if _find_path_columns(columns, "image") else ["image"]
    if not any(_find_path_columns(columns, role) for role in _LABEL_ROLES):
        missing_columns.append("label")
    return missing_columns


def _select_label_columns(columns: Sequence[str], rows: Sequence[Mapping[str, str]]) -> list[str]:
    """Return the label columns. Next to a `mask` column, `label` often holds a diagnosis instead of a path."""
    candidates = [role_columns for role in _LABEL_ROLES if (role_columns := _find_path_columns(columns, role))]
    for role_columns in candidates:
        if any(re.search(r"[/\\]|\.[A-Za-z]", row[role_columns[0]]) for row in rows):
            return role_columns
    return candidates[0] if candidates else []
