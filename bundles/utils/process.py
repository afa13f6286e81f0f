"""Process-wide settings. Only command-line entry points apply them, never a call from another program."""

import atexit
import ctypes
import gc
import io
import logging
import os
import platform
import sys
import threading
from collections.abc import Callable

from tqdm import tqdm

# Parameters of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def configure_process() -> None:
    """Configure garbage collection, memory allocation and console output for a command-line run."""
    # Importing torch, MONAI and timm creates millions of long-lived objects. At the default threshold, the garbage
    # collector's passes over them take as long as segmenting a CT.
    gc.set_threshold(200_000)
    keep_freed_memory()
    # tqdm's default lock is a multiprocessing semaphore, which is reported as leaked when the process is killed.
    tqdm.set_lock(threading.RLock())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path may have characters outside the console's encoding


def run_with_fast_exit(program: Callable[[], int]) -> int:
    """Run `program`, and skip the interpreter teardown after its threads and exit handlers have finished.

    With torch and MONAI imported, the teardown takes a fifth of a short command's time.

    Args:
        program: returns the exit status. If it raises an exception, the interpreter exits normally.

    Returns:
        The exit status.
    """
    exit_status: int | None = None

    def exit_process() -> None:
        if exit_status is not None:
            logging.shutdown()
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(exit_status)

    atexit.register(exit_process)  # before any library registers a handler, so that it runs after theirs
    exit_status = program()
    return exit_status


def keep_freed_memory() -> None:
    """Make glibc reuse large blocks. An `mmap` for each activation takes up to a third of a step on the CPU."""
    if libc := _load_glibc():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    """Return freed memory to the system. glibc keeps an arena for each thread, which the main thread cannot use."""
    if libc := _load_glibc():
        libc.malloc_trim(0)


def _load_glibc() -> ctypes.CDLL | None:
    """Return the process's C library if it is glibc."""
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
