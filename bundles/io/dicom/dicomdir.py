"""Resolution of the file references in a DICOMDIR, the index of a DICOM medium."""

from collections.abc import Iterable
from pathlib import Path

import pydicom

from bundles.utils.errors import InputError, wrap_read_errors


def select_indexed_files(path: Path, files: Iterable[Path]) -> list[Path]:
    """Return those `files` below the directory of the DICOMDIR `path` that it lists.

    Raises:
        InputError: if the index is unreadable, is empty or lists a file that is not among `files`.
    """
    with wrap_read_errors(path, "a DICOMDIR"):
        records = pydicom.dcmread(path).DirectoryRecordSequence
        file_ids = [record.ReferencedFileID for record in records if record.get("ReferencedFileID")]
    listed_paths = [Path(file_id) if isinstance(file_id, str) else Path(*file_id) for file_id in file_ids]
    if not listed_paths:
        raise InputError(path, f"is a DICOMDIR that lists no files. Pass its directory, {path.parent}.")
    files_by_key = {_normalize_path(file.relative_to(path.parent)): file for file in files}
    missing_paths = [listed_path for listed_path in listed_paths if _normalize_path(listed_path) not in files_by_key]
    if missing_paths:
        raise InputError(
            path,
            f"lists {len(listed_paths)} files, of which {len(missing_paths)} are missing, such as {missing_paths[0]}. "
            f"Copy the medium again, or pass the directory {path.parent} to segment the files that it has.",
        )
    listed_keys = set(map(_normalize_path, listed_paths))
    return [file for key, file in files_by_key.items() if key in listed_keys]


def _normalize_path(relative_path: Path) -> str:
    """Undo the changes that mounting an ISO 9660 medium can make: lower case, and a version suffix such as `.;1`."""
    return relative_path.as_posix().upper().removesuffix(";1").removesuffix(".")
