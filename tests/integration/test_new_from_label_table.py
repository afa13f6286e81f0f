"""Tests that `medseg new` takes class names from label tables."""

import json
from pathlib import Path

import pytest

from tests.utils.label_files import format_itk_snap_table, write_nifti_with_label_table
from tests.utils.phantoms import create_block_label, create_ct_phantom, save_image
from tests.utils.tiny_bundles import run_cli

NAMES = {1: "spleen", 2: "liver", 3: "kidney_left"}


@pytest.mark.parametrize("location", ["header", "directory"])
def test_new_bundle_takes_class_names_from_table(location, tiny_bundles):
    save_image("data/images/a.nii.gz", create_ct_phantom()[0])
    if location == "header":
        write_nifti_with_label_table("data/labels/a.nii.gz", create_block_label(4), NAMES | {4: "colon"})
    else:
        save_image("data/labels/a.nii.gz", create_block_label(4))
        Path("data/labels.txt").write_text(format_itk_snap_table(NAMES))

    assert run_cli("new", "organs", "--like", tiny_bundles["synapse"], "--dataset_dir", "data") == 0

    metadata = json.loads(Path("organs/configs/metadata.json").read_text())
    classes = metadata["network_data_format"]["outputs"]["pred"]["channel_def"]
    assert list(classes.values()) == ["background", *NAMES.values()]
