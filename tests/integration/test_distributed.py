"""Two processes under torchrun, with the gloo backend."""

import json
import os
import socket
from pathlib import Path

import numpy as np
import pytest
import torch

from bundles import load_model
from tests.utils import run_workflows
from tests.utils.phantoms import create_mri_phantom, create_synthetic_dataset, load_array, save_image
from tests.utils.tiny_bundles import (
    build_bundle_command,
    create_tiny_bundle,
    have_equal_weights,
    list_config_files,
    run_cli,
    run_python,
)
from tests.utils.training_runs import read_csv_rows, read_json_file, write_overlay

CASE_COUNT = 3
SPLITS = ("all", "val")  # three cases, and a single case, which leaves one rank without work
TRAINING_CONFIGS = ["train", "multi_gpu_train"]
# With a constant learning rate, extending a run equals training for longer from the start.
CONSTANT_LEARNING_RATE = {"presets#compact#final_learning_rate": 2e-3, "presets#compact#warmup_fraction": 0}


def run_torchrun(working_dir, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ("--nproc_per_node", 2, "--master_addr", "127.0.0.1", "--master_port", port)
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    run_python("-m", "torch.distributed.run", *options, *arguments, cwd=working_dir, env=environment)


@pytest.fixture(scope="module")
def results_dir(tmp_path_factory, tiny_bundles):
    """The outputs of two launches: the documented training command, and a script that runs all other workflows."""
    directory = tmp_path_factory.mktemp("distributed")
    bundle_root = create_tiny_bundle("fif_unet_acdc", directory)
    create_synthetic_dataset("acdc", directory / "data")
    for seed in range(CASE_COUNT):
        save_image(directory / f"test_data/images/{seed}.nii", create_mri_phantom(seed)[0])
        save_image(directory / f"test_data/labels/{seed}.nii", create_mri_phantom(seed + 1)[1])
    overlays = [write_overlay(CONSTANT_LEARNING_RATE, directory / "overlay.json")]

    options = ("--dataset_dir", "data", "--epochs", 2, "--output_dir", "uninterrupted", "--install", True)
    command = build_bundle_command(bundle_root, "training", *options, configs=TRAINING_CONFIGS, overlays=overlays)
    run_torchrun(directory, *command)

    training = {"config_file": list_config_files(bundle_root, "training", TRAINING_CONFIGS, overlays)}
    evaluation = {"config_file": list_config_files(tiny_bundles["acdc"], "evaluation"), "dataset_dir": "test_data"}
    inference = {"config_file": list_config_files(tiny_bundles["acdc"], "inference")}
    workflows = [
        training | {"dataset_dir": "data", "epochs": 1, "output_dir": "resumed"},
        training | {"resume": "resumed", "epochs": 2},
        *(evaluation | {"split": split, "output_dir": f"scores_{split}"} for split in SPLITS),
        inference | {"dataset_dir": "test_data/images", "output_dir": "masks"},
    ]
    (directory / "workflows.json").write_text(json.dumps(workflows))
    run_torchrun(directory, run_workflows.__file__, "workflows.json")
    return directory


def test_installed_model_records_the_process_count(results_dir):
    assert load_model(results_dir / "fif_unet_acdc/models").metadata.training["hardware"].startswith("2 x")


def test_ranks_divide_each_epoch(results_dir):
    checkpoint = torch.load(results_dir / "uninterrupted/checkpoint.pt")
    assert checkpoint["state"]["iteration"] == 6  # 2 epochs of 24 slices, in 2 batches of 4 for each step


def test_resumed_run_equals_uninterrupted_run(results_dir):
    assert have_equal_weights(results_dir / "uninterrupted/checkpoint.pt", results_dir / "resumed/checkpoint.pt")


@pytest.mark.parametrize("split", SPLITS)
def test_evaluation_equals_that_of_one_process(split, results_dir, tiny_bundles, monkeypatch):
    output_dir = Path("scores").absolute()
    monkeypatch.chdir(results_dir)
    options = ("--split", split, "--output_dir", output_dir, "--device", "cpu")
    assert run_cli("evaluate", tiny_bundles["acdc"], "test_data", *options) == 0
    assert read_json_file(f"scores_{split}/summary.json") == read_json_file(output_dir, "summary.json")


def test_inference_writes_every_mask(results_dir):
    for seed in range(CASE_COUNT):
        assert np.array_equal(load_array(results_dir / f"masks/{seed}_seg.nii.gz"), create_mri_phantom(seed)[1])


def test_inference_lists_each_case_once(results_dir):
    assert len(read_csv_rows(results_dir / "masks/cases.csv")) == CASE_COUNT
