"""Tests for cases with several label files, and for files that are named after a structure."""

import numpy as np
import pytest

from bundles import UserError
from tests.utils.label_files import (
    ABDOMINAL_CLASSES,
    CARDIAC_CLASSES,
    read_2d_label,
    read_dataset_labels,
    read_volume_label,
)
from tests.utils.phantoms import create_2d_phantom, create_ct_phantom, create_mri_phantom, save_image

MRI_IMAGE, CARDIAC_LABEL = create_mri_phantom()
ORGAN_STEMS = ("aorta", "gall_bladder", "kidney_left", "kidney_right", "liver", "pancreas", "spleen", "stomach")


def read_cardiac_label(masks_by_file_name):
    paths = [save_image(file_name, mask.astype(np.uint8)) for file_name, mask in masks_by_file_name.items()]
    return read_volume_label(paths, save_image("image.nii", MRI_IMAGE), CARDIAC_CLASSES)


def test_multiple_label_files_are_merged():
    image, label = create_2d_phantom(shape=(40, 50))
    paths = [save_image("a.png", label * 255), save_image("b.png", label[::-1] > 0)]

    assert np.array_equal(read_2d_label(paths, save_image("image.png", image)), label | label[::-1])


def test_conflicting_label_files_are_rejected():
    conflicting_label = np.where(CARDIAC_LABEL == 1, 2, CARDIAC_LABEL)
    conflict_count = np.count_nonzero(CARDIAC_LABEL == 1)

    with pytest.raises(UserError, match=f"rater2.nii: .* than rater1.nii to {conflict_count} voxels"):
        read_cardiac_label({"rater1.nii": CARDIAC_LABEL, "rater2.nii": conflicting_label})


@pytest.mark.parametrize(
    ("image_stem", "label_stem_template"),
    [
        ("s01/ct", "s01/segmentations/{}"),
        ("images/a", "labels/a/{}"),
        ("images/a", "labels/a_{}"),
        ("imagesTr/a_0000", "labelsTr/a/{}_mask"),
        ("imagesTr/a_0000", "labelsTr/a_{}"),
    ],
)
def test_file_per_structure_is_mapped_by_name(image_stem, label_stem_template):
    image, label = create_ct_phantom()
    save_image(f"data/{image_stem}.nii.gz", image)
    masks = {stem: label == class_index for class_index, stem in enumerate(ORGAN_STEMS, start=1)}
    masks["rib_1"] = label == 0
    for stem, mask in masks.items():
        save_image(f"data/{label_stem_template.format(stem)}.nii.gz", mask.astype(np.uint8))

    assert np.array_equal(read_dataset_labels("data", ABDOMINAL_CLASSES), [label])


def test_single_binary_file_is_mapped_by_name():
    mask = CARDIAC_LABEL == 3

    assert np.array_equal(read_cardiac_label({"left_ventricle.nii": mask}), 3 * mask)


def test_files_with_unknown_structure_names_are_rejected():
    with pytest.raises(UserError, match="names 'links', 'rechts'"):
        read_cardiac_label({"links.nii": CARDIAC_LABEL == 3, "rechts.nii": CARDIAC_LABEL == 1})
