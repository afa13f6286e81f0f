"""The effect of the papers' modules on Dice and on training time, at equal steps and over three folds.

    python -m benchmarks.accuracy.ablation DATA RUNS [BUNDLE ...]

Existing runs in RUNS are resumed. Each run keeps its last weights, so the validation cases select nothing.
"""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bundles.apps.ablation import run_ablation
from bundles.config.catalog import BUNDLES_DIR

FOLD_COUNT = 3
VARIANTS = {"fif_unet_acdc": ["fif", "fif+cose+csi+mlf"], "fm_unet_busi": ["fm", "fm+encoder+decoder"]}
# Overrides of the `compact` preset. The lower resolution lets a CPU take enough steps.
PRESET_OVERRIDES: dict[str, dict[str, Any]] = {
    "fif_unet_acdc": {
        "epochs": 36,
        "val_interval": 6,
        "patch_size": 64,
        "preprocessing#spacing": 2.0,
        "preprocessing#tile_size": 96,
    },
    "fm_unet_busi": {"epochs": 25, "val_interval": 5, "skip_empty_labels": True, "preprocessing#size": 128},
}


def main(data_dir: Path, runs_dir: Path, bundle_names: Iterable[str]) -> None:
    """Train the variants of each bundle, and print their table."""
    for name in bundle_names:
        options = {f"presets#compact#{key}": value for key, value in PRESET_OVERRIDES[name].items()}
        options |= {"folds": FOLD_COUNT, "fold": "@seed"}  # so that the interval covers cases as well as seeds
        dataset_dir = data_dir / name.split("_")[2]
        table = run_ablation(
            BUNDLES_DIR / name, dataset_dir, runs_dir / name, VARIANTS[name], FOLD_COUNT, "compact", **options
        )
        print(table)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:] or VARIANTS)
