"""Running tiny bundles in this process, and reading what they write."""

import csv
import json
from pathlib import Path

import monai.bundle

from bundles.config.catalog import BUNDLES_DIR
from bundles.utils.errors import unwrap_config_errors
from tests.utils.phantoms import create_synthetic_dataset
from tests.utils.tiny_bundles import list_config_files, run_cli

OVERLAYS_DIR = BUNDLES_DIR / "docs/overlays"


def create_bundle_dataset(bundle_root, directory="data", case_numbers=None):
    """Write a synthetic dataset in the layout of the bundle's public dataset, and return its directory."""
    return create_synthetic_dataset(bundle_root.name.split("_")[2], directory, case_numbers)


def train_without_installing(bundle_root, dataset_dir, output_dir, *options):
    """Run `medseg train --install False`, assert that it succeeds, and return the run directory."""
    assert run_cli("train", bundle_root, dataset_dir, "--output_dir", output_dir, "--install", False, *options) == 0
    return Path(output_dir)


def write_overlay(content, path="overlay.json"):
    """Write the dictionary `content` as a config file, and return its path."""
    Path(path).write_text(json.dumps(content))
    return Path(path)


def run_monai_bundle(bundle_root, run_id, *overlays, **options):
    """Call `monai.bundle.run`, which `python -m monai.bundle run` also calls. An overlay is a path or a dictionary."""
    overlay_paths = [
        write_overlay(overlay, f"overlay{index}.json") if isinstance(overlay, dict) else overlay
        for index, overlay in enumerate(overlays)
    ]
    config_files = list_config_files(bundle_root, run_id, overlays=overlay_paths)
    overrides = {key: str(value) if isinstance(value, Path) else value for key, value in options.items()}
    with unwrap_config_errors():
        monai.bundle.run(run_id, config_file=config_files, **overrides)


def train_with_overlays(bundle_root, *overlays, **options):
    """Train into `run` through `run_monai_bundle` without installing, by default on a synthetic dataset."""
    if "dataset_dir" not in options:
        options["dataset_dir"] = create_bundle_dataset(bundle_root)
    run_monai_bundle(bundle_root, "training", *overlays, output_dir="run", install=False, **options)
    return Path("run").absolute()


def create_recorder_overlay():
    """Return an overlay that saves every training step to `steps.pt`."""
    return {"+train#handlers": [{"_target_": "tests.utils.tiny_bundles.StepRecorder", "path": "steps.pt"}]}


def prepend_handler(bundle_root, handler):
    """Return the override that puts the object `handler` before the bundle's training handlers."""
    config = json.loads((bundle_root / "configs/train.json").read_text())
    return {"train#handlers": [handler, *config["train"]["handlers"]]}


def read_csv_rows(path):
    """Return the rows of a CSV file as dictionaries."""
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def read_json_file(*path_segments):
    """Return the content of a JSON file."""
    return json.loads(Path(*path_segments).read_text())


def read_directory_contents(directory):
    """Return the bytes of every file below `directory`, by relative path."""
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    return {path.relative_to(directory): path.read_bytes() for path in paths}
