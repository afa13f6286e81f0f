"""A script that trains once without interruption, and once with repeated SIGKILLs. It prints the number of kills.

Usage: python kill_training.py BUNDLE_ROOT KILL_COUNT. The dataset is `data` in the working directory. Each attempt
is a fork of this process, so that imports are paid for once.
"""

import gc
import os
import random
import signal
import sys
from itertools import count
from pathlib import Path

from bundles import PatchDataLoader, load_model
from bundles.config.runner import run_bundle

MAX_CALLS_BEFORE_KILL = 19


def train_or_resume(bundle_root, run_dir, install):
    directory_option = "resume" if Path(run_dir, "run.json").exists() else "output_dir"
    options = {directory_option: run_dir, "epochs": 8, "checkpoint_seconds": 0, "install": install}
    run_bundle(bundle_root, "training", dataset_dir="data", device="cpu", **options)


def schedule_kill(fatal_call_number):
    """Kill this process at the given call, counted from 1 over batch creations and the steps of atomic writes."""
    call_numbers = count(1)

    def wrap_function(function):
        def call_or_kill(*arguments):
            if next(call_numbers) == fatal_call_number:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments)

        return call_or_kill

    os.fsync = wrap_function(os.fsync)
    Path.replace = wrap_function(Path.replace)
    PatchDataLoader.create_batch = wrap_function(PatchDataLoader.create_batch)


def run_attempt(bundle_root, fatal_call_number):
    """Train in a child process, which is killed unless `fatal_call_number` is None. Return its wait status."""
    child_pid = os.fork()
    if child_pid:
        return os.waitpid(child_pid, 0)[1]
    schedule_kill(fatal_call_number)
    train_or_resume(bundle_root, "interrupted", install=True)
    os._exit(0)


def main(bundle_root, max_kill_count):
    train_or_resume(bundle_root, "uninterrupted", install=False)
    gc.freeze()  # so that a child's garbage collection does not copy the parent's memory
    generator = random.Random(0)
    for kill_count in count():
        fatal_call_number = generator.randint(1, MAX_CALLS_BEFORE_KILL) if kill_count < max_kill_count else None
        status = run_attempt(bundle_root, fatal_call_number)
        if status == 0:
            break
        assert os.WTERMSIG(status) == signal.SIGKILL
        load_model(bundle_root / "models")
    print(kill_count)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
