"""Tests for mapping the labels that a MONAI Label server with several bundles has stored."""

import json
from pathlib import Path

import numpy as np
import pytest

from bundles import UserError
from bundles.config.catalog import BUNDLES_DIR, copy_bundle, read_class_names
from bundles.data.case_discovery import find_cases
from bundles.data.monai_label import OtherTaskError
from bundles.models.recipe import Preprocessing
from tests.utils.dataset_layouts import create_placeholder_files
from tests.utils.phantoms import create_ct_phantom, save_image
from tests.utils.tiny_bundles import PREPROCESSING, build_case_transform, get_original_label

SERVED_BUNDLES = ("fif_unet_acdc", "fif_unet_synapse")
CARDIAC_CLASSES = read_class_names(BUNDLES_DIR / "fif_unet_acdc")
ABDOMINAL_CLASSES = read_class_names(BUNDLES_DIR / "fif_unet_synapse")
SERVER_CLASSES = (*CARDIAC_CLASSES[1:], *ABDOMINAL_CLASSES[1:])
LIVER_CLASS_INDEX = ABDOMINAL_CLASSES.index("liver")
LIVER_SERVER_VALUE = SERVER_CLASSES.index("liver") + 1


@pytest.fixture(scope="module")
def app_dir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("app")
    for name in SERVED_BUNDLES:
        copy_bundle(BUNDLES_DIR / name, directory / "model" / name, weights=False)
    return directory


@pytest.fixture(autouse=True)
def set_server_environment(app_dir, monkeypatch):
    monkeypatch.setenv("MONAI_LABEL_APP_DIR", str(app_dir))
    monkeypatch.setenv("MONAI_LABEL_APP_CONF", json.dumps({"models": ",".join(SERVED_BUNDLES)}))


def create_liver_label(value):
    return np.where(create_ct_phantom()[1] == LIVER_CLASS_INDEX, value, 0).astype(np.uint8)


def load_training_label(label, segment_names=()):
    """Store `label` in a datastore, and return the label that the CT bundle is trained on."""
    entry = {
        "image": save_image("studies/ct.nii.gz", create_ct_phantom()[0]),
        "label": save_image("studies/labels/final/ct.nii.gz", label),
    }
    label_info = [{"name": name, "idx": value} for value, name in enumerate(segment_names, start=1)]
    datastore = {"objects": {"ct": {"labels": {"final": {"info": {"label_info": label_info}}}}}}
    Path("studies/datastore_v2.json").write_text(json.dumps(datastore))
    load_case = build_case_transform(Preprocessing(**PREPROCESSING["synapse"]), ABDOMINAL_CLASSES)
    return get_original_label(load_case(entry))


def test_named_value_maps_to_bundle_class():
    actual = load_training_label(create_liver_label(LIVER_SERVER_VALUE), SERVER_CLASSES)
    assert np.array_equal(actual, create_liver_label(LIVER_CLASS_INDEX))


def test_ambiguous_unnamed_value_raises_error():
    with pytest.raises(UserError, match="submitted without class names"):
        load_training_label(create_liver_label(LIVER_SERVER_VALUE))


def test_label_of_other_bundle_raises_other_task_error():
    with pytest.raises(OtherTaskError, match="contains right ventricle"):
        load_training_label(create_liver_label(1), SERVER_CLASSES)


@pytest.mark.parametrize("offset", [0, len(CARDIAC_CLASSES) - 1])
def test_unnamed_values_use_only_valid_numbering(offset):
    label = create_ct_phantom()[1]
    shifted_label = np.where(label, label + offset, 0).astype(np.uint8)
    assert np.array_equal(load_training_label(shifted_label), label)


def test_datastore_lists_only_final_labels():
    create_placeholder_files("a.nii.gz", "b.nii.gz", "c.nii.gz", "labels/original/a.nii.gz", "labels/original/c.nii.gz")
    create_placeholder_files("labels/final/a.nii.gz", "labels/final/b.seg.nrrd")
    label_paths = {case.name: [label.path.parts[-2:] for label in case.labels] for case in find_cases("data", False)}

    assert label_paths == {"a": [("final", "a.nii.gz")], "b": [("final", "b.seg.nrrd")]}
