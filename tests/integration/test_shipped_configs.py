"""The shipped presets, with their real networks, on synthetic datasets."""

from pathlib import Path

import pytest
import timm

from bundles import load_model
from bundles.apps.ablation import format_ablation_table
from bundles.config.catalog import BUNDLE_NAMES, BUNDLES_DIR, copy_bundle
from tests.utils.tiny_bundles import run_cli
from tests.utils.training_runs import create_bundle_dataset, read_json_file, write_overlay

RUN_FILES = {
    *("model.pt", "model.json", "checkpoint.pt", "config.json"),
    *("split.json", "history.csv", "curves.png", "train.log"),
}
SINGLE_STEP_OPTIONS = ("--minutes", 1e-4, "--batch_size", 2, "--pretrained", False)
# Smaller inputs, where the preset would enlarge a phantom of 64 pixels many times.
SIZE_OVERRIDES = {
    "fm_unet_stare": {"presets#compact#preprocessing#fundus_diameter": 128},
    "fm_unet_busi": {"presets#paper#preprocessing#size": 64},
}


def copy_shipped_bundle(name, directory=Path()):
    return copy_bundle(BUNDLES_DIR / name, directory / name, weights=False)


@pytest.fixture(scope="module", params=BUNDLE_NAMES)
def trained_bundle(request, tmp_path_factory):
    """A copy of a shipped bundle after one training step. The directories `data` and `run` are beside it."""
    directory = tmp_path_factory.mktemp("shipped")
    bundle_root = copy_shipped_bundle(request.param, directory)
    dataset_dir = create_bundle_dataset(bundle_root, directory / "data")
    overlay = write_overlay(SIZE_OVERRIDES.get(request.param, {}), directory / "overlay.json")
    options = (*SINGLE_STEP_OPTIONS, "--overlay", overlay, "--output_dir", directory / "run")
    assert run_cli("train", bundle_root, dataset_dir, *options) == 0
    return bundle_root


def test_training_writes_every_run_file(trained_bundle):
    run_dir = trained_bundle.with_name("run")
    assert {path.name for path in run_dir.iterdir()} >= RUN_FILES
    assert list((run_dir / "tensorboard").iterdir())


def test_training_installs_the_first_model(trained_bundle):
    assert load_model(trained_bundle / "models").weights == (trained_bundle.with_name("run") / "model.pt").read_bytes()


def test_training_records_no_custom_component(trained_bundle):
    assert load_model(trained_bundle.with_name("run")).metadata.components == {}


def test_evaluation_scores_the_validation_split(trained_bundle):
    assert run_cli("evaluate", trained_bundle, trained_bundle.with_name("data"), "--output_dir", "scores") == 0
    validation_names = read_json_file(trained_bundle.with_name("run"), "split.json")["val"]
    assert read_json_file("scores/summary.json")["cases"] == len(validation_names)


def test_segmentation_finds_the_images_of_the_dataset(trained_bundle):
    dataset_dir = create_bundle_dataset(trained_bundle, case_numbers=[1])
    assert run_cli("segment", trained_bundle, dataset_dir, "--output_dir", "masks") == 0
    expected_count = 2 if trained_bundle.name == "fif_unet_acdc" else 1  # ACDC has two frames for each patient
    assert len(list(Path("masks").rglob("*_seg.*"))) == expected_count


@pytest.mark.parametrize(("name", "preset"), [("fif_unet_acdc", "paper_tiny"), ("fm_unet_busi", "paper")])
def test_paper_preset_trains_a_model_that_loads_without_options(name, preset):
    bundle_root = copy_shipped_bundle(name)
    dataset_dir = create_bundle_dataset(bundle_root, case_numbers=[1])
    overlay = write_overlay(SIZE_OVERRIDES.get(name, {}))
    assert (
        run_cli("train", bundle_root, dataset_dir, "--preset", preset, "--overlay", overlay, *SINGLE_STEP_OPTIONS) == 0
    )
    model = load_model(bundle_root / "models")
    assert model.metadata.training["steps"] == 1
    assert sum(parameter.numel() for parameter in model.network.parameters()) > 38e6


def test_failed_encoder_download_names_the_alternatives(monkeypatch, capsys):
    def raise_connection_error(*_, **__):
        raise ConnectionError("offline")

    monkeypatch.setattr(timm.models._builder, "load_pretrained", raise_connection_error)
    bundle_root = copy_shipped_bundle("fm_unet_busi")
    assert run_cli("train", bundle_root, create_bundle_dataset(bundle_root)) == 1
    message = capsys.readouterr().err
    assert "--pretrained FILE" in message
    assert "--pretrained False" in message
    assert not (bundle_root / "models").exists()


def test_ablation_trains_networks_of_other_libraries(capsys):
    bundle_root = copy_shipped_bundle("fm_unet_busi")
    config = read_json_file(bundle_root, "configs/train.json")
    config["presets"]["compact"]["preprocessing"]["size"] = 64
    write_overlay(config, bundle_root / "configs/train.json")
    packages = {"fm": "shared_networks", "monai": "monai", "smp": "segmentation_models_pytorch"}
    options = ("--rows", ",".join(packages), "--seeds", 1, "--epochs", 1, "--pretrained", False, "--output_dir", "runs")

    assert run_cli("ablate", bundle_root, create_bundle_dataset(bundle_root), *options) == 0

    table = capsys.readouterr().out
    for row_name, package in packages.items():
        model = load_model(f"runs/{row_name}-seed0")
        assert type(model.network).__module__.startswith(package)
        assert f"{100 * model.metadata.validation['dice']:.2f}" in table


def test_ablation_table_gives_the_t_interval_of_the_difference():
    def create_runs(*scores):
        return [{"validation": {"dice": dice}, "training": {"steps": 1, "minutes": 1}} for dice in scores]

    table = format_ablation_table({"a": create_runs(0.5, 0.6, 0.7), "b": create_runs(0.51, 0.62, 0.73)})
    assert "+2.00 (-0.48 to +4.48)" in table
