"""`measure_masks`: the tables and the review page for masks from other tools."""

from pathlib import Path

import numpy as np
import pytest

from bundles import UserError
from bundles.apps.measure import measure_masks
from bundles.config.catalog import read_class_names
from tests.utils.output_directories import (
    HEART_AFFINE,
    read_cases,
    read_output_files,
    read_review_cases,
    read_table,
    run_segment,
    save_2d_inputs,
    save_heart_phase,
)
from tests.utils.phantoms import create_2d_phantom, create_ct_phantom, create_heart_label, save_image

VOXEL_ML = 0.02


def run_measure(bundle, images="in", masks="masks"):
    measure_masks(bundle, Path(images), Path(masks), Path("out"))


@pytest.mark.parametrize("layout", ["file", "directory", "structure_directory", "case_directory"])
def test_volumes_equal_voxel_counts_of_external_mask(layout, tiny_bundles):
    image, label = create_ct_phantom()
    save_image("in/ct.nii.gz", image)
    label[:, :, 3:] = 0  # unlike the network's mask
    if layout in ("file", "directory"):
        save_image("masks/ct.nii.gz", label)
    else:
        for class_index, name in list(enumerate(read_class_names(tiny_bundles["synapse"])))[1:]:
            save_image(f"masks/ct/{name.replace(' ', '_')}.nii.gz", np.uint8(label == class_index))
        save_image("masks/ct/femur_left.nii.gz", np.ones_like(label))
    masks = {"file": "masks/ct.nii.gz", "structure_directory": "masks/ct"}.get(layout, "masks")

    run_measure(tiny_bundles["synapse"], masks=masks)

    case = read_cases()["ct"]
    assert float(case["liver_volume_ml"]) == pytest.approx(np.sum(label == 5) * VOXEL_ML)
    assert (case["model"], case["confidence"]) == ("external", "")
    assert Path("out", read_review_cases()["ct"]["stackUrl"]).exists()


def test_external_phases_give_ejection_fraction(tiny_bundles):
    for name, radius in {"p1_frame01": 11, "p1_frame10": 8}.items():
        save_heart_phase(f"in/{name}.nii.gz", radius)
        save_image(f"masks/{name}_gt.nii.gz", create_heart_label(radius), HEART_AFFINE)

    run_measure(tiny_bundles["acdc"])

    expected = 100 * (1 - np.sum(create_heart_label(8) == 3) / np.sum(create_heart_label(11) == 3))
    [patient] = read_table("patients.csv")
    assert float(patient["left_ventricle_ejection_fraction_percent"]) == pytest.approx(expected, rel=1e-3)


def test_image_without_mask_is_reported_after_other_cases(tiny_bundles):
    save_2d_inputs("a", "b")
    save_image("masks/b_mask.png", create_2d_phantom(5)[1] * 255)

    with pytest.raises(UserError, match=r"a\.png: has no mask"):
        run_measure(tiny_bundles["busi"])

    assert [case["status"] for case in read_cases().values()] == ["refused", "segmented"]


def test_rerun_measures_edited_mask_without_writing_to_it(tiny_bundles):
    save_2d_inputs("a")
    save_image("masks/a_seg.png", create_2d_phantom()[1] * 255)
    run_measure(tiny_bundles["busi"])
    content = save_image("masks/a_seg.png", np.pad(np.full((4, 4), 255, np.uint8), 30)).read_bytes()

    run_measure(tiny_bundles["busi"])

    assert read_cases()["a"]["lesion_area_pixels"] == "16"
    assert [path.read_bytes() for path in Path("masks").iterdir()] == [content]


@pytest.mark.parametrize(
    ("masks", "expected_message"),
    [("masks", "is not replaced"), ("out/a_seg.png", "is not replaced"), ("out", "inside")],
)
def test_existing_masks_in_output_directory_are_preserved(masks, expected_message, tiny_bundles):
    save_2d_inputs("a")
    save_image("masks/a.png", create_2d_phantom(5)[1] * 255)
    run_segment(tiny_bundles["busi"])
    earlier_files = read_output_files()

    with pytest.raises(UserError, match=expected_message):
        run_measure(tiny_bundles["busi"], masks=masks)

    assert read_output_files() == earlier_files
