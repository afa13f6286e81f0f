"""`medseg finetune`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from bundles import Segmenter, load_model
from bundles.config.catalog import copy_bundle
from bundles.handlers.schedule import ProgressHandler
from bundles.models.store import Model
from tests.utils.evaluation import write_lesion_dataset
from tests.utils.phantoms import create_2d_phantom, create_synthetic_dataset
from tests.utils.tiny_bundles import create_tiny_bundle, run_cli

CASE_COUNT = 20
TRAINING_OPTIONS = ("--epochs", 3, "--learning_rate", 0.02)


def read_json(path):
    return json.loads(Path(path).read_text())


def compute_dice(segmenter, seed):
    image, label = create_2d_phantom(seed)
    mask = segmenter(image)
    return 2 * (mask & label).sum() / (mask.sum() + label.sum())


def create_undersegmenting_bundle(directory):
    """Return a bundle whose threshold is too high for the phantoms."""
    bundle_root = create_tiny_bundle("fm_unet_busi", directory)
    model = load_model(bundle_root / "models")
    model.network.decoder.head.conv.bias.data[0] = -1.7
    Model.from_network(model.network, model.metadata).save_to_directory(bundle_root / "models")
    return bundle_root


def run_finetune(bundle_root, *options):
    return run_cli("finetune", bundle_root, "data", "--output_dir", "out", *options)


@pytest.fixture(scope="module")
def finished_dir(tmp_path_factory):
    """A directory with `data`, the bundle `fm_unet_busi` and the result `out` of its fine-tuning."""
    directory = tmp_path_factory.mktemp("finetuning")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        write_lesion_dataset("data", range(CASE_COUNT))
        assert run_finetune(create_undersegmenting_bundle(directory), "--folds", 2, *TRAINING_OPTIONS) == 0
    return directory


def test_comparison_matches_paired_t_test_on_held_out_cases(finished_dir):
    baseline = Segmenter(finished_dir / "out/baseline")
    dice_before = []
    dice_after = []
    for run_dir in (finished_dir / "out/after").glob("fold_*"):
        seeds = [int(name) for name in read_json(run_dir / "split.json")["val"]]
        fold_segmenter = Segmenter(run_dir)
        dice_before += [compute_dice(baseline, seed) for seed in seeds]
        dice_after += [compute_dice(fold_segmenter, seed) for seed in seeds]

    comparison = read_json(finished_dir / "out/verdict.json")

    assert (comparison["outcome"], comparison["case_count"], comparison["group_count"]) == (
        "better",
        CASE_COUNT,
        CASE_COUNT,
    )
    assert comparison["dice_before"] == pytest.approx(np.mean(dice_before), abs=1e-4)
    assert comparison["dice_after"] == pytest.approx(np.mean(dice_after), abs=1e-4)
    assert comparison["interval"] == pytest.approx(
        stats.ttest_rel(dice_after, dice_before).confidence_interval(), abs=1e-4
    )


def test_improved_model_is_installed_after_training_on_all_cases(finished_dir):
    installed_model = load_model(finished_dir / "fm_unet_busi/models")

    assert installed_model == load_model(finished_dir / "out/model")
    assert installed_model.metadata.training["cases"] == CASE_COUNT


def test_repeated_command_prints_same_comparison(finished_dir, capsys):
    shutil.copytree(finished_dir, Path(), dirs_exist_ok=True)
    comparison = read_json("out/verdict.json")

    assert run_finetune("fm_unet_busi", "--folds", 2, *TRAINING_OPTIONS) == 0

    assert read_json("out/verdict.json") == comparison
    assert f"difference  {100 * comparison['difference']:+6.2f} (95% interval" in capsys.readouterr().out


def test_repeated_command_preserves_model_installed_meanwhile(finished_dir, tiny_bundles):
    shutil.copytree(finished_dir, Path(), dirs_exist_ok=True)
    assert run_cli("install", "fm_unet_busi", tiny_bundles["busi"] / "models") == 0

    assert run_finetune("fm_unet_busi", "--folds", 2, *TRAINING_OPTIONS) == 0

    assert load_model("fm_unet_busi/models") == load_model(tiny_bundles["busi"] / "models")


def test_repeated_command_rejects_changed_option(finished_dir, capsys):
    shutil.copytree(finished_dir, Path(), dirs_exist_ok=True)

    assert run_finetune("fm_unet_busi", "--folds", 3, *TRAINING_OPTIONS) == 1
    assert "with folds 2, but this command has folds 3" in capsys.readouterr().err


def test_finetune_rejects_cases_that_baseline_was_trained_on(finished_dir, capsys):
    assert run_cli("finetune", finished_dir / "fm_unet_busi", finished_dir / "data", "-o", "out") == 1

    assert "include 0 patients or groups that the bundle's model was not trained on" in capsys.readouterr().err
    assert not Path("out/after").exists()


def test_interrupted_default_cross_validation_resumes(tiny_bundles, monkeypatch):
    write_lesion_dataset("data", range(2))
    options = ("--epochs", 1, "--install", False)

    def interrupt_training(self, trainer):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ProgressHandler, "_advance_progress", interrupt_training)
        assert run_finetune(tiny_bundles["busi"], *options) == 130

    assert run_finetune(tiny_bundles["busi"], *options) == 0

    comparison = read_json("out/verdict.json")
    assert (comparison["folds"], comparison["case_count"], comparison["installed"]) == (2, 2, False)


def test_frames_of_one_patient_form_one_group(tiny_bundles):
    create_synthetic_dataset("acdc", "data", (1, 2, 4))  # patient 2 is a test patient

    assert run_finetune(tiny_bundles["acdc"], "--epochs", 1, "--install", False) == 0

    comparison = read_json("out/verdict.json")
    assert (comparison["case_count"], comparison["group_count"]) == (4, 2)


@pytest.mark.parametrize(("options", "expect_installation"), [((), False), (("--install", True), True)])
def test_explicit_validation_cases_give_comparison(options, expect_installation, tiny_bundles):
    bundle_root = copy_bundle(tiny_bundles["busi"], Path("exact"))  # whose model cannot be improved
    for subset, seeds in {"train": range(2), "val": range(2, 5), "test": [5]}.items():
        write_lesion_dataset(f"data/{subset}", seeds)

    assert run_finetune(bundle_root, "--epochs", 1, *options) == 0

    comparison = read_json("out/verdict.json")
    final_model = load_model("out/model")
    assert (comparison["folds"], comparison["case_count"], comparison["installed"]) == (None, 3, expect_installation)
    assert final_model.metadata.training["cases"] == 2
    assert not final_model.metadata.recipe.selects_by_validation
    assert (load_model(bundle_root / "models") == final_model) == expect_installation


@pytest.mark.parametrize(
    ("case_count", "has_model", "options", "expected_message"),
    [
        (1, True, (), "expected at least 2"),
        (3, False, (), "has no model to fine-tune"),
        (3, True, ("--folds", 4), "only 3"),
        (3, True, ("--epochs", 0), "greater than 0"),
    ],
)
def test_invalid_request_creates_no_directory(case_count, has_model, options, expected_message, tmp_path, capsys):
    write_lesion_dataset("data", range(case_count))

    assert run_finetune(create_tiny_bundle("fm_unet_busi", tmp_path, has_model), *options) == 1

    assert expected_message in capsys.readouterr().err
    assert not Path("out").exists()


def test_finetune_preserves_unrelated_output_directory(tiny_bundles, capsys):
    write_lesion_dataset("data", range(2))
    write_lesion_dataset("out/before", [0])

    assert run_finetune(tiny_bundles["busi"]) == 1

    assert "holds other files" in capsys.readouterr().err
    assert Path("out/before/images/0.png").exists()
