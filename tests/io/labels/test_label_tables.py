"""Tests for the label tables of NIfTI header extensions, ITK-SNAP and 3D Slicer."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from bundles.data.case_discovery import find_cases
from bundles.data.external_masks import ExternalMasks
from bundles.io.labels import ClassMapping
from bundles.io.reader import read_image
from bundles.utils.errors import InputError
from tests.utils.label_files import format_itk_snap_table, read_dataset_labels, write_nifti_with_label_table
from tests.utils.phantoms import create_block_label, create_ct_phantom, save_image

CLASSES = ("background", "liver", "left kidney", "spleen")
NAMES = {1: "spleen", 2: "liver", 3: "kidney_left"}
LABEL = create_block_label(4)
EXPECTED_LABEL = np.array([0, 3, 1, 2], np.uint8)[LABEL]


def format_slicer_table(names):
    return "0 Background 0 0 0 0\n" + "".join(f"{value} {name} 128 174 128 255\n" for value, name in names.items())


def format_slicer_csv(names):
    rows = "".join(f'{value},"{name}",1,2,3,255\n' for value, name in names.items())
    return '"LabelValue","Name","Color_R","Color_G","Color_B","Color_A"\n' + rows


def read_labels(classes=CLASSES):
    return read_dataset_labels("data", classes)


@pytest.fixture(autouse=True)
def write_dataset(use_temporary_directory):
    save_image("data/images/a.nii.gz", create_ct_phantom()[0])
    save_image("data/labels/a.nii.gz", LABEL)


@pytest.mark.parametrize("image_class", [nib.Nifti1Image, nib.Nifti2Image])
def test_header_table_maps_values(image_class):
    write_nifti_with_label_table("data/labels/a.nii.gz", LABEL, NAMES, image_class)
    assert np.array_equal(read_labels()[0], EXPECTED_LABEL)


def test_other_structures_of_complete_table_are_background():
    write_nifti_with_label_table(
        "data/labels/a.nii.gz", create_block_label(9), NAMES | {value: f"rib_left_{value}" for value in range(4, 118)}
    )
    assert np.array_equal(read_labels()[0], np.array([0, 3, 1, 2, 0, 0, 0, 0, 0])[create_block_label(9)])


def test_unknown_name_is_accepted_if_its_value_is_absent():
    write_nifti_with_label_table("data/labels/a.nii.gz", LABEL, NAMES | {4: "colon"})
    assert np.array_equal(read_labels((*CLASSES, "aorta"))[0], EXPECTED_LABEL)


def test_unknown_name_is_rejected_if_its_value_is_present():
    write_nifti_with_label_table("data/labels/a.nii.gz", LABEL, {1: "liver", 2: "kidney_left", 3: "Milz"})
    with pytest.raises(InputError, match="names 'Milz'"):
        read_labels()


def test_table_is_ignored_for_unnamed_classes():
    write_nifti_with_label_table("data/labels/a.nii.gz", LABEL, NAMES)
    assert np.array_equal(read_labels(ClassMapping.from_class_count(4).classes)[0], LABEL)


def test_header_table_that_contradicts_dataset_json_is_rejected():
    write_nifti_with_label_table("data/labels/a.nii.gz", LABEL, NAMES)
    Path("data/dataset.json").write_text(json.dumps({"labels": dict(enumerate(CLASSES))}))
    with pytest.raises(InputError, match=r"value 1 'spleen', but .*dataset\.json names it 'liver'"):
        read_labels()


@pytest.mark.parametrize(
    ("path", "format_table"),
    [
        ("labels.txt", format_itk_snap_table),
        ("labels/organs.label", format_itk_snap_table),
        ("Segmentation-label_ColorTable.ctbl", format_slicer_table),
        ("labels/colors.txt", format_slicer_table),
        ("colors.csv", format_slicer_csv),
    ],
)
def test_table_file_maps_values(path, format_table):
    Path("data", path).write_text(format_table(NAMES))
    assert np.array_equal(read_labels()[0], EXPECTED_LABEL)


@pytest.mark.parametrize("content", ["1 spleen 10 20 100 120\n", "Terms of use\n", "", format_itk_snap_table({})])
def test_text_file_without_named_values_is_ignored(content):
    Path("data/labels.txt").write_text(content)
    assert np.array_equal(read_labels()[0], LABEL)


def test_sidecar_table_applies_to_its_label_only():
    save_image("data/images/b.nii.gz", create_ct_phantom()[0])
    save_image("data/labels/b.nii.gz", EXPECTED_LABEL)
    Path("data/labels/a_ColorTable.ctbl").write_text(format_slicer_table(NAMES))
    Path("data/labels/b_ColorTable.ctbl").write_text(format_slicer_table({1: "liver", 2: "left_kidney", 3: "spleen"}))
    assert np.array_equal(read_labels(), [EXPECTED_LABEL, EXPECTED_LABEL])


def test_different_tables_in_one_directory_are_rejected():
    Path("data/new.txt").write_text(format_itk_snap_table(NAMES))
    Path("data/old.txt").write_text(format_itk_snap_table({1: "liver"}))
    with pytest.raises(InputError, match=r"new\.txt: and old\.txt are different label tables"):
        read_labels()


@pytest.mark.parametrize("location", ["header", "directory"])
def test_table_of_external_mask_overrides_dataset_json(location):
    Path("data/dataset.json").write_text(json.dumps({"labels": dict(enumerate(CLASSES))}))
    write_nifti_with_label_table("output/a.nii.gz", LABEL, NAMES if location == "header" else {})
    if location == "directory":
        Path("output/labels.txt").write_text(format_itk_snap_table(NAMES))
    (case,) = find_cases("data", False)
    class_mapping = ClassMapping(CLASSES, label_metadata=case.label_metadata)
    mask = ExternalMasks(Path("output"), [case], False).read_mask(case, read_image(case.image, False), class_mapping)
    assert np.array_equal(mask, EXPECTED_LABEL)
