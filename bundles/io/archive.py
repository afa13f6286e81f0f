"""Extraction of zip archives into a temporary directory, within limits on their size."""

import shutil
import tempfile
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from bundles.io.image import ImageSource
from bundles.utils.errors import InputError, wrap_read_errors
from bundles.utils.files import is_file

MAX_EXTRACTED_BYTES = 8 * 2**30
MAX_MEMBER_COUNT = 100_000
MAX_COMPRESSION_RATIO = 100
# Small synthetic images can be almost constant, so the ratio is limited only above this size.
_MIN_RATIO_CHECKED_BYTES = 32 * 2**20
# `zipfile` bounds the memory of these two decompressors only.
_COMPRESSION_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_ENCRYPTED_FLAG = 0x1
_FORMAT_NAME = "a zip archive"
_REMEDY = "Extract it, and segment the extracted files."


@dataclass(frozen=True)
class ArchiveSource(ImageSource):
    """An image in a zip archive, which is the only element of `members`.

    Attributes:
        name: case name, relative to the directory of the archive.
        content: the image's source, with paths relative to the root of the archive.
    """

    name: Path = field(kw_only=True)
    content: ImageSource = field(kw_only=True)


def is_zip_archive(path: Path) -> bool:
    """Return whether `path` has the extension of a zip archive."""
    return path.suffix.lower() == ".zip"


@contextmanager
def extract_archive(path: Path, selected_members: Collection[Path] | None = None) -> Iterator[Path]:
    """Extract a zip archive into a private temporary directory, which is removed on exit.

    Args:
        path: the archive.
        selected_members: relative paths of the files to extract, or None for all.

    Yields:
        The root directory of the extracted files, which is named after the archive.

    Raises:
        InputError: if the archive is unreadable, encrypted or beyond a limit, or a member would leave the directory.
    """
    with tempfile.TemporaryDirectory(prefix="medseg-") as directory:
        root = Path(directory, path.stem.strip(". ") or "archive")
        root.mkdir()
        with wrap_read_errors(path, _FORMAT_NAME), zipfile.ZipFile(path) as archive:
            _check_limits(path, archive.infolist())
            members = _index_members(path, archive.infolist())
            if selected_members is not None:
                members = {member_path: members[member_path] for member_path in selected_members}
            _check_free_space(path, root, sum(member.file_size for member in members.values()))
            for member_path, member in members.items():
                (root / member_path).parent.mkdir(parents=True, exist_ok=True)
                # `zipfile` stops at the declared size, and verifies the checksum.
                with archive.open(member) as source_file, (root / member_path).open("xb") as target_file:
                    shutil.copyfileobj(source_file, target_file)
        yield root


@contextmanager
def resolve_archived_paths(paths: list[Path]) -> Iterator[list[Path]]:
    """Yield a readable file for each of `paths`, which are ordinary files or of the form `study.zip/member`."""
    archive_path = next((parent for parent in paths[0].parents if is_zip_archive(parent) and is_file(parent)), None)
    if archive_path is None:
        yield paths
        return
    member_paths = [path.relative_to(archive_path) for path in paths]
    with extract_archive(archive_path, member_paths) as root:
        yield [root / member_path for member_path in member_paths]


def _check_limits(path: Path, members: list[zipfile.ZipInfo]) -> None:
    """Raise `InputError` if the archive's index exceeds a limit. Nothing is decompressed."""
    if len(members) > MAX_MEMBER_COUNT:
        raise InputError(
            path, f"is an archive with {len(members):,} members, and the limit is {MAX_MEMBER_COUNT:,}. {_REMEDY}"
        )
    total_size = sum(member.file_size for member in members)
    if total_size > MAX_EXTRACTED_BYTES:
        raise InputError(
            path, f"is an archive of {total_size:,} bytes, and the limit is {MAX_EXTRACTED_BYTES:,}. {_REMEDY}"
        )
    compression_ratio = total_size / path.stat().st_size
    if total_size > _MIN_RATIO_CHECKED_BYTES and compression_ratio > MAX_COMPRESSION_RATIO:
        raise InputError(
            path,
            f"is an archive with a compression ratio of {compression_ratio:,.0f}, and the limit is "
            f"{MAX_COMPRESSION_RATIO}. If you trust it, extract it and segment the extracted files.",
        )


def _check_free_space(path: Path, root: Path, required_size: int) -> None:
    """Raise `InputError` unless the file system of `root` has `required_size` free bytes."""
    free_size = shutil.disk_usage(root).free
    if required_size > free_size:
        raise InputError(
            path,
            f"is an archive of {required_size:,} bytes, but {tempfile.gettempdir()} has {free_size:,} free. "
            "Set TMPDIR to a directory with more space.",
        )


def _index_members(path: Path, members: list[zipfile.ZipInfo]) -> dict[Path, zipfile.ZipInfo]:
    """Validate the files of an archive, and return them by relative path."""
    members_by_path = {}
    for member in members:
        if not member.filename or member.filename.endswith(("/", "\\")):
            continue
        stored_path = PureWindowsPath(member.filename)  # accepts both separators, and PowerShell writes backslashes
        parts = stored_path.parts[1:] if stored_path.anchor else stored_path.parts
        if not any(parts) or any(not part.strip(". ") or PureWindowsPath(part).drive for part in parts):
            raise InputError(
                path, f"is an archive whose member {member.filename!r} points outside it. Export it again."
            )
        if member.flag_bits & _ENCRYPTED_FLAG:
            raise InputError(path, f"is an encrypted archive. {_REMEDY}")
        if member.compress_type not in _COMPRESSION_METHODS:
            raise InputError(
                path, f"is an archive with the compression method {member.compress_type}, expected deflate. {_REMEDY}"
            )
        if Path(*parts) in members_by_path:
            raise InputError(path, f"is an archive with two members named {member.filename!r}. Export it again.")
        members_by_path[Path(*parts)] = member
    return members_by_path
