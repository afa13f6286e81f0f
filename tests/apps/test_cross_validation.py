"""`medseg crossval`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from bundles import Segmenter, load_model
from bundles.handlers.schedule import ProgressHandler
from bundles.utils.errors import UserError
from tests.utils.evaluation import write_lesion_dataset
from tests.utils.phantoms import load_array
from tests.utils.tiny_bundles import have_equal_weights, run_cli

FOLD_COUNT = 2
STEPS_PER_FOLD = 2


def read_summary(directory):
    return json.loads(Path(directory, "summary.json").read_text())


@pytest.fixture(scope="module")
def dataset_dir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("lesions")
    write_lesion_dataset(directory, range(4))
    return directory


@pytest.fixture(scope="module")
def command(tiny_bundles, dataset_dir):
    return ["crossval", tiny_bundles["busi"], dataset_dir, "--folds", FOLD_COUNT, "--output_dir"]


@pytest.fixture(scope="module")
def finished_dir(command, tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    assert run_cli(*command, directory) == 0
    return directory


@pytest.fixture(scope="module")
def interrupted_dir(command, tmp_path_factory):
    """A cross-validation that was interrupted in its second fold."""
    directory = tmp_path_factory.mktemp("interrupted")
    advance_progress = ProgressHandler._advance_progress
    remaining_steps = iter(range(STEPS_PER_FOLD + 1))

    def advance_or_interrupt(self, trainer):
        if next(remaining_steps, None) is None:
            raise KeyboardInterrupt
        advance_progress(self, trainer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ProgressHandler, "_advance_progress", advance_or_interrupt)
        assert run_cli(*command, directory) == 130
    return directory


def test_unfinished_cross_validation_is_not_an_ensemble(interrupted_dir):
    with pytest.raises(UserError, match="has not finished"):
        Segmenter(interrupted_dir)


def test_resume_rejects_changed_option(command, interrupted_dir, capsys):
    assert run_cli(*command, interrupted_dir, "--seed", 1) == 1
    assert "with seed None, but this command has seed 1" in capsys.readouterr().err


def test_resumed_cross_validation_equals_uninterrupted_one(command, interrupted_dir, finished_dir):
    shutil.copytree(interrupted_dir, "resumed")
    first_fold_mtime = Path("resumed/fold_0/model.pt").stat().st_mtime_ns

    assert run_cli(*command, "resumed") == 0

    assert Path("resumed/fold_0/model.pt").stat().st_mtime_ns == first_fold_mtime
    for fold in range(FOLD_COUNT):
        assert have_equal_weights(finished_dir / f"fold_{fold}/model.pt", f"resumed/fold_{fold}/model.pt")
    assert read_summary("resumed") == read_summary(finished_dir)


def test_folds_keep_last_model(finished_dir):
    summary = read_summary(finished_dir)

    assert "did not select its model" in summary["selection"]
    assert not summary["chosen_by_validation"]
    assert load_model(finished_dir / "fold_0").metadata.training["epochs"] == 2


@pytest.mark.parametrize("fold", range(FOLD_COUNT))
def test_held_out_case_is_segmented_by_its_fold(fold, finished_dir, dataset_dir):
    run_dir = finished_dir / f"fold_{fold}"
    segmenter = Segmenter(run_dir)

    for name in json.loads((run_dir / "split.json").read_text())["val"]:
        mask = load_array(next((finished_dir / "masks").rglob(f"{name}_seg.png")))
        assert np.array_equal(mask > 0, segmenter(dataset_dir / f"images/{name}.png"))


def test_summary_equals_evaluation_of_written_masks(finished_dir, dataset_dir, tiny_bundles):
    options = ["--split", "all", "--masks", finished_dir / "masks", "-o", "scores"]

    assert run_cli("evaluate", tiny_bundles["busi"], dataset_dir, *options) == 0

    assert read_summary(finished_dir)["cases"] == 4
    assert read_summary(finished_dir)["mean"] == read_summary("scores")["mean"]
