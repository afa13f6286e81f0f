"""Training a student on the pseudo-labels of a teacher."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from bundles import load_model
from bundles.data.distillation import Teacher
from bundles.io.labels import IGNORE_INDEX
from tests.utils.phantoms import create_synthetic_dataset
from tests.utils.tiny_bundles import have_equal_weights, run_cli
from tests.utils.training_runs import read_json_file, train_without_installing


@pytest.fixture(scope="module")
def distilled_batch(tiny_bundles):
    """Four uniform images with empty labels, after the teacher has mixed the first two and relabeled all."""
    teacher = Teacher(load_model(tiny_bundles["busi"] / "models"), "cpu", "fp32")
    images = torch.tensor([1, 0, 0.8, 1]).reshape(4, 1, 1, 1).repeat(1, 3, 8, 8)
    labels = torch.zeros(4, 1, 8, 8)
    labels[3, 0, 0] = IGNORE_INDEX
    images, labels = teacher(images, labels, np.random.default_rng(0))
    return SimpleNamespace(images=images, labels=labels, pseudo_labels=(images[:, :1] - 0.5).sigmoid())


def test_mixup_samples_get_pseudo_labels(distilled_batch):
    assert 0 < distilled_batch.images[1].min() <= 0.4
    torch.testing.assert_close(distilled_batch.labels[:2], distilled_batch.pseudo_labels[:2], atol=1e-3, rtol=0)


def test_unmixed_samples_average_label_with_pseudo_label(distilled_batch):
    assert (distilled_batch.images[2] == 0.8).all()
    torch.testing.assert_close(distilled_batch.labels[2], distilled_batch.pseudo_labels[2] / 2, atol=1e-3, rtol=0)


def test_ignored_pixels_stay_ignored(distilled_batch):
    assert (distilled_batch.labels[3, 0, 0] == IGNORE_INDEX).all()


@pytest.fixture(scope="module", params=["busi", "acdc"])
def runs(request, tmp_path_factory, tiny_bundles):
    """A teacher that was trained on another split, its student, and a baseline without a teacher."""
    bundle_root = tiny_bundles[request.param]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("distillation"))
        dataset_dir = create_synthetic_dataset(request.param, "data")
        run_options = {"teacher": ("--folds", 2, "--fold", 0), "baseline": (), "student": ("--teacher", "teacher")}
        for name, options in run_options.items():
            train_without_installing(bundle_root, dataset_dir, name, "--device", "cpu", *options)
        return SimpleNamespace(bundle_root=bundle_root, **{name: Path(name).absolute() for name in run_options})


def test_distillation_merges_teacher_fingerprints(runs):
    expected = {*load_model(runs.teacher).metadata.trained_on, *load_model(runs.baseline).metadata.trained_on}
    assert set(load_model(runs.student).metadata.trained_on) == expected


def test_distillation_changes_the_weights(runs):
    assert not have_equal_weights(runs.baseline / "model.pt", runs.student / "model.pt")


def test_resumed_student_keeps_its_teacher(runs):
    assert run_cli("train", runs.bundle_root, "--resume", runs.student, "--epochs", 3, "--device", "cpu") == 0
    assert read_json_file(runs.student, "run.json")["teacher"] == str(runs.teacher)


def test_resumed_run_rejects_a_new_teacher(runs, capsys):
    assert run_cli("train", runs.bundle_root, "--resume", runs.baseline, "--teacher", runs.teacher) == 1
    assert "has no teacher" in capsys.readouterr().err


def test_teacher_with_other_classes_is_rejected(tiny_bundles, capsys):
    options = ("--teacher", tiny_bundles["synapse"] / "models", "--output_dir", "run", "--install", False)
    assert run_cli("train", tiny_bundles["acdc"], create_synthetic_dataset("acdc", "data"), *options) == 1
    assert "has other classes" in capsys.readouterr().err
    assert not Path("run").exists()
