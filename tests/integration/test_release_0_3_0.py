"""Models, runs, bundle directories and output directories that version 0.3.0 wrote still give the same results.

These tests use only documented interfaces. `tests/fixtures/README.md` describes the files. Never regenerate them.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from monai.losses import DiceCELoss
from monai.transforms import GaussianSmoothd, LabelFilterd, RandGaussianNoised

from bundles import Segmenter, UserError, load_model
from tests.utils.phantoms import load_array
from tests.utils.stored_masks import FIXTURES_DIR, assert_matches_stored_mask
from tests.utils.tiny_bundles import build_bundle_command, run_cli, run_python
from tests.utils.training_runs import read_csv_rows, train_without_installing

# The name of each model, with its bundle and its input image.
MODELS = {
    "ct": ("fif_unet_synapse", "ct.nii.gz"),
    "mri": ("fif_unet_acdc", "mri_wide.nii.gz"),
    "lesion": ("fm_unet_isic", "lesion.png"),
    "fundus": ("fm_unet_stare", "fundus.png"),
}
OVERLAYS = {"custom_preprocessing": "preprocessing.json", "custom_network": "network.json"}
BUNDLE_DIRECTORIES = ["plain", "new", "edited"]
MRI_IMAGE = FIXTURES_DIR / "images/mri.nii.gz"


def copy_fixture(relative_path):
    """Copy a stored directory into the working directory, because commands can write to it."""
    return shutil.copytree(FIXTURES_DIR / relative_path, Path(Path(relative_path).name))


def segment_image(bundle, image, *options):
    """Run `medseg segment` in float32, and return the mask that it writes."""
    arguments = ("--output_dir", "output", "--precision", "fp32", "--previews", False)
    assert run_cli("segment", bundle, image, *arguments, *options) == 0
    (path,) = Path("output").glob("*_seg.*")
    return load_array(path)


def record_calls(monkeypatch, owner, method_name):
    """Return a list that receives the instance at each call of the method."""
    instances = []
    method = getattr(owner, method_name)

    def call_and_record(self, *arguments, **options):
        instances.append(self)
        return method(self, *arguments, **options)

    monkeypatch.setattr(owner, method_name, call_and_record)
    return instances


@pytest.mark.parametrize("name", MODELS)
def test_segmenter_gives_the_stored_mask(name):
    segmenter = Segmenter(FIXTURES_DIR / "models" / name, precision="fp32")
    assert_matches_stored_mask(segmenter(FIXTURES_DIR / "images" / MODELS[name][1]), name)


@pytest.mark.parametrize("name", MODELS)
def test_segment_command_gives_the_stored_mask_with_a_confidence(name):
    bundle, image = MODELS[name]
    mask = segment_image(bundle, FIXTURES_DIR / "images" / image, "--model_dir", FIXTURES_DIR / "models" / name)
    assert_matches_stored_mask(mask > 0 if mask.ndim == 2 else mask, name)
    (row,) = read_csv_rows("output/cases.csv")
    assert row["confidence"] != ""


@pytest.mark.parametrize("name", [*MODELS, *OVERLAYS])
def test_model_metadata_keeps_its_stored_values(name):
    stored = json.loads((FIXTURES_DIR / "models" / name / "model.json").read_text())
    metadata = load_model(FIXTURES_DIR / "models" / name).metadata
    assert list(metadata.classes) == stored["classes"]
    assert list(metadata.trained_on) == stored["trained_on"]


@pytest.mark.parametrize("name", OVERLAYS)
def test_model_with_custom_components_gives_the_stored_mask_with_its_overlay(name):
    options = ("--model_dir", FIXTURES_DIR / "models" / name, "--overlay", FIXTURES_DIR / "overlays" / OVERLAYS[name])
    assert_matches_stored_mask(segment_image("fif_unet_acdc", MRI_IMAGE, *options), name)


@pytest.mark.parametrize("name", OVERLAYS)
def test_model_with_custom_components_is_rejected_without_its_overlay(name):
    with pytest.raises(UserError, match="overlay"):
        Segmenter(FIXTURES_DIR / "models" / name)(MRI_IMAGE)


def test_run_interrupted_during_weight_averaging_resumes_to_the_stored_weights():
    copy_fixture("data")
    run_directory = copy_fixture("interrupted_run")
    assert run_cli("train", "fif_unet_acdc", "--resume", run_directory, "--install", False, "--precision", "fp32") == 0
    expected = torch.load(FIXTURES_DIR / "expected/resumed_weights.pt")
    torch.testing.assert_close(torch.load(run_directory / "model.pt"), expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("name", BUNDLE_DIRECTORIES)
def test_bundle_directory_gives_the_stored_mask(name):
    assert_matches_stored_mask(segment_image(copy_fixture(f"bundles/{name}"), MRI_IMAGE), name)


def test_upgraded_edited_bundle_directory_gives_the_stored_mask_under_monai_bundle_run():
    bundle = copy_fixture("bundles/edited")
    assert run_cli("upgrade", bundle) == 0
    run_python(*build_bundle_command(bundle, "inference", "--dataset_dir", MRI_IMAGE, "--precision", "fp32"))
    assert_matches_stored_mask(load_array("segmentations/mri_seg.nii.gz"), "edited")


@pytest.mark.parametrize("name", ["plain", "new"])
def test_bundle_directory_trains_with_its_stored_config(name):
    bundle = copy_fixture(f"bundles/{name}")
    stored = json.loads((bundle / "models/model.json").read_text())
    train_without_installing(bundle, FIXTURES_DIR / "data", "run", "--epochs", 1)
    metadata = load_model("run").metadata
    assert list(metadata.classes) == stored["classes"]
    assert metadata.recipe.network == stored["recipe"]["network"]


def test_edited_bundle_directory_trains_with_every_edit(monkeypatch):
    bundle = copy_fixture("bundles/edited")
    smoothing_calls = record_calls(monkeypatch, GaussianSmoothd, "__call__")
    noise_calls = record_calls(monkeypatch, RandGaussianNoised, "__call__")
    filter_calls = record_calls(monkeypatch, LabelFilterd, "__call__")
    loss_calls = record_calls(monkeypatch, DiceCELoss, "forward")
    train_without_installing(bundle, FIXTURES_DIR / "data", "run", "--epochs", 1)
    assert smoothing_calls
    assert noise_calls
    assert filter_calls
    assert loss_calls
    assert list(Path("snapshots").glob("*.pt")), "The added CheckpointSaver did not run."
    assert load_model("run").metadata.recipe.batch_size == 3


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    """The stored output directory, after the current code has segmented one more image into it."""
    directory = shutil.copytree(FIXTURES_DIR / "segmentations", tmp_path_factory.mktemp("stored") / "segmentations")
    options = ("--model_dir", FIXTURES_DIR / "models/fundus", "--output_dir", directory)
    assert run_cli("segment", "fm_unet_stare", FIXTURES_DIR / "images/fundus.png", *options) == 0
    return directory


@pytest.mark.parametrize("table", ["measurements.csv", "cases.csv"])
def test_output_directory_keeps_every_table_cell(table, output_directory):
    rows = read_csv_rows(output_directory / table)
    assert any(row["case"] == "fundus" for row in rows)
    for stored_row in read_csv_rows(FIXTURES_DIR / "segmentations" / table):
        stored_cells = {(column, value) for column, value in stored_row.items() if value and column != "note"}
        assert any(stored_cells <= row.items() for row in rows), stored_row


def test_output_directory_keeps_every_mask_file(output_directory):
    paths = [path for path in (FIXTURES_DIR / "segmentations").glob("*.*") if path.suffix in (".gz", ".png", ".nrrd")]
    assert len(paths) >= 6
    for path in paths:
        assert (output_directory / path.name).read_bytes() == path.read_bytes()


def test_corrected_mask_is_kept_when_its_image_is_segmented_again():
    directory = copy_fixture("segmentations")
    options = ("--model_dir", FIXTURES_DIR / "models/lesion", "--output_dir", directory, "--skip_finished", False)
    assert run_cli("segment", "fm_unet_isic", FIXTURES_DIR / "images/corrected.png", *options) == 0
    assert np.array_equal(
        load_array(directory / "corrected_seg.png"), load_array(FIXTURES_DIR / "segmentations/corrected_seg.png")
    )
    rows = [row for row in read_csv_rows(directory / "measurements.csv") if row["case"] == "corrected"]
    assert {row["corrected"] for row in rows} == {"True"}


def test_stored_evaluation_is_compared_with_a_new_one(capsys):
    options = ("--model_dir", FIXTURES_DIR / "models/mri", "--split", "all", "--precision", "fp32")
    assert run_cli("evaluate", "fif_unet_acdc", FIXTURES_DIR / "test_data", *options, "--output_dir", "scores") == 0
    capsys.readouterr()
    assert run_cli("compare", FIXTURES_DIR / "evaluation", "scores") == 0
    assert "3 cases in common" in capsys.readouterr().out
    expected = json.loads((FIXTURES_DIR / "evaluation/summary.json").read_text())["mean"]["dice"]
    actual = json.loads(Path("scores/summary.json").read_text())["mean"]["dice"]
    assert actual == pytest.approx(expected, abs=2e-3)


def test_cross_validation_gives_the_stored_mask_as_an_ensemble():
    assert_matches_stored_mask(Segmenter(FIXTURES_DIR / "crossval", precision="fp32")(MRI_IMAGE), "crossval")
