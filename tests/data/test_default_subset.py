"""The cases that `medseg evaluate` scores without `--split`."""

import json
from pathlib import Path

import pytest

from bundles import load_model
from tests.utils.evaluation import write_lesion_dataset
from tests.utils.phantoms import create_synthetic_dataset
from tests.utils.tiny_bundles import run_cli


def evaluate_default_subset(bundle_root, *options):
    assert run_cli("evaluate", bundle_root, "data", "--output_dir", "out", *options) == 0
    summary = json.loads(Path("out/summary.json").read_text())
    return summary["split"], summary["cases"]


@pytest.fixture(scope="module")
def model_dir(tiny_bundles, tmp_path_factory):
    """A model that was trained on the training subset of the phantoms 100 to 104."""
    directory = tmp_path_factory.mktemp("trained")
    write_lesion_dataset(directory / "data", range(100, 105))
    options = ["--epochs", 1, "--install", False, "-o", directory / "run"]
    assert run_cli("train", tiny_bundles["busi"], directory / "data", *options) == 0
    assert len(load_model(directory / "run").metadata.trained_on) == 4
    return directory / "run"


@pytest.mark.parametrize("case_count", [1, 2, 20])
def test_unseen_dataset_is_scored_completely(case_count, tiny_bundles, model_dir):
    write_lesion_dataset("data", range(case_count))

    assert evaluate_default_subset(tiny_bundles["busi"], "--model_dir", model_dir) == ("all", case_count)


def test_training_dataset_is_scored_on_validation_cases(tiny_bundles, model_dir):
    write_lesion_dataset("data", range(100, 105))

    assert evaluate_default_subset(tiny_bundles["busi"], "--model_dir", model_dir) == ("val", 1)


def test_dataset_without_validation_cases_excludes_training_cases(tiny_bundles, model_dir):
    training_name = json.loads((model_dir / "split.json").read_text())["train"][0]
    write_lesion_dataset("data", [0, int(training_name)])

    assert evaluate_default_subset(tiny_bundles["busi"], "--model_dir", model_dir) == ("all", 1)


def test_explicit_validation_cases_are_preserved(tiny_bundles):
    write_lesion_dataset("data/train", range(3))
    write_lesion_dataset("data/val", range(3, 5))

    assert evaluate_default_subset(tiny_bundles["busi"]) == ("val", 2)


def test_public_layout_keeps_validation_subset(tiny_bundles):
    create_synthetic_dataset("busi", "data")

    assert evaluate_default_subset(tiny_bundles["busi"])[0] == "val"


def test_explicit_empty_subset_is_rejected(tiny_bundles, capsys):
    write_lesion_dataset("data", range(2))

    assert run_cli("evaluate", tiny_bundles["busi"], "data", "--split", "val") == 1
    assert "has no val cases" in capsys.readouterr().err
