"""A bundle from `medseg new` writes and reads masks with the values of the user's labels."""

import csv
import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from bundles.config.catalog import read_class_names
from bundles.engines.pipeline import InferencePipeline
from bundles.io.label_values import derive_label_values
from bundles.io.labels.class_mapping import ClassMapping, LabelMetadata
from bundles.io.mask_writer import select_mask_class_mapping, write_mask
from bundles.io.raster import create_2d_image
from bundles.models.metadata import ModelMetadata
from bundles.models.recipe import Recipe
from bundles.models.store import Model
from tests.utils.phantoms import AFFINE, create_2d_phantom, create_block_label, load_array, save_image
from tests.utils.tiny_bundles import build_brightness_network, run_cli


def create_case(values, suffix, seed=0):
    """Return an image whose brightness gives the class, and its label with `values`."""
    class_indices = create_block_label(len(values), (64, 64, 6), seed)
    if suffix == ".png":
        class_indices = class_indices[..., -1]
    image = (class_indices * (240 // (len(values) - 1))).astype(np.uint8)
    return image, np.array(values, np.min_scalar_type(max(values)))[class_indices]


def create_exact_bundle(tiny_bundles, values, suffix, case_count=2):
    """Create the bundle `custom` with `medseg new`, and give it a model that reproduces the labels."""
    for seed in range(case_count):
        image, label = create_case(values, suffix, seed)
        save_image(f"data/images/{seed}{suffix}", image)
        save_image(f"data/labels/{seed}{suffix}", label)
    assert (
        run_cli(
            "new", "custom", "--like", tiny_bundles["busi" if suffix == ".png" else "acdc"], "--dataset_dir", "data"
        )
        == 0
    )
    config = json.loads(Path("custom/configs/train.json").read_text())
    metadata = ModelMetadata(
        classes=read_class_names(Path("custom")),
        preset="compact",
        recipe=Recipe(**config["presets"]["compact"]),
        seed=0,
        label_values=derive_label_values(config["label_codes"], len(values)),
    )
    Model.from_network(build_brightness_network(metadata), metadata).save_to_directory(Path("custom/models"))


def run_segment(*options):
    assert run_cli("segment", "custom", "data/images", "--output_dir", "out", *options) == 0
    with Path("out/cases.csv").open(newline="", encoding="utf-8-sig") as file:
        return next(csv.DictReader(file))


def score_masks(directory):
    assert run_cli("evaluate", "custom", "data", "--split", "all", "--masks", directory, "--output_dir", "scores") == 0
    return json.loads(Path("scores/summary.json").read_text())["mean"]["dice"]


@pytest.mark.parametrize(
    ("values", "suffix"),
    [
        ((0, 2, 3), ".nii.gz"),
        ((0, 2, 600), ".nii.gz"),
        ((0, 255), ".nii.gz"),
        ((0, 100, 200), ".png"),
        ((0, 128, 255), ".png"),
        ((0, 300, 600), ".png"),
    ],
)
def test_bundle_outputs_use_label_values(values, suffix, tiny_bundles):
    create_exact_bundle(tiny_bundles, values, suffix)
    expected_mask = create_case(values, suffix)[1]

    row = run_segment()
    dice = score_masks("out")
    repeated_row = run_segment("--formats", "seg_nrrd")

    assert np.array_equal(load_array(f"out/0_seg{suffix}"), expected_mask)
    if suffix == ".nii.gz":
        assert np.array_equal(nib.load("out/0_seg.nii.gz").affine, AFFINE)
    segmentation = sitk.ReadImage("out/0.seg.nrrd")
    assert np.unique(sitk.GetArrayFromImage(segmentation)).tolist() == list(values)
    assert segmentation.GetMetaData("Segment0_LabelValue") == str(values[1])
    assert read_class_names(Path("custom"))[1:] == tuple(f"class {value}" for value in values[1:])
    assert all(f"- {value}: class {value}\n" in Path("custom/docs/README.md").read_text() for value in values[1:])
    assert repeated_row == row
    assert dice == 1


def test_corrected_mask_is_measured_by_label_value(tiny_bundles):
    create_exact_bundle(tiny_bundles, (0, 2, 3), ".png")
    run_segment()
    save_image("out/0_seg.png", np.pad(np.full((4, 4), 2, np.uint8), 30))

    row = run_segment()

    assert (row["status"], row["class_2_area_pixels"], row["class_3_area_pixels"]) == ("corrected", "16", "0")


def test_crossval_masks_use_label_values(tiny_bundles, monkeypatch):
    create_exact_bundle(tiny_bundles, (0, 2, 3), ".png", case_count=4)
    exact_pipeline = InferencePipeline.from_config(
        Path("custom").absolute(), Path("custom/models"), "cpu", [], precision="fp32"
    )
    monkeypatch.setattr(InferencePipeline, "from_config", lambda *_, **__: exact_pipeline)

    assert run_cli("crossval", "custom", "data", "--folds", 2, "--epochs", 1, "--output_dir", "cv") == 0

    assert np.array_equal(load_array(next(Path("cv/masks").rglob("0_seg.png"))), create_case((0, 2, 3), ".png")[1])


def test_2d_mask_with_one_class_uses_255(tiny_bundles):
    create_exact_bundle(tiny_bundles, (0, 2), ".png")

    row = run_segment()

    assert np.unique(load_array("out/0_seg.png")).tolist() == [0, 255]
    assert "- 255: class 1\n" in Path("custom/docs/README.md").read_text()
    assert run_segment() == row


def test_palette_indices_are_label_values(tiny_bundles):
    for seed in range(2):
        image, label = create_case((0, 2, 3), ".png", seed)
        palette_image = Image.fromarray(label)
        palette_image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0])
        save_image(f"data/images/{seed}.png", image)
        save_image(f"data/labels/{seed}.png", palette_image)

    assert run_cli("new", "custom", "--like", tiny_bundles["busi"], "--dataset_dir", "data") == 0

    label_codes = json.loads(Path("custom/configs/train.json").read_text())["label_codes"]
    assert derive_label_values(label_codes, 3) == (0, 2, 3)
    assert read_class_names(Path("custom")) == ("background", "class 2", "class 3")


@pytest.mark.parametrize(("label_values", "expected_table"), [(None, {}), ((0, 2, 3), {"0": 0, "2": 1, "3": 2})])
def test_written_mask_is_read_independently_of_label_metadata(label_values, expected_table):
    image, mask = create_2d_phantom()
    write_mask(Path("a_seg.png"), mask, create_2d_image(Path("a"), image), 3, "method", label_values)
    label_metadata = LabelMetadata(Path("dataset.json"), (("3", "bone"), ("2", "marrow")))
    class_mapping = ClassMapping(("background", "bone", "marrow"), {"2": 1, "3": 2}, label_metadata)

    assert select_mask_class_mapping(Path("a_seg.png"), class_mapping).lookup_table == expected_table
