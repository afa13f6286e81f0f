"""Measuring time and peak memory, and printing the results."""

import subprocess
import sys
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from statistics import median

import torch

from bundles.metrics.statistics import format_table

type Workload = Callable[[], object]

# Runs a module, and prints the peak resident set in KiB at exit. `getrusage` would include the parent process.
_LAUNCHER = """
import atexit, runpy, sys
try:
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
finally:
    atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
"""


@dataclass(frozen=True)
class ProcessResult:
    """The wall time, the peak resident memory and the standard output of a process."""

    seconds: float
    peak_gib: float
    output: str


def measure_seconds(workload: Workload) -> float:
    """Return the wall time of one call, including the GPU work that it queues."""
    _synchronize_gpu()
    start_time = time.perf_counter()
    workload()
    _synchronize_gpu()
    return time.perf_counter() - start_time


def measure_interleaved(
    workloads: Mapping[str, Workload], rounds: int = 3, unrepeated: Collection[str] = ()
) -> dict[str, float]:
    """Return the median seconds of each workload. They alternate, so that a drift in speed affects all alike.

    Args:
        workloads: the functions to time, by name.
        rounds: the number of calls of each.
        unrepeated: the names of the workloads that are too slow to repeat. They run in the middle round only.
    """
    durations: dict[str, list[float]] = {name: [] for name in workloads}
    for round_index in range(rounds):
        for name, workload in workloads.items():
            if name not in unrepeated or round_index == rounds // 2:
                durations[name].append(measure_seconds(workload))
    return {name: median(seconds) for name, seconds in durations.items()}


def measure_after_warmup(workloads: Mapping[str, Workload], rounds: int = 3) -> dict[str, float]:
    """Return `measure_interleaved`, after one untimed call of each workload."""
    measure_interleaved(workloads, 1)
    return measure_interleaved(workloads, rounds)


def measure_process(*arguments: object) -> ProcessResult:
    """Run `python -m` with `arguments` in a new process. This needs Linux's /proc."""
    start_time = time.perf_counter()
    process = subprocess.run([sys.executable, "-c", _LAUNCHER, *map(str, arguments)], capture_output=True, text=True)
    seconds = time.perf_counter() - start_time
    if process.returncode:
        raise RuntimeError(process.stderr[-2000:])
    output, _, peak_kib = process.stdout.strip().rpartition("\n")
    return ProcessResult(seconds, int(peak_kib) / 2**20, output)


def print_results(
    title: str, values: dict[str, float], peer_values: dict[str, float] | None = None, unit: str = "s"
) -> None:
    """Print each of `values` and `peer_values`, with its ratio to the first value."""
    reference = next(iter(values.values()))
    rows = [
        [name, f"{value:.3g}", f"{value / reference:.2f}"] for name, value in (values | (peer_values or {})).items()
    ]
    print(f"\n{format_table([[title, unit, 'ratio'], *rows])}", flush=True)


def _synchronize_gpu() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
