"""File system helpers: existence checks, directory locks, and atomic writes."""

import csv
import errno
import io
import json
import os
import re
import stat
import sys
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import IO, Any

from bundles.utils.errors import InputError

_FORMULA_PREFIXES = tuple("=+-@\t\r")
_PARTIAL_NAME_PATTERN = re.compile(r"\.[0-9a-f]{32}\.partial")


def exists(path: Path) -> bool:
    """Return whether `path` exists. Unlike `Path.exists`, this propagates errors such as `PermissionError`."""
    return bool(_get_mode(path))


def is_file(path: Path) -> bool:
    """Return whether `path` is a regular file. Errors propagate as in `exists`."""
    return stat.S_ISREG(_get_mode(path))


def is_dir(path: Path) -> bool:
    """Return whether `path` is a directory. Errors propagate as in `exists`."""
    return stat.S_ISDIR(_get_mode(path))


def _get_mode(path: Path) -> int:
    """Return the `st_mode` of `path`, or 0 if it does not exist."""
    try:
        return path.stat().st_mode
    except FileNotFoundError, NotADirectoryError:
        return 0


@contextmanager
def lock_directory(directory: Path, wait: bool = True) -> Iterator[None]:
    """Hold an exclusive lock on a directory. The operating system releases it even if the process is killed.

    Args:
        directory: directory to lock. It is created if necessary.
        wait: whether to block until the lock is free. With False, the caller claims the directory for an entire run,
            and its stale partial files are removed.

    Raises:
        InputError: if the file system has no locks, or if the lock is taken and `wait` is False.
    """
    from filelock import FileLock, Timeout  # imports asyncio, which would slow down `medseg --help`

    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".lock", blocking=wait, fallback_to_soft=False).acquire()
    except Timeout as error:
        raise InputError(directory, "is in use by another run. Choose another `--output_dir`.") from error
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        raise InputError(
            directory,
            "is on a disk without file locks, where two runs could overwrite each other's files. "
            "Use a directory on a local disk, and copy the results afterwards.",
        ) from error
    with lock:
        if not wait:
            remove_stale_partial_files(directory, recursive=True)
        yield


@contextmanager
def open_atomic(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary binary file that replaces `path` once it is complete and flushed. Parents are created."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _clean_directory_once(path.parent.absolute())
    try:
        with _create_partial_file(path.parent) as partial_path:
            with partial_path.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def remove_stale_partial_files(directory: Path, recursive: bool = False) -> None:
    """Remove the partial files that `open_atomic` left in `directory` when its process was killed.

    A live process holds a lock on its partial file, which is therefore preserved.
    """
    for parent, _, names in directory.walk():
        for name in filter(_PARTIAL_NAME_PATTERN.fullmatch, names):
            with suppress(OSError), (parent / name).open("r+b") as file:
                _lock_file(file, blocking=False)
                (parent / name).unlink()
        if not recursive:
            break


@cache
def _clean_directory_once(directory: Path) -> None:
    """Remove stale partial files on this process's first write to `directory`."""
    remove_stale_partial_files(directory)


@contextmanager
def _create_partial_file(directory: Path) -> Iterator[Path]:
    """Create an empty, locked file in `directory`, and remove it on exit unless it was renamed."""
    with ExitStack() as stack:
        while True:
            path = directory / f".{uuid.uuid4().hex}.partial"
            stack.callback(path.unlink, missing_ok=True)
            file = stack.enter_context(path.open("xb"))
            with suppress(OSError):  # without file locks, no other process can lock and remove the file either
                _lock_file(file, blocking=True)
            if sys.platform == "win32":  # an open file cannot be renamed there
                file.close()
            if exists(path):  # another process can remove the file between its creation and the lock
                break
        yield path


def _lock_file(file: IO[bytes], blocking: bool) -> None:
    """Lock `file` until it is closed, or raise `OSError`. `filelock` would truncate the file."""
    if sys.platform == "win32":
        raise OSError(errno.ENOSYS, "flock is not available")
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX if blocking else fcntl.LOCK_EX | fcntl.LOCK_NB)


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    with open_atomic(path) as file:
        file.write(content)


def write_text(path: Path, text: str, encoding: str = "utf-8") -> None:
    """Write `text` atomically. Surrogates from undecodable file names become backslash escapes."""
    write_bytes(path, text.encode(encoding, errors="backslashreplace"))


def write_json(path: Path, content: Any) -> None:
    """Write `content` atomically as JSON. Unsupported types become strings, and NaN raises `ValueError`."""
    write_text(path, json.dumps(content, indent=2, default=str, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    """Parse the JSON file at `path`."""
    return json.loads(path.read_bytes())


def write_csv(
    path: Path, rows: Sequence[Mapping[str, Any]], columns: Sequence[str] = (), encoding: str = "utf-8"
) -> None:
    """Write `rows` atomically, with `escape_csv_cell` on every cell. The default `columns` are the keys of all rows."""
    columns = columns or list(dict.fromkeys(key for row in rows for key in row))
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(escape_csv_cell, columns))
    writer.writerows([escape_csv_cell(row.get(column)) for column in columns] for row in rows)
    write_text(path, buffer.getvalue(), encoding)


def escape_csv_cell(value: Any) -> Any:
    """Round a float to 6 decimals, and prefix a quote to a string that a spreadsheet would evaluate as a formula."""
    if isinstance(value, float):
        return round(value, 6)
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_PREFIXES) else value


def unescape_csv_cell(text: str) -> str:
    """Remove the quote that `escape_csv_cell` adds."""
    return text[1:] if text.startswith("'") and text[1:].startswith(_FORMULA_PREFIXES) else text


def create_timestamped_directory(parent: Path, name: str) -> Path:
    """Create and return the new directory `parent/name-YYYYMMDD-HHMMSS`, with a numeric suffix if that exists."""
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for number in count(1):
        directory = parent / (stem if number == 1 else f"{stem}-{number}")
        try:
            directory.mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return directory
