"""Reporting of input files that no reader accepts."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from bundles.utils.errors import MAX_LISTED_ITEMS
from bundles.utils.files import is_file

log = logging.getLogger(__name__)

_ARCHIVE_EXTENSIONS = (".zip", ".tar", ".tgz", ".tbz", ".tbz2", ".txz", ".7z", ".rar", ".iso", ".cab", ".dmg")
_COMPRESSION_EXTENSIONS = (".gz", ".bz2", ".xz", ".zst", ".lz4", ".z")
_TEXT_EXTENSIONS = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".log", ".md", ".html", ".yaml")
_ARCHIVE_SIGNATURES = (b"PK\3\4", b"\x1f\x8b", b"7z\xbc\xaf", b"Rar!", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_RASTER_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"II*\0", b"MM\0*", b"GIF8")
_ARRAY_EXTENSIONS = (".npy", ".mat", ".hdf5", ".hdf", ".raw", ".zraw")
_RASTER_EXTENSIONS = (
    *(".heic", ".heif", ".avif", ".jxl", ".jp2", ".j2k", ".jfif", ".jpe", ".psd", ".exr", ".pnm", ".pbm", ".tga"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".rw2", ".raf", ".svs", ".ndpi", ".czi", ".e2e", ".fda"),
    *(".avi", ".mp4", ".mov", ".wmv", ".mkv", ".webm", ".mpg", ".mpeg", ".m4v"),
)
_VOLUME_EXTENSIONS = (".img", ".mgz", ".mgh", ".mnc", ".rec", ".gipl", ".vti", ".vol", ".mrb", ".mif", ".brik")
_HEADER_BYTES = 2**16


def describe_unsupported_file(path: Path, is_2d: bool) -> str:
    """Return the error message for a file that no reader accepts, or "" if it cannot hold the expected images.

    Args:
        path: file that has no supported extension and is not DICOM.
        is_2d: whether the bundle segments 2D images rather than volumes.
    """
    name = path.name.lower()
    is_compressed = name.endswith(_COMPRESSION_EXTENSIONS)
    inner_name = name.rpartition(".")[0] if is_compressed else name
    # Spreadsheets are zip files too, so the signature counts only for files without an extension.
    signature = b"" if has_extension(path) else _read_prefix(path, 348)
    formats = "PNG, JPEG, TIFF or DICOM" if is_2d else "NIfTI, NRRD or DICOM"
    if inner_name.endswith(_ARRAY_EXTENSIONS + (_RASTER_EXTENSIONS if is_2d else _VOLUME_EXTENSIONS)):
        return f"is in an unsupported format. Save it as {formats}."
    is_archive = name.endswith(_ARCHIVE_EXTENSIONS) or signature.startswith(_ARCHIVE_SIGNATURES)
    if is_archive or signature[257:262] == b"ustar" or (is_compressed and not inner_name.endswith(_TEXT_EXTENSIONS)):
        return f"is an archive or a compressed file, expected {formats}. Extract it, and segment the extracted files."
    is_volume = signature.startswith(b"NRRD") or signature[344:] == b"n+1\0"
    is_raster = signature.startswith(_RASTER_SIGNATURES)
    if (is_raster and is_2d) or (is_volume and not is_2d):
        return "is an image without a file extension. Add the extension of its format."
    return ""


def find_detached_data_files(files: Iterable[Path]) -> set[Path]:
    """Return the `files` that hold the voxels of a MetaImage or NRRD header among them."""
    files_by_directory = defaultdict(list)
    for path in files:
        files_by_directory[path.parent].append(path)
    data_files = set()
    for siblings in files_by_directory.values():
        for header in (path for path in siblings if path.name.lower().endswith((".mhd", ".nhdr"))):
            text = _read_prefix(header, _HEADER_BYTES).decode(errors="surrogateescape")
            is_numbered = "%" in text  # one file for each slice, named by a format string
            for path in siblings:
                is_raw = path.suffix in (".raw", ".zraw")
                if path != header and (path.name in text or (is_numbered and is_raw)):
                    data_files.add(path)
    return data_files


def log_skipped_files(description: str, paths: Iterable[Path]) -> None:
    """Log one line that names `paths`, grouped by directory. Long lists are abbreviated with their counts."""
    names_by_directory = defaultdict(list)
    for path in dict.fromkeys(paths):
        names_by_directory[path.parent].append(path.name)
    entries = []
    for directory, names in names_by_directory.items():
        if len(names) == 1:
            entries.append(str(directory / names[0]))
            continue
        # Many files of one type, such as the slices of a series, must not hide the other types.
        names_by_extension = defaultdict(list)
        for name in names:
            names_by_extension[Path(name).suffix if has_extension(Path(name)) else ""].append(name)
        listed_names = ", ".join(_abbreviate_list(group, 5) for group in names_by_extension.values())
        entries.append(f"{len(names)} files in {directory} ({listed_names})")
    if entries:
        log.info("Skipping %s: %s", description, _abbreviate_list(entries, MAX_LISTED_ITEMS))


def has_extension(path: Path) -> bool:
    """Return whether the name ends in a file extension. The last component of a DICOM UID is not one."""
    return any(character.isalpha() for character in path.suffix)


def _abbreviate_list(entries: list[str], max_count: int) -> str:
    """Join the first `max_count` entries, and append the count of the others."""
    remainder = f" and {len(entries) - max_count} more" if len(entries) > max_count else ""
    return ", ".join(entries[:max_count]) + remainder


def _read_prefix(path: Path, byte_count: int) -> bytes:
    """Return the first `byte_count` bytes of a file, or b"" if it is unreadable."""
    with suppress(OSError):
        if is_file(path):
            with path.open("rb") as file:
                return file.read(byte_count)
    return b""
