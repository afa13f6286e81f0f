"""The package as pip installs it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from bundles import Segmenter, load_model
from bundles.config.catalog import BUNDLE_NAMES, BUNDLES_DIR, copy_bundle
from tests.utils.phantoms import create_2d_phantom, create_synthetic_dataset, load_array, save_image
from tests.utils.tiny_bundles import run_cli, run_python


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_installed_console_script_segments(tmp_path):
    ignore = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs", "replaced", "tests")
    shutil.copytree(BUNDLES_DIR, "source", ignore=ignore)
    packages = tmp_path / "packages"
    run_python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-compile", "-t", packages, "./source")
    image_path = save_image("x.png", create_2d_phantom()[0])

    command = [sys.executable, packages / "bin/medseg", "segment", "fm_unet_isic", image_path]
    subprocess.run(command, check=True, env={**os.environ, "PYTHONPATH": str(packages)})

    assert np.array_equal(load_array("segmentations/x_seg.png"), Segmenter("fm_unet_isic")(image_path) * 255)
    assert all((packages / name / "models/model.pt").exists() for name in BUNDLE_NAMES)
    source_files = {path.relative_to("source") for path in read_files(Path("source/bundles"))}
    assert [path for path in source_files if not (packages / path).exists()] == []


def test_training_installed_bundle_updates_copy(tiny_bundles):
    installed_root = copy_bundle(tiny_bundles["isic"], Path("packages/fm_unet_isic"))
    Path("packages/medseg_bundles-1.0.dist-info").mkdir()
    original_files = read_files(installed_root)
    options = ["--epochs", 1, "--finetune", True, "--install", True]

    assert run_cli("train", installed_root, create_synthetic_dataset("isic", "data"), *options) == 0

    assert load_model("fm_unet_isic/models").metadata.training["cases"] == 4
    assert read_files(installed_root) == original_files
