"""A bundle directory and an output directory that version 0.4.0 wrote still give the same results."""

import shutil
from pathlib import Path

import numpy as np

from bundles import Segmenter, load_model
from tests.utils.phantoms import load_array
from tests.utils.stored_masks import FIXTURES_DIR
from tests.utils.tiny_bundles import run_cli
from tests.utils.training_runs import read_csv_rows, train_without_installing

STORED_DIR = FIXTURES_DIR.with_name("0.4.0")


def test_bundle_directory_gives_the_stored_mask():
    bundle = shutil.copytree(STORED_DIR / "bundle", Path("bundle"))
    expected = load_array(STORED_DIR / "segmentations/mri_seg.nii.gz")

    mask = Segmenter(bundle, precision="fp32")(FIXTURES_DIR / "images/mri.nii.gz")

    assert np.mean(mask != expected) < 1e-3 < np.mean(expected > 0)


def test_stored_configs_are_not_recorded_as_custom_components():
    bundle = shutil.copytree(STORED_DIR / "bundle", Path("bundle"))

    train_without_installing(bundle, FIXTURES_DIR / "data", "run", "--epochs", 1)

    assert load_model("run").metadata.components == {}


def test_output_directory_keeps_its_measurements():
    directory = shutil.copytree(STORED_DIR / "segmentations", Path("segmentations"))
    options = ("--model_dir", FIXTURES_DIR / "models/lesion", "--output_dir", directory)

    assert run_cli("segment", "fm_unet_isic", FIXTURES_DIR / "images/lesion.png", *options) == 0

    rows = [row for row in read_csv_rows(directory / "measurements.csv") if row["case"] == "mri"]
    assert rows == read_csv_rows(STORED_DIR / "segmentations/measurements.csv")
