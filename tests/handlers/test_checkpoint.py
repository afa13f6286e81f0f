"""After any interruption, the bundle holds a complete model and the run resumes exactly."""

import os
import signal
from pathlib import Path

import pytest
import torch

from bundles import PatchDataLoader, load_model
from tests.utils import kill_training
from tests.utils.phantoms import create_synthetic_dataset
from tests.utils.tiny_bundles import create_tiny_bundle, have_equal_weights, load_weights, run_cli, run_python
from tests.utils.training_runs import train_without_installing

STEPS_PER_EPOCH = 6


@pytest.fixture
def bundle_root(tmp_path):
    return create_tiny_bundle("fif_unet_acdc", tmp_path)


@pytest.fixture
def dataset_dir():
    return create_synthetic_dataset("acdc", "data")


@pytest.mark.usefixtures("dataset_dir")
def test_run_killed_twenty_times_equals_uninterrupted_run(bundle_root):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    process = run_python("-P", kill_training.__file__, bundle_root, 20, env=environment)
    assert process.stdout.split()[-1] == "20"
    assert have_equal_weights("uninterrupted/checkpoint.pt", "interrupted/checkpoint.pt")
    assert have_equal_weights("uninterrupted/model.pt", bundle_root / "models/model.pt")


@pytest.mark.parametrize(("signal_number", "step_index"), [(signal.SIGINT, 3), (signal.SIGTERM, 5)])
def test_signal_saves_a_checkpoint_that_resumes_exactly(
    signal_number, step_index, bundle_root, dataset_dir, monkeypatch
):
    installed_weights = load_model(bundle_root / "models").weights
    train_without_installing(bundle_root, dataset_dir, "uninterrupted")
    create_batch = PatchDataLoader.create_batch

    def create_batch_with_signal(loader, index):
        if index == step_index:
            signal.raise_signal(signal_number)
        return create_batch(loader, index)

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit_info:
        patch.setattr(PatchDataLoader, "create_batch", create_batch_with_signal)
        run_cli("train", bundle_root, dataset_dir, "--output_dir", "run")

    assert exit_info.value.code == 128 + signal_number
    assert load_model(bundle_root / "models").weights == installed_weights
    assert torch.load("run/checkpoint.pt")["state"]["iteration"] == step_index + 1
    assert run_cli("train", bundle_root, "--resume", "run", "--install") == 0
    assert have_equal_weights("uninterrupted/checkpoint.pt", "run/checkpoint.pt")
    assert have_equal_weights("uninterrupted/model.pt", bundle_root / "models/model.pt")


def test_non_finite_loss_preserves_the_last_checkpoint(bundle_root, dataset_dir, monkeypatch, capsys):
    installed_weights = load_model(bundle_root / "models").weights
    train_without_installing(bundle_root, dataset_dir, "run", "--epochs", 1)
    create_batch = PatchDataLoader.create_batch

    def create_nan_batch(loader, index):
        batch = create_batch(loader, index)
        return {**batch, "image": batch["image"] * torch.nan}

    monkeypatch.setattr(PatchDataLoader, "create_batch", create_nan_batch)

    assert run_cli("train", bundle_root, "--resume", "run", "--epochs", 2) == 1
    assert f"not finite at step {STEPS_PER_EPOCH + 1}" in capsys.readouterr().err
    assert all(tensor.isfinite().all() for tensor in load_weights("run/checkpoint.pt").values())
    assert load_model(bundle_root / "models").weights == installed_weights


def test_resumed_run_keeps_a_better_earlier_model(bundle_root, dataset_dir):
    model = load_model(train_without_installing(bundle_root, dataset_dir, "run"))
    model.metadata.validation["dice"] = 0.999
    model.save_to_directory(Path("run"))
    assert run_cli("train", bundle_root, "--resume", "run", "--epochs", 3, "--install", False) == 0
    assert load_model("run").weights == model.weights
    assert torch.load("run/checkpoint.pt")["state"]["iteration"] == 3 * STEPS_PER_EPOCH
