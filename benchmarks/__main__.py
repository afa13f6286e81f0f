"""python -m benchmarks DATA [NAME ...]"""

import argparse
import logging
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import commands, inference, scoring, training
from bundles.utils.device import describe_device, get_default_device, select_dtype
from bundles.utils.process import keep_freed_memory

BENCHMARKS: dict[str, Callable[[Path, Path], None]] = {
    "ct": inference.benchmark_ct,
    "thin_ct": inference.benchmark_thin_slices,
    "cine": inference.benchmark_cine,
    "images": inference.benchmark_2d_images,
    "paper_images": inference.benchmark_paper_2d_images,
    "rerun": inference.benchmark_rerun,
    "single": inference.benchmark_single_image,
    "limit": inference.benchmark_matrix_product,
    "processes": commands.benchmark_processes,
    "startup": commands.benchmark_startup,
    "short_training": commands.benchmark_short_training,
    "long_ct": commands.benchmark_long_ct,
    "tools": commands.benchmark_tools,
    "steps": training.benchmark_steps,
    "loss": training.benchmark_loss,
    "overhead": training.benchmark_overhead,
    "memory": training.benchmark_memory,
    "scores": scoring.benchmark_scores,
    "agreement": scoring.benchmark_agreement,
}


def main() -> None:
    """Run the benchmarks that the command line names, or all of them."""
    parser = argparse.ArgumentParser("python -m benchmarks", description="Time the bundles beside their baselines.")
    parser.add_argument(
        "data", type=Path, help="a directory with the downloads in synapse/, acdc/, busi/, isic/, stare/"
    )
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(BENCHMARKS)}")
    arguments = parser.parse_args()
    if unknown_names := set(arguments.names) - BENCHMARKS.keys():
        parser.error(f"no such benchmark: {', '.join(unknown_names)}")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    keep_freed_memory()  # for the baselines too
    device = get_default_device()
    print(f"{describe_device(device)}, {select_dtype(device)}, torch {torch.__version__}")
    for name in arguments.names or BENCHMARKS:
        with tempfile.TemporaryDirectory() as work_dir:
            BENCHMARKS[name](arguments.data.resolve(), Path(work_dir))


if __name__ == "__main__":
    main()
