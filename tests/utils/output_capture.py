"""Running commands in module-scoped fixtures, where `tmp_path` and `capsys` are not available."""

import io
import logging
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout


@contextmanager
def capture_in_directory(directory):
    """Change to `directory`, and yield a buffer that receives stdout, stderr and the log."""
    buffer = io.StringIO()
    try:
        with chdir(directory), redirect_stdout(buffer), redirect_stderr(buffer):
            yield buffer
    finally:
        logging.getLogger().handlers.clear()  # a bundle's logging.conf points them at the buffer
