"""Training and evaluation on labels that contain `IGNORE_INDEX`."""

import numpy as np
import pytest
import torch

from bundles import CompressedCacheDataset, PatchDataLoader, load_model, load_split
from bundles.io.labels import IGNORE_INDEX
from tests.utils.evaluation import run_evaluation
from tests.utils.phantoms import create_2d_phantom, create_mri_phantom, save_image
from tests.utils.tiny_bundles import build_case_transform, run_cli


def write_mri_dataset(modify_label):
    for seed in range(3):
        image, label = create_mri_phantom(seed)
        save_image(f"data/images/{seed}.nii", image)
        save_image(f"data/labels/{seed}.nii", modify_label(label))


def ignore_odd_slices(label):
    label[..., 1::2] = IGNORE_INDEX
    return label


@pytest.mark.parametrize(
    ("bundle_name", "create_phantom", "suffix"),
    [("acdc", create_mri_phantom, "nii"), ("busi", create_2d_phantom, "png")],
)
def test_augmentation_does_not_interpolate_ignore_index(bundle_name, create_phantom, suffix, tiny_bundles):
    image, label = create_phantom()
    label[20:28] = IGNORE_INDEX
    save_image(f"data/images/a.{suffix}", image)
    save_image(f"data/labels/a.{suffix}", label)
    metadata = load_model(tiny_bundles[bundle_name] / "models").metadata
    settings = metadata.recipe.preprocessing
    transform = build_case_transform(settings, metadata.classes)
    dataset = CompressedCacheDataset(load_split("data", settings.is_2d).train, transform, (0,), (1,))
    loader = PatchDataLoader(dataset, metadata.recipe, 0, "cpu")

    labels = torch.cat([loader.create_batch(index)["label"] for index in range(4)])

    assert (labels == IGNORE_INDEX).any()
    assert 0 < labels[labels != IGNORE_INDEX].max() <= len(metadata.classes) - 1


def test_evaluation_excludes_ignored_slices(tiny_bundles):
    write_mri_dataset(ignore_odd_slices)

    summary, _ = run_evaluation(tiny_bundles["acdc"], "out")

    assert summary["mean"]["dice"] == 1


def test_training_accepts_ignored_slices(tiny_bundles):
    write_mri_dataset(ignore_odd_slices)

    assert run_cli("train", tiny_bundles["acdc"], "data", "--install", False, "--output_dir", "run") == 0


def test_labels_whose_only_foreground_is_ignore_index_are_rejected(tiny_bundles, capsys):
    write_mri_dataset(lambda label: (label > 0) * np.uint8(IGNORE_INDEX))

    assert run_cli("evaluate", tiny_bundles["acdc"], "data") == 1
    assert "255 marks what to ignore" in capsys.readouterr().err
