"""Dice on ACDC's validation patients against training time, for FIF-UNet and for two other tools.

    python -m benchmarks.accuracy.learning_curves DATA RUNS [TOOL MINUTES]

It needs the `peers` extra. Each point is a separate run, whose schedule ends with its time budget, and which keeps its
last weights. Without TOOL, it measures the points that RUNS lacks, and plots RUNS/learning.png.
"""

import subprocess
import sys
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks import nnunet
from benchmarks.accuracy.utils import evaluate_mean_dice
from bundles import load_split
from bundles.config.catalog import BUNDLES_DIR, read_class_names
from bundles.config.runner import run_bundle
from bundles.data.case import Case
from bundles.metrics.statistics import format_table
from bundles.utils.files import read_json, write_json

BUNDLE_ROOT = BUNDLES_DIR / "fif_unet_acdc"
BUDGETS_MINUTES = (3, 10, 30)
TOOL_LABELS = {"ours": "FIF-UNet, compact", "smp": "smp's U-Net", "nnunet": "nnU-Net 2D"}

_NETWORK_ARGS = {"ours": None, "smp": {"name": "smp.Unet", "encoder": "mobilenetv3_large_100.ra_in1k"}}
_NNUNET_BATCH_SIZE = 8  # that of the other tools. With the 56 that it plans for a GPU, a CPU would take few steps.
_DUPLICATE_PATIENTS = ("patient076",)  # a validation patient who duplicates a training patient


def measure_point(dataset_dir: Path, point_dir: Path, tool: str, minutes: float) -> None:
    """Train `tool` for `minutes`, and write its validation Dice and step count to `point.json` in `point_dir`."""
    if tool == "nnunet":
        split = load_split(dataset_dir, False, "acdc")
        masks_dir, step_count = nnunet.train_model(
            _convert_cases(split.train),
            _convert_cases(split.val),
            read_class_names(BUNDLE_ROOT),
            minutes,
            _NNUNET_BATCH_SIZE,
            point_dir.parent / "nnunet",
        )
        evaluation_options = {"masks": masks_dir}
    else:
        run_dir = point_dir / "run"
        options: dict[str, Any] = {
            "minutes": minutes,
            "network_args": _NETWORK_ARGS[tool],
            "val_interval": 10**6,
            "experiment#changes#keep_best": False,
        }
        run_bundle(BUNDLE_ROOT, "training", dataset_dir=dataset_dir, output_dir=run_dir, install=False, **options)
        step_count = read_json(run_dir / "model.json")["training"]["steps"]
        evaluation_options = {"model_dir": run_dir}
    scores_dir = point_dir / "scores"
    dice = evaluate_mean_dice(
        BUNDLE_ROOT, scores_dir, _DUPLICATE_PATIENTS, dataset_dir=dataset_dir, **evaluation_options
    )
    write_json(point_dir / "point.json", {"dice": 100 * dice, "steps": step_count})


def _convert_cases(cases: Sequence[Case]) -> nnunet.Cases:
    """Return the image and label path of each case, by name."""
    return {case.name: (case.image.path, case.labels[0].path) for case in cases}


def measure_missing_points(data_dir: Path, runs_dir: Path) -> None:
    """Measure each missing point in a new process, because nnU-Net's directories are global."""
    for tool, minutes in product(TOOL_LABELS, BUDGETS_MINUTES):
        if not (runs_dir / f"{tool}-{minutes}/point.json").exists():
            subprocess.run([sys.executable, "-m", __spec__.name, data_dir, runs_dir, tool, str(minutes)], check=True)


def report_curves(runs_dir: Path) -> None:
    """Print the table of all points, and plot them to `learning.png` in `runs_dir`."""
    figure = Figure(figsize=(5, 3), layout="constrained")
    axes = figure.subplots()
    table = [["minutes", *map(str, BUDGETS_MINUTES)]]
    for tool, label in TOOL_LABELS.items():
        points = [read_json(runs_dir / f"{tool}-{minutes}/point.json") for minutes in BUDGETS_MINUTES]
        axes.plot(BUDGETS_MINUTES, [point["dice"] for point in points], "o-", label=label)
        table.append([label, *(f"{point['dice']:.1f} ({point['steps']} steps)" for point in points)])
    axes.set(xlabel="Minutes of training", ylabel="Validation Dice", xticks=BUDGETS_MINUTES)
    axes.legend()
    figure.savefig(runs_dir / "learning.png", dpi=120)
    print(format_table(table))


def main(data_dir: Path, runs_dir: Path, tool: str | None = None, minutes: str | None = None) -> None:
    """Measure one point if `tool` and `minutes` are given, and otherwise complete and report all curves."""
    if tool and minutes:
        measure_point(data_dir / "acdc", runs_dir / f"{tool}-{minutes}", tool, float(minutes))
    else:
        measure_missing_points(data_dir, runs_dir)
        report_curves(runs_dir)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), *sys.argv[3:])
