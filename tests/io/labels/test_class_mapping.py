"""Tests for mapping label values and colors through a dataset's label metadata."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bundles import UserError, load_split
from bundles.io.labels import IGNORE_INDEX
from bundles.models.recipe import Preprocessing
from tests.utils.label_files import CARDIAC_CLASSES, read_dataset_labels
from tests.utils.phantoms import create_2d_phantom, create_mri_phantom, save_image
from tests.utils.tiny_bundles import PREPROCESSING, build_case_transform, get_original_label

IMAGE, LABEL = create_mri_phantom()


def write_dataset(labels, stored_values):
    """Write a case that stores class index i as `stored_values[i]`, and a dataset.json with `labels`."""
    save_image("data/images/a.nii", IMAGE)
    save_image("data/labels/a.nii", np.array(stored_values, np.int16)[LABEL])
    Path("data/dataset.json").write_text(json.dumps({"labels": labels}), "utf-16")


@given(st.lists(st.integers(1, 600), min_size=3, max_size=3, unique=True), st.booleans())
def test_dataset_json_maps_values(foreground_values, is_decathlon_format):
    stored_values = [0, *foreground_values]
    labels = dict(zip(CARDIAC_CLASSES, stored_values, strict=True))
    if is_decathlon_format:
        labels = {value: name for name, value in labels.items()}
    write_dataset(labels, stored_values)

    assert np.array_equal(read_dataset_labels("data", CARDIAC_CLASSES), [LABEL])


def test_nnunet_ignore_label_maps_to_ignore_index_in_training():
    write_dataset({"background": 0, "RV": 1, "MLV": 2, "LVC": 3, "ignore": 4}, [0, 1, 4, 3])
    (case,) = load_split("data", False).select_cases("all")

    item = build_case_transform(Preprocessing(**PREPROCESSING["acdc"]), CARDIAC_CLASSES)(case)

    assert np.array_equal(get_original_label(item), np.where(LABEL == 2, IGNORE_INDEX, LABEL))


@pytest.mark.parametrize(
    ("labels", "expected_message"),
    [
        ({"background": 0, "atrium": 1, "myocardium": 2, "LV": 3}, "dataset.json: names 'atrium'"),
        ({"background": 0, "LV": 1, "myocardium": 2}, "a.nii: has label values outside the classes: 3"),
        ({"background": 0, "LV": 1, "RV": 1}, "gives the value 1 to both"),
        ({"background": 0, "whole": [1, 2]}, "overlapping regions"),
    ],
)
def test_invalid_dataset_json_is_rejected(labels, expected_message):
    write_dataset(labels, [0, 1, 2, 3])

    with pytest.raises(UserError, match=expected_message):
        read_dataset_labels("data", CARDIAC_CLASSES)


def test_cvat_labelmap_maps_colors():
    image, label = create_2d_phantom()
    save_image("data/JPEGImages/a.jpg", image)
    save_image("data/SegmentationClass/a.png", np.array([(0, 0, 0), (9, 200, 9)], np.uint8)[label])
    Path("data/labelmap.txt").write_text("# label:color_rgb:parts:actions\nbackground:0,0,0::\nscar:9,200,9::\n")

    assert np.array_equal(read_dataset_labels("data", ("background", "mole", "scar"), is_2d=True), [2 * label])
