"""Training tiny bundles end to end. The tests of `subprocess_run` use `python -m monai.bundle run`."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from bundles import Segmenter, load_model
from tests.utils.phantoms import (
    compute_dice,
    create_2d_phantom,
    create_block_label,
    create_synthetic_dataset,
    load_array,
    save_image,
)
from tests.utils.tiny_bundles import build_bundle_command, create_tiny_bundle, have_equal_weights, run_cli, run_python
from tests.utils.training_runs import read_csv_rows, read_json_file, train_without_installing


@pytest.fixture(scope="module")
def subprocess_run(tmp_path_factory):
    """A run that trains until it has learned the phantoms, and replaces the bundle's model."""
    directory = tmp_path_factory.mktemp("training")
    bundle_root = create_tiny_bundle("fm_unet_isic", directory)
    dataset_dir = create_synthetic_dataset("isic", directory / "data", range(1, 11))
    previous_weights = load_model(bundle_root / "models").weights
    options = ("--dataset_dir", "data", "--epochs", 30, "--learning_rate", 0.02, "--output_dir", "run")
    process = run_python(*build_bundle_command(bundle_root, "training", *options, "--install", True), cwd=directory)
    return SimpleNamespace(
        bundle_root=bundle_root,
        dataset_dir=dataset_dir,
        previous_weights=previous_weights,
        log=process.stderr,
        best_dice=max(float(row["val_dice"]) for row in read_csv_rows(directory / "run/history.csv")),
    )


def test_training_learns_the_phantoms(subprocess_run):
    assert subprocess_run.best_dice > 0.85


def test_installed_model_records_the_best_validation_dice(subprocess_run):
    validation = load_model(subprocess_run.bundle_root / "models").metadata.validation
    assert validation["dice"] == pytest.approx(subprocess_run.best_dice, abs=1e-5)


def test_evaluation_reproduces_the_validation_dice(subprocess_run):
    options = ("--dataset_dir", subprocess_run.dataset_dir, "--output_dir", "scores")
    run_python(*build_bundle_command(subprocess_run.bundle_root, "evaluation", *options))
    assert read_json_file("scores/summary.json")["mean"]["dice"] == pytest.approx(subprocess_run.best_dice, abs=0.005)


def test_replaced_model_is_kept_in_the_logged_directory(subprocess_run):
    (backup_dir,) = subprocess_run.bundle_root.glob("models/replaced/*")
    assert load_model(backup_dir).weights == subprocess_run.previous_weights
    assert str(backup_dir) in subprocess_run.log


def test_seed_determines_the_weights(tiny_bundles):
    dataset_dir = create_synthetic_dataset("acdc", "data")
    for run_name, seed in {"first": 1, "repeated": 1, "other": 2}.items():
        train_without_installing(tiny_bundles["acdc"], dataset_dir, run_name, "--seed", seed)
    assert have_equal_weights("first/checkpoint.pt", "repeated/checkpoint.pt")
    assert not have_equal_weights("first/checkpoint.pt", "other/checkpoint.pt")


def test_time_budget_ends_with_a_validation(tiny_bundles):
    train_without_installing(tiny_bundles["acdc"], create_synthetic_dataset("acdc", "data"), "run", "--minutes", 0.03)
    last_row = read_csv_rows("run/history.csv")[-1]
    assert float(last_row["minutes"]) >= 0.03
    assert last_row["val_dice"]


def test_new_bundle_segments_with_the_label_values_of_its_training_data(tiny_bundles):
    label_values = np.array([0, 7, 600], np.uint16)
    for seed in range(4):
        class_indices = create_block_label(3, (32, 32, 6), seed)
        save_image(f"data/images/{seed}.nii.gz", 100 * class_indices)
        save_image(f"data/labels/{seed}.nii.gz", label_values[class_indices])

    assert run_cli("new", "custom", "--like", tiny_bundles["acdc"], "--dataset_dir", "data") == 0
    assert run_cli("train", "custom", "data", "--epochs", 25, "--learning_rate", 0.03) == 0
    assert run_cli("segment", "custom", "data/images/0.nii.gz", "--output_dir", "masks") == 0

    mask = load_array("masks/0_seg.nii.gz")
    assert np.array_equal(np.unique(mask), label_values)
    assert compute_dice(mask, load_array("data/labels/0.nii.gz")) > 0.7
    assert np.array_equal(Segmenter("custom")("data/images/0.nii.gz"), mask)


