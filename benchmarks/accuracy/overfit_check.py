"""Whether each `paper` preset overfits four real images from random weights, with its loss and optimizer.

    python -m benchmarks.accuracy.overfit_check DATA [NETWORK ...]

The network is trained on the images without augmentation, and scored on the same images. This shows only that the
network, the loss and the optimizer work together. To fit a CPU, a volume is reduced to its middle slice, and 2D images
have a lower resolution.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import nibabel as nib

from benchmarks.accuracy.utils import evaluate_mean_dice
from bundles import load_split
from bundles.config.catalog import BUNDLES_DIR
from bundles.config.runner import run_bundle
from bundles.utils.files import read_json, write_json

# The bundle and the training options of each network.
NETWORKS: dict[str, tuple[str, dict[str, Any]]] = {
    "Small": ("fif_unet_acdc", {"preset": "paper", "epochs": 70}),
    "Tiny": ("fif_unet_acdc", {"preset": "paper_tiny", "epochs": 70}),
    "FM-Unet": ("fm_unet_busi", {"preset": "paper", "epochs": 450, "presets#paper#preprocessing#size": 96}),
}
_IMAGE_COUNT = 4
_COMMON_OPTIONS: dict[str, Any] = {
    "pretrained": False,
    "batch_size": _IMAGE_COUNT,
    "experiment#changes#augmentation": {},
    "install": False,
    "val_interval": 10**6,
    "checkpoint_seconds": 10**6,
}


def overfit_network(data_dir: Path, work_dir: Path, bundle_name: str, options: dict[str, Any]) -> str:
    """Train the bundle with `options` in `work_dir`, and return a line with the Dice, steps and minutes."""
    bundle_root = BUNDLES_DIR / bundle_name
    datalist_path = _write_datalist(data_dir, work_dir, bundle_name)
    run_dir = work_dir / "run"
    run_bundle(bundle_root, "training", dataset_dir=datalist_path, output_dir=run_dir, **options, **_COMMON_OPTIONS)
    dice = evaluate_mean_dice(
        bundle_root, work_dir / "scores", dataset_dir=datalist_path, model_dir=run_dir, split="all"
    )
    training = read_json(run_dir / "model.json")["training"]
    return f"Dice {dice:.3f} after {training['steps']} steps and {training['minutes']:.0f} minutes"


def _write_datalist(data_dir: Path, work_dir: Path, bundle_name: str) -> Path:
    """Write a datalist with one training case from each of `_IMAGE_COUNT` groups, and return its path."""
    layout = bundle_name.split("_")[2]
    is_2d = bundle_name.startswith("fm")
    case_by_group = {case.group: case for case in load_split(data_dir / layout, is_2d, layout).train}
    entries = []
    for case in list(case_by_group.values())[:_IMAGE_COUNT]:
        paths = {"image": case.image.path, "label": case.labels[0].path}
        if not is_2d:
            paths = {key: _write_middle_slice(path, work_dir) for key, path in paths.items()}
        entries.append({key: str(path) for key, path in paths.items()})
    datalist_path = work_dir / "cases.json"
    write_json(datalist_path, {"training": entries, "validation": []})
    return datalist_path


def _write_middle_slice(path: Path, output_dir: Path) -> Path:
    """Write the middle slice of a NIfTI volume under the same name in `output_dir`, and return its path."""
    volume = nib.Nifti1Image.from_filename(path)
    middle_index = volume.shape[2] // 2
    nib.save(volume.slicer[:, :, middle_index : middle_index + 1], output_dir / path.name)
    return output_dir / path.name


if __name__ == "__main__":
    for name in sys.argv[2:] or NETWORKS:
        with tempfile.TemporaryDirectory() as temporary_dir:
            print(f"{name}: {overfit_network(Path(sys.argv[1]).resolve(), Path(temporary_dir), *NETWORKS[name])}")
