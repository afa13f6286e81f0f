"""Evaluating a bundle for its mean Dice."""

import csv
from pathlib import Path
from statistics import fmean
from typing import Any

from bundles.config.runner import run_bundle
from bundles.reports.evaluation_directory import SCORES_FILE


def evaluate_mean_dice(
    bundle_root: Path, output_dir: Path, excluded_names: tuple[str, ...] = (), **options: Any
) -> float:
    """Run the bundle's evaluation, and return the mean Dice of its rows. Unlike the summary, it counts training cases.

    Args:
        bundle_root: the bundle's directory.
        output_dir: where the evaluation is written.
        excluded_names: a case is excluded if its name contains one of these.
        options: overrides of the evaluation config.
    """
    run_bundle(bundle_root, "evaluation", output_dir=output_dir, **options)
    with (output_dir / SCORES_FILE).open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    return fmean(float(row["dice"]) for row in rows if not any(name in row["case"] for name in excluded_names))