@pytest.fixture(scope="module")
def run_with_duplicate(tmp_path_factory, tiny_bundles):
    """A run on three patients, of whom validation patient 21 is a copy of training patient 1."""
    dataset_dir = create_synthetic_dataset("acdc", tmp_path_factory.mktemp("duplicate") / "data", [1, 19, 21])
    for path in dataset_dir.glob("training/patient001/*"):
        shutil.copy(path, dataset_dir / "training/patient021" / path.name.replace("001", "021"))
    return train_without_installing(tiny_bundles["acdc"], dataset_dir, dataset_dir.with_name("run"))


def test_validation_excludes_a_copy_of_a_training_case(run_with_duplicate):
    assert read_json_file(run_with_duplicate, "split.json")["val"] == ["patient019_frame01", "patient019_frame12"]


def evaluate_all_cases(bundle_root, dataset_dir, model_dir):
    options = ("--model_dir", model_dir, "--split", "all", "--output_dir", "scores")
    assert run_cli("evaluate", bundle_root, dataset_dir, *options) == 0
    return read_json_file("scores/summary.json")


def test_evaluation_excludes_a_copy_of_a_training_case(run_with_duplicate, tiny_bundles):
    summary = evaluate_all_cases(tiny_bundles["acdc"], run_with_duplicate.with_name("data"), run_with_duplicate)
    assert summary["cases"] == 2
    assert {name.split("_")[0] for name in summary["trained_on"]["cases"]} == {"patient001", "patient021"}


@pytest.fixture(scope="module")
def busi_run(tmp_path_factory, tiny_bundles):
    """A run that was trained on the BUSI phantoms 1 and 2."""
    dataset_dir = create_synthetic_dataset("busi", tmp_path_factory.mktemp("busi") / "data", [1, 2])
    return train_without_installing(tiny_bundles["busi"], dataset_dir, dataset_dir.with_name("run"))


def test_evaluation_recognizes_a_renamed_training_case(busi_run, tiny_bundles):
    for name, seed in {"renamed": 1, "new": 3}.items():
        image, label = create_2d_phantom(seed)
        save_image(f"data/images/{name}.bmp", image)
        save_image(f"data/labels/{name}.png", label)
    summary = evaluate_all_cases(tiny_bundles["busi"], "data", busi_run)
    assert summary["trained_on"]["cases"] == ["renamed"]
    assert summary["cases"] == 1


def test_evaluation_recognizes_a_reencoded_case_of_a_public_dataset(busi_run, tiny_bundles):
    dataset_dir = create_synthetic_dataset("busi", "data", [2, 3])
    save_image(dataset_dir / "Dataset_BUSI_with_GT/benign/benign (2).png", create_2d_phantom(2)[0] + 1)
    summary = evaluate_all_cases(tiny_bundles["busi"], dataset_dir, busi_run)
    assert summary["trained_on"]["cases"] == ["benign (2)"]
    assert summary["cases"] == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("capability", [(8, 0), (7, 5)])
def test_model_trained_on_cuda_scores_alike_on_the_cpu(capability, tiny_bundles, monkeypatch):
    if capability > torch.cuda.get_device_capability():
        pytest.skip("needs a newer GPU")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
    dataset_dir = create_synthetic_dataset("acdc", "data")
    train_without_installing(tiny_bundles["acdc"], dataset_dir, "run", "--epochs", 60, "--learning_rate", 0.03)
    dice = {}
    for device in ("cuda", "cpu"):
        options = ("--model_dir", "run", "--device", device, "--output_dir", device)
        assert run_cli("evaluate", tiny_bundles["acdc"], dataset_dir, *options) == 0
        dice[device] = read_json_file(Path(device), "summary.json")["mean"]["dice"]
    assert dice["cuda"] > 0.5
    assert dice["cuda"] == pytest.approx(dice["cpu"], abs=0.02)
