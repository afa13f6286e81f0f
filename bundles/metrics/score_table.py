"""Reading `scores.csv`, as an evaluation wrote it or as a spreadsheet saved it again."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bundles.metrics.statistics import DISTANCE_METRICS
from bundles.utils.csv_tables import read_csv_rows
from bundles.utils.errors import FLAG_VALUES, InputError

type ScoreKey = tuple[str, str]  # case name and class name
type ScoreTable = dict[ScoreKey, dict[str, Any]]

_REQUIRED_COLUMNS = ("case", "class", "group", "trained_on")


def read_score_table(path: Path, metrics: Sequence[str], classes: Sequence[str] | None = None) -> ScoreTable:
    """Return the rows of the cases that the model was not trained on.

    The delimiter is a comma, a semicolon or a tab, and the decimal separator is a point or a comma. Lines above the
    header are skipped, and so are rows without a class, such as blank rows and totals.

    Args:
        path: the file, in UTF-8 with or without a byte order mark.
        metrics: columns to parse as numbers. Their empty cells become None, and all other columns stay text.
        classes: the names of the evaluation's classes, against which each row is checked. None accepts any name.

    Raises:
        InputError: if the file is not UTF-8, lacks a column, has two different rows for one case and class, or has an
            invalid class, score or `trained_on` value.
    """
    rows_by_line = _read_rows(path, [*_REQUIRED_COLUMNS, *metrics])
    has_decimal_comma = any("," in row[metric] for row in rows_by_line.values() for metric in metrics)
    table: ScoreTable = {}
    for line_number, row in rows_by_line.items():
        if classes is not None:
            row["class"] = _match_class(row["class"], classes, path, line_number)
        is_trained_on = FLAG_VALUES.get(row["trained_on"].lower())
        if is_trained_on is None:
            raise InputError(
                path, f"has {row['trained_on']!r} for trained_on in line {line_number}, expected True or False."
            )
        if not is_trained_on:
            scores = {metric: _parse_score(row, metric, has_decimal_comma, path, line_number) for metric in metrics}
            if table.setdefault((row["case"], row["class"]), row | scores) != row | scores:
                raise InputError(
                    path, f"has a second row for {row['class']} of {row['case']!r} in line {line_number}. Delete one."
                )
    return table


def _match_class(name: str, classes: Sequence[str], path: Path, line_number: int) -> str:
    """Return the one of `classes` that `name` denotes. Its letter case and spacing may have been changed."""
    if name in classes:
        return name
    matches = [known for known in classes if known.casefold().split() == name.casefold().split()]
    if len(matches) != 1:
        raise InputError(path, f"has the class {name!r} in line {line_number}, expected one of {', '.join(classes)}.")
    return matches[0]


def _read_rows(path: Path, required_columns: Sequence[str]) -> dict[int, dict[str, str]]:
    """Return the rows that have a class, by line number. The header is the first line with `required_columns`."""
    rows_by_line = read_csv_rows(path, lambda columns: [name for name in required_columns if name not in columns])
    return {line_number: _normalize_row(row) for line_number, row in rows_by_line.items() if row["class"]}


def _normalize_row(row: dict[str, str]) -> dict[str, str]:
    """Undo a spreadsheet's formatting of spaces and counts."""
    normalized = {column: cell.replace("\N{NO-BREAK SPACE}", " ") for column, cell in row.items()}
    if "true_size" in normalized:
        normalized["true_size"] = re.sub(r"[.,]0{1,2}$", "", normalized["true_size"])
    return normalized


def _parse_score(
    row: dict[str, str], metric: str, has_decimal_comma: bool, path: Path, line_number: int
) -> float | None:
    """Parse `row[metric]`. A table with both decimal separators is rejected, because one could group thousands."""
    text = row[metric]
    if not text:
        return None
    location = f"has {text!r} for a score in line {line_number} (column {metric})"
    if has_decimal_comma and "." in text:
        raise InputError(path, f"{location}, but also has scores with commas. Use one decimal separator throughout.")
    try:
        score = float(text.replace(",", "."))
    except ValueError:
        score = math.nan
    is_distance = metric in DISTANCE_METRICS
    if not math.isfinite(score) or score < 0 or (score > 1 and not is_distance):
        expected = "a nonnegative number" if is_distance else "a number from 0 to 1"
        raise InputError(path, f"{location}, expected {expected} or an empty cell.")
    return score
