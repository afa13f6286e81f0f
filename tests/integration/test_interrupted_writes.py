"""Recovery from killed processes and damaged state files in model, run and output directories."""

import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from bundles import load_model
from bundles.config.catalog import BUNDLES_DIR
from bundles.models.ensemble import load_models
from bundles.models.store import Model
from bundles.utils.files import open_atomic, remove_stale_partial_files
from tests.utils.phantoms import create_2d_phantom, create_synthetic_dataset, save_image
from tests.utils.tiny_bundles import have_equal_weights, run_cli

PARTIAL_NAME = f".{'0' * 32}.partial"
KILLED_WRITER = """
import os, signal, sys
from pathlib import Path
from bundles.utils.files import open_atomic
with open_atomic(Path(sys.argv[1])):
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_partial_file_of_killed_process_is_removed(tmp_path):
    result = subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path / "out/file"], cwd=BUNDLES_DIR)
    assert result.returncode == -signal.SIGKILL
    assert len(list(Path("out").glob("*.partial"))) == 1

    with open_atomic(Path("out/other")) as file:
        file.write(b"content")

    assert [path.name for path in Path("out").iterdir()] == ["other"]


def test_partial_files_of_live_writer_or_user_are_kept():
    Path("download.partial").write_bytes(b"user data")
    with open_atomic(Path("file")) as file:
        file.write(b"content")
        remove_stale_partial_files(Path())

    assert Path("file").read_bytes() == b"content"
    assert Path("download.partial").read_bytes() == b"user data"


def test_training_removes_stale_partial_files(tiny_bundles):
    shutil.copytree(tiny_bundles["busi"], "bundle")
    for directory in (Path("run"), Path("bundle/models"), Path("bundle/models/replaced/model-1")):
        directory.mkdir(parents=True, exist_ok=True)
        (directory / PARTIAL_NAME).touch()
    dataset_dir = create_synthetic_dataset("busi", "data")

    assert run_cli("train", "bundle", dataset_dir, "--output_dir", "run", "--install", True) == 0

    assert not list(Path().rglob("*.partial"))


@pytest.mark.parametrize("has_earlier_model", [True, False])
@pytest.mark.parametrize("interrupted_file", ["model.pt", "model.json"])
def test_copied_or_packed_bundle_loads_after_interrupted_install(
    interrupted_file, has_earlier_model, tiny_bundles, monkeypatch
):
    shutil.copytree(tiny_bundles["busi"], "bundle")
    model = load_model("bundle/models")
    model.network.decoder.head.conv.bias.data += 1
    model = Model.from_network(model.network, model.metadata)
    if not has_earlier_model:
        Path("bundle/models/model.json").unlink()
        Path("bundle/models/model.pt").write_bytes(model.weights)
    replace = Path.replace

    def interrupt_replace(source, target):
        if target == Path("bundle/models", interrupted_file):
            raise KeyboardInterrupt
        return replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupt_replace)
        model.install_in_directory(Path("bundle/models"))

    assert run_cli("copy", "bundle", "copy") == 0
    assert run_cli("pack", "release", "bundle", "--huggingface") == 0
    with zipfile.ZipFile("release/bundle_v0.1.0.zip") as archive:
        archive.extractall("unpacked")
    for root in ("copy", "unpacked/bundle", "release/huggingface/bundle"):
        assert load_model(Path(root, "models")) == load_model("bundle/models")


def test_damaged_crossval_state_is_rebuilt(tiny_bundles, capsys):
    for seed in range(6):
        save_image(f"data/images/{seed}.png", create_2d_phantom(seed)[0])
        save_image(f"data/labels/{seed}.png", create_2d_phantom(seed)[1] * 255)
    command = ["crossval", tiny_bundles["busi"], "data", "--folds", 2, "--output_dir", "cv"]
    assert run_cli(*command) == 0
    shutil.copytree("cv", "expected")

    for content in (b"", b"{}", b"[]"):
        Path("cv/crossval.json").write_bytes(content)
        assert load_models("cv").metadata.sha256 == load_models("expected").metadata.sha256
    assert run_cli(*command, "--epochs", 3) == 1
    assert "was trained with epochs 2" in capsys.readouterr().err
    assert run_cli(*command, "--seed", 1) == 1
    assert run_cli(*command) == 0

    assert Path("cv/crossval.json").read_bytes() == Path("expected/crossval.json").read_bytes()
    assert all(have_equal_weights(f"cv/fold_{fold}/model.pt", f"expected/fold_{fold}/model.pt") for fold in range(2))
