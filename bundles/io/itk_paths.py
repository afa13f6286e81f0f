"""Substitutes for file paths that SimpleITK cannot open.

SimpleITK aborts the process on a path that is not valid UTF-8. On Windows, some of ITK's readers and writers interpret
its UTF-8 paths in the ANSI code page, so only ASCII is safe.
"""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bundles.io.unsupported_files import find_detached_data_files
from bundles.utils.errors import UserError
from bundles.utils.files import is_file

_REQUIRES_ASCII = sys.platform == "win32"
_DETACHED_HEADER_SUFFIXES = (".nhdr", ".mhd")
_DATA_FILE_FIELD = re.compile(rb"^(?:ElementDataFile *=|data ?file:) *([^\r\n]*\S)", re.MULTILINE | re.IGNORECASE)


def is_itk_compatible(path: Path | str) -> bool:
    """Return whether SimpleITK can open `path` on this operating system."""
    return str(path).isascii() if _REQUIRES_ASCII else not re.search("[\ud800-\udfff]", str(path))


def create_itk_directory() -> tempfile.TemporaryDirectory[str]:
    """Create a private temporary directory that SimpleITK can access.

    The default location on Windows contains the user name, so ProgramData is the alternative.

    Raises:
        UserError: if no location is usable.
    """
    default_parent = tempfile.gettempdir()
    if is_itk_compatible(default_parent):
        return tempfile.TemporaryDirectory()
    alternative_parent = os.environ.get("PROGRAMDATA", default_parent)
    if is_itk_compatible(alternative_parent):
        with suppress(OSError):
            return tempfile.TemporaryDirectory(dir=alternative_parent)
    raise UserError(
        f"SimpleITK cannot access the temporary directory {default_parent}. Set TMPDIR to a directory with an "
        "ASCII path."
    )


@contextmanager
def open_itk_path(path: Path) -> Iterator[str]:
    """Yield `path` if SimpleITK can open it, and otherwise the path of a temporary link or copy."""
    if is_itk_compatible(path):
        yield str(path)
        return
    with create_itk_directory() as directory:
        suffixes = path.suffixes[-2:] if path.suffix.lower() == ".gz" else [path.suffix]
        substitute = Path(directory, ".image" + "".join(filter(str.isascii, suffixes)))
        if path.suffix.lower() in _DETACHED_HEADER_SUFFIXES:
            _copy_detached_header(path.absolute(), substitute)
        else:
            _link_or_copy(path.absolute(), substitute)
        yield str(substitute)


def _copy_detached_header(header_path: Path, substitute: Path) -> None:
    """Write the header to `substitute`, and make its data files available in the directory of `substitute`."""
    header = header_path.read_bytes()
    field = _DATA_FILE_FIELD.search(header)
    data_path = header_path.parent / field[1].decode(errors="surrogateescape") if field else None
    if field and data_path and is_file(data_path):
        _link_or_copy(data_path, substitute.with_name("voxels"))
        substitute.write_bytes(header[: field.start(1)] + b"voxels" + header[field.end(1) :])
        return
    substitute.write_bytes(header)  # it has one data file for each slice
    siblings = sorted(header_path.parent.iterdir())
    for sibling in find_detached_data_files(siblings) if _REQUIRES_ASCII else siblings:
        _link_or_copy(sibling, substitute.with_name(sibling.name))


def _link_or_copy(path: Path, substitute: Path) -> None:
    """Create a symbolic link to `path`, or a copy if links require a privilege, as on Windows."""
    try:
        substitute.symlink_to(path)
    except OSError:
        shutil.copyfile(path, substitute)
