"""Runs of version 0.1.0 and a bundle directory of version 0.2.1 still give the same results.

`tests/fixtures/README.md` describes the files. Never regenerate them.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser

from bundles import Segmenter, UserError, load_model
from bundles.config.runner import run_bundle
from bundles.models.recipe import Recipe
from bundles.utils.errors import unwrap_config_errors
from tests.utils.phantoms import create_mri_phantom, create_synthetic_dataset, load_array, save_image
from tests.utils.stored_masks import FIXTURES_DIR, assert_matches_stored_mask
from tests.utils.tiny_bundles import run_cli
from tests.utils.training_runs import read_directory_contents, read_json_file

STORED_RUNS_DIR = FIXTURES_DIR.with_name("0.1.0")
STORED_BUNDLE_DIR = FIXTURES_DIR.with_name("0.2.1") / "bundle"
RUN_NAMES = ["fif", "fm"]
CONFIG_BACKUP_DIR = "configs/before-0.3.0"


def assert_gives_stored_probabilities(name, bundle, *options):
    """Assert that `medseg segment` writes the probabilities of version 0.3.0, which vary where the mask is constant."""
    image_path = FIXTURES_DIR / "images/mri_small.nii.gz"
    assert run_cli("segment", bundle, image_path, "--probabilities", "--precision", "fp32", *options) == 0
    expected = load_array(FIXTURES_DIR / f"expected/probabilities_{name}.nii.gz")
    difference = np.abs(load_array("segmentations/mri_small_prob.nii.gz") - expected)
    # The file holds multiples of 1/255, and another processor can round a few values the other way.
    assert difference.max() < 1.5 / 255
    assert np.mean(difference > 0.5 / 255) < 0.002


def test_stored_run_gives_the_stored_mask():
    segmenter = Segmenter(STORED_RUNS_DIR / "fif", precision="fp32")
    assert_matches_stored_mask(segmenter(FIXTURES_DIR / "images/mri.nii.gz"), "0.1.0-fif")


@pytest.mark.parametrize("run_name", RUN_NAMES)
def test_stored_run_gives_the_stored_probabilities(run_name):
    assert_gives_stored_probabilities(f"0.1.0-{run_name}", "fif_unet_acdc", "--model_dir", STORED_RUNS_DIR / run_name)


@pytest.mark.parametrize("run_name", RUN_NAMES)
def test_stored_run_resumes(run_name, tiny_bundles):
    create_synthetic_dataset("acdc", "data")
    shutil.copytree(STORED_RUNS_DIR / run_name, "run")
    stored_state = torch.load("run/checkpoint.pt")["state"]

    assert run_cli("train", tiny_bundles["acdc"], "--resume", "run", "--epochs", 2, "--install", False) == 0

    checkpoint = torch.load("run/checkpoint.pt")
    step_counts = {int(state["step"]) for state in checkpoint["optimizer"]["state"].values()}
    assert checkpoint["state"]["history"][:-1] == stored_state["history"]
    assert step_counts == {2 * stored_state["iteration"]}


@pytest.fixture
def old_bundle():
    """A copy of the stored bundle directory. Its training data is in `data`."""
    for seed in range(3):
        image, label = create_mri_phantom(seed)
        save_image(f"data/images/{seed}.nii", image)
        save_image(f"data/labels/{seed}.nii", label)
    return shutil.copytree(STORED_BUNDLE_DIR, Path("my blocks"))


@pytest.fixture
def upgraded_bundle(old_bundle):
    assert run_cli("upgrade", old_bundle) == 0
    return old_bundle


def test_old_bundle_gives_the_stored_probabilities(old_bundle):
    assert_gives_stored_probabilities("0.2.1", old_bundle)


def test_first_command_upgrades_an_old_bundle_without_changing_its_mask(old_bundle, capsys):
    expected = Segmenter(old_bundle)("data/images/0.nii")
    assert run_cli("segment", old_bundle, "data/images/0.nii") == 0
    assert "Upgraded the configs" in capsys.readouterr().err
    assert np.array_equal(load_array("segmentations/0_seg.nii.gz"), expected)


def test_upgrade_preserves_every_file(upgraded_bundle):
    for relative_path, content in read_directory_contents(STORED_BUNDLE_DIR).items():
        backup_path = upgraded_bundle / CONFIG_BACKUP_DIR / relative_path.name
        path = backup_path if backup_path.exists() else upgraded_bundle / relative_path
        assert path.read_bytes() == content


def test_upgrade_preserves_the_presets(upgraded_bundle):
    def read_recipes(bundle_root):
        presets = read_json_file(bundle_root, "configs/train.json")["presets"]
        return {name: Recipe(**preset) for name, preset in presets.items()}

    assert read_recipes(upgraded_bundle) == read_recipes(STORED_BUNDLE_DIR)


def test_upgrade_rewrites_the_options(upgraded_bundle):
    config = read_json_file(upgraded_bundle, "configs/train.json")
    assert config["layout"] is None
    assert config["install"] is None
    assert config["finetune"] == "$bundles.has_checkpoint_loader(@context) or str(@bundle_root) + '/start'"


def test_second_upgrade_reports_nothing_to_do(upgraded_bundle, capsys):
    assert run_cli("upgrade", upgraded_bundle) == 0
    assert "up to date" in capsys.readouterr().out


def test_upgraded_bundle_trains_with_its_classes(upgraded_bundle):
    assert run_cli("train", upgraded_bundle, "data", "--output_dir", "run") == 0
    assert load_model("run").metadata.classes == ("background", "one", "two", "three")


def test_upgraded_bundle_recognizes_its_training_cases(upgraded_bundle):
    assert run_cli("evaluate", upgraded_bundle, "data", "--split", "all", "--output_dir", "scores") == 0
    assert len(read_json_file("scores/summary.json")["trained_on"]["cases"]) == 2


def test_workflow_of_an_old_bundle_names_the_upgrade_command(old_bundle):
    with pytest.raises(UserError, match="medseg upgrade"):
        run_bundle(old_bundle, "inference", dataset_dir="data")


def test_config_parser_of_an_old_bundle_names_the_upgrade_command(old_bundle):
    parser = ConfigParser()  # MONAI Label reads a config this way
    parser.read_config(old_bundle / "configs/inference.json")
    parser["bundle_root"] = str(old_bundle)
    with pytest.raises(UserError, match="medseg upgrade"), unwrap_config_errors():
        parser.get_parsed_content("preprocessing")
