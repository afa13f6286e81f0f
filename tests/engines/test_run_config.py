"""The options that a resumed run restores, and those that it rejects."""

import json
from pathlib import Path

import pytest
import torch

from bundles.config.runner import run_bundle
from tests.utils.phantoms import create_2d_phantom, create_synthetic_dataset, save_image
from tests.utils.tiny_bundles import create_tiny_bundle, run_cli
from tests.utils.training_runs import read_directory_contents, read_json_file, train_without_installing


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory, tiny_bundles):
    """A run of two epochs with seed 0."""
    dataset_dir = create_synthetic_dataset("isic", tmp_path_factory.mktemp("finished") / "data")
    return train_without_installing(tiny_bundles["isic"], dataset_dir, dataset_dir.with_name("run"))


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--seed", 5], "has seed 0"),
        (["other_data"], "other training data"),
        (["other_data", "--epochs", 5], "other training data"),
        (["--epochs", 1], "epoch"),
    ],
)
def test_rejected_resume_leaves_the_run_unchanged(options, expected_message, finished_run, tiny_bundles, capsys):
    create_synthetic_dataset("isic", "other_data", range(11, 17))
    contents = read_directory_contents(finished_run)
    assert run_cli("train", tiny_bundles["isic"], *options, "--resume", finished_run) == 1
    assert expected_message in capsys.readouterr().err
    assert read_directory_contents(finished_run) == contents


@pytest.mark.parametrize("is_before_0_3_0", [False, True])
def test_resumed_run_restores_the_install_option(is_before_0_3_0, tmp_path):
    bundle_root = create_tiny_bundle("fm_unet_isic", tmp_path, model=False)
    train_without_installing(bundle_root, create_synthetic_dataset("isic", "data"), "run")
    if is_before_0_3_0:
        stored_options = read_json_file("run/run.json")
        del stored_options["install"]
        Path("run/run.json").write_text(json.dumps(stored_options))
    for epochs in (3, 4):
        assert run_cli("train", bundle_root, "--resume", "run", "--epochs", epochs) == 0
    assert not (bundle_root / "models").exists()


@pytest.mark.parametrize("dataset_form", ["directory", "sites", "cases"])
def test_run_resumes_from_another_working_directory(dataset_form, tiny_bundles, monkeypatch):
    cases = []
    for seed, site in enumerate("aaabbb"):
        image, label = create_2d_phantom(seed)
        image_path = save_image(f"{site}/images/{seed}.png", image)
        label_path = save_image(f"{site}/labels/{seed}.png", label)
        cases.append({"image": str(image_path), "label": str(label_path)})
    dataset = {"directory": "a", "sites": ["a", "b"], "cases": cases}[dataset_form]
    run_bundle(tiny_bundles["isic"], "training", dataset_dir=dataset, output_dir="run", install=False)
    run_bundle(tiny_bundles["isic"], "training", dataset_dir=dataset, resume="run", epochs=3, install=False)

    monkeypatch.chdir("b")

    assert run_cli("train", tiny_bundles["isic"], "--resume", "../run", "--epochs", 4, "--install", False) == 0
    assert len(torch.load("../run/checkpoint.pt")["state"]["history"]) == 4
