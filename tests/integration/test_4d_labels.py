"""Evaluation and training with 4D labels, in which frames can be unlabeled."""

import json
from pathlib import Path

import numpy as np
import pytest

from bundles import load_model
from bundles.config.runner import run_bundle
from bundles.data.dataset import CompressedCacheDataset
from tests.utils.evaluation import run_evaluation
from tests.utils.phantoms import (
    create_mri_phantom,
    save_image,
)
from tests.utils.tiny_bundles import build_case_transform


def create_phase(row_count):
    """Return an image whose left ventricle is `row_count` rows smaller, and a label that differs from it."""
    image, label = create_mri_phantom()
    rows = np.flatnonzero((label == 3).any(axis=(1, 2)))[:row_count]
    image[rows] = 0
    label[rows] = 0
    return image, np.roll(label, 1 + row_count // 2, axis=1)


def save_cine(directory, phases, name="heart"):
    images, labels = zip(*phases, strict=True)
    save_image(f"{directory}/images/{name}.nii", np.stack(images, axis=3))
    save_image(f"{directory}/labels/{name}.nii", np.stack(labels, axis=3))


def create_sparse_phases():
    diastole = create_phase(0)
    return [diastole, (diastole[0], np.zeros_like(diastole[1])), create_phase(4)]


def get_ejection_fraction(summary):
    return next(entry for entry in summary["heart"] if entry["measure"] == "left ventricle ejection fraction")


def test_sparse_4d_label_scores_as_its_labeled_frames(tiny_bundles):
    for phase, (image, label) in {"ED": create_phase(0), "ES": create_phase(4)}.items():
        save_image(f"data/images/heart_{phase}.nii", image)
        save_image(f"data/labels/heart_{phase}.nii", label)
    expected, _ = run_evaluation(tiny_bundles["acdc"], "expected")
    Path("data").rename("reference")
    save_cine("data", create_sparse_phases())

    actual, rows = run_evaluation(tiny_bundles["acdc"], "actual")

    assert {row["case"] for row in rows} == {"heart_frame01", "heart_frame03"}
    assert actual["mean"] == pytest.approx(expected["mean"])
    assert actual["heart"] == expected["heart"]


def test_fully_labeled_4d_label_gives_ejection_fraction_of_extreme_frames(tiny_bundles):
    save_cine("data", [create_phase(row_count) for row_count in (2, 0, 4, 1)])
    summary, _ = run_evaluation(tiny_bundles["acdc"], "out")
    assert summary["cases"] == 4
    assert get_ejection_fraction(summary)["pairs"][0][1] == pytest.approx(100 * 4 / 9)


def test_unlabeled_frames_are_not_sampled_for_training(tiny_bundles):
    save_cine("data", create_sparse_phases())
    model = load_model(tiny_bundles["acdc"] / "models")
    entry = {"image": "data/images/heart.nii", "label": "data/labels/heart.nii"}
    dataset = CompressedCacheDataset(
        [entry], build_case_transform(model.preprocessing, model.metadata.classes), (0,), (1,)
    )
    assert dataset.cases[0].slice_labels.labeled_indices == [*range(6), *range(12, 18)]


def test_validation_agrees_with_evaluation_on_4d_labels(tiny_bundles):
    save_cine("data/train", [create_phase(1), create_phase(2)], "first")
    save_cine("data/val", create_sparse_phases(), "second")
    run_bundle(
        tiny_bundles["acdc"], "training", dataset_dir="data", finetune=True, epochs=1, install=False, output_dir="run"
    )
    run_bundle(tiny_bundles["acdc"], "evaluation", dataset_dir="data", model_dir="run", output_dir="out")
    summary = json.loads(Path("out/summary.json").read_text())
    validation = load_model("run").metadata.validation
    assert validation["cases"] == summary["cases"] == 2
    assert validation["dice"] == pytest.approx(summary["mean"]["dice"], abs=1e-3)
