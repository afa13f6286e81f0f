"""CSV files that open correctly in spreadsheet programs and in pandas."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bundles.utils.files import write_csv


class Table(NamedTuple):
    """The content of a CSV file. A column that a row lacks is empty, and a key that is no column is ignored."""

    columns: Sequence[str]
    rows: Sequence[Mapping[str, Any]]


def write_spreadsheet(path: Path, table: Table) -> None:
    """Write `table` atomically as UTF-8 with a byte order mark. Text that resembles a formula gets a leading quote."""
    # Without the mark, Excel decodes UTF-8 with the system's legacy code page.
    write_csv(path, table.rows, table.columns, "utf-8-sig")
