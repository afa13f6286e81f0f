"""Files with invalid or truncated content, or without read permission."""

import errno
import os
from pathlib import Path


def write_text_file(name, content):
    """Write `content` to the file `name`, and return its path."""
    Path(name).write_text(content)
    return Path(name)


def truncate_file(path):
    """Remove the last third of a file, and return its path."""
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    return path


def deny_access(monkeypatch, owner, function_name, file_name):
    """Make `owner.function_name` raise PermissionError for `file_name`. File modes would not restrict root."""
    original_function = getattr(owner, function_name)

    def check_access(path=".", *args, **kwargs):
        if os.path.basename(str(path)) == file_name:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return original_function(path, *args, **kwargs)

    monkeypatch.setattr(owner, function_name, check_access)
