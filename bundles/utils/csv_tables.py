"""Reading CSV files as spreadsheets save them."""

import csv
import io
from collections.abc import Callable, Sequence
from pathlib import Path

from bundles.utils.errors import InputError, wrap_read_errors
from bundles.utils.files import unescape_csv_cell

_DELIMITERS = ",;\t"


def read_csv_rows(
    path: Path, find_missing_columns: Callable[[Sequence[str]], Sequence[str]], decoding_errors: str = "strict"
) -> dict[int, dict[str, str]]:
    """Read the rows below the header of a table that is delimited by commas, semicolons or tabs.

    Args:
        path: the file, in UTF-8 with or without a byte order mark.
        find_missing_columns: returns the required columns that are absent from the lowercase cells of a line. The
            header is the first line that lacks none.
        decoding_errors: the codec's error handler for bytes that are not UTF-8.

    Returns:
        The stripped cells by lowercase column name, for each line number. Blank rows, repetitions of the header and
        unnamed columns are omitted.

    Raises:
        InputError: if the file is not UTF-8, lacks or repeats a column, or has a row with more cells than the header.
    """
    with wrap_read_errors(path, "CSV"):
        try:
            text = path.read_bytes().decode("utf-8-sig", decoding_errors)
        except UnicodeDecodeError as error:
            raise InputError(path, 'is not encoded in UTF-8. Save it as "CSV UTF-8".') from error
        missing_columns = find_missing_columns([])
        for delimiter in _DELIMITERS:
            reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
            for cells in reader:
                columns = _normalize_header(cells)
                missing_in_line = find_missing_columns(columns)
                if not missing_in_line:
                    return _create_rows(path, columns, [(reader.line_num, row_cells) for row_cells in reader])
                missing_columns = min(missing_columns, missing_in_line, key=len)
    raise InputError(
        path,
        f"lacks the columns {', '.join(missing_columns)}. Its header must name them, separated by commas, semicolons "
        "or tabs.",
    )


def _normalize_header(cells: Sequence[str]) -> list[str]:
    """Return the column names in lower case and without surrounding whitespace."""
    return [cell.strip().lower() for cell in cells]


def _create_rows(path: Path, columns: list[str], lines: list[tuple[int, list[str]]]) -> dict[int, dict[str, str]]:
    """Map `columns` to the cells of each line. Missing cells at the end of a line are empty."""
    for column in filter(None, columns):
        if columns.count(column) > 1:
            raise InputError(path, f"has several columns named {column!r}. Rename or remove all but one.")
    rows = {}
    for line_number, cells in lines:
        values = [unescape_csv_cell(cell).strip() for cell in cells]
        if any(values[len(columns) :]):
            raise InputError(
                path,
                f"has {len(values)} cells in line {line_number}, but {len(columns)} in its header. "
                "Quote each cell that contains the delimiter.",
            )
        row = dict.fromkeys(columns, "") | dict(zip(columns, values, strict=False))
        row.pop("", None)
        if any(row.values()) and _normalize_header(cells) != columns:
            rows[line_number] = row
    return rows
