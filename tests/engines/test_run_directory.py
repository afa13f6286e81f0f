"""A run directory belongs to one run."""

from pathlib import Path

from filelock import FileLock

from tests.utils.phantoms import create_synthetic_dataset
from tests.utils.tiny_bundles import run_cli


def run_training(bundle_root):
    dataset_dir = create_synthetic_dataset("busi", "data")
    return run_cli("train", bundle_root, dataset_dir, "--output_dir", "run", "--install", False)


def test_directory_is_rejected_while_it_is_locked(tiny_bundles, capsys):
    Path("run").mkdir()
    with FileLock("run/.lock"):
        assert run_training(tiny_bundles["busi"]) == 1
    assert "in use by another run" in capsys.readouterr().err
    assert run_training(tiny_bundles["busi"]) == 0


def test_directory_of_a_finished_run_is_rejected(tiny_bundles, capsys):
    assert run_training(tiny_bundles["busi"]) == 0
    assert run_training(tiny_bundles["busi"]) == 1
    assert "already holds a run" in capsys.readouterr().err
