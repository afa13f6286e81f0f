"""The tables and previews of `segment` and `evaluate`, for shapes of known size."""

import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageColor

from bundles.io.writers.colors import get_class_color
from bundles.visualize.overlay import PANEL_SIZE
from tests.utils.phantoms import (
    create_2d_phantom,
    create_ct_phantom,
    create_fundus_phantom,
    create_heart_label,
    save_image,
)
from tests.utils.tiny_bundles import run_cli


def read_table(name):
    with Path("out", name).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def segment_case(bundle, path, *options):
    """Run `segment` on one image, and return its row of `cases.csv`."""
    assert run_cli("segment", bundle, path, "--output_dir", "out", *options) == 0
    (row,) = read_table("cases.csv")
    return row


def test_segment_measures_organ_without_preview(tiny_bundles):
    array = np.pad(create_ct_phantom()[0], 1, constant_values=-1000)
    row = segment_case(tiny_bundles["synapse"], save_image("ct.nii", array), "--previews", False)
    assert float(row["gallbladder_volume_ml"]) == pytest.approx(1.8 * 1.2 * 3.0)
    assert float(row["gallbladder_mean_hu"]) == -25
    assert [float(row[f"voxel_size_{axis}_mm"]) for axis in "xyz"] == [2, 2, 5]
    assert not Path("out/ct_preview.png").exists()


def test_segment_measures_lesion(tiny_bundles):
    row = segment_case(tiny_bundles["busi"], save_image("lesion.png", create_2d_phantom()[0]))
    assert int(row["lesion_area_pixels"]) == 21 * 16
    assert float(row["lesion_max_diameter_pixels"]) == np.hypot(20, 15)
    assert (row["lesion_count"], row["lesion_max_diameter_mm"]) == ("1", "")


def test_segment_measures_vessel_density(tiny_bundles):
    array, label = create_fundus_phantom(300, (400, 600))
    row = segment_case(tiny_bundles["stare"], save_image("fundus.png", array))
    assert float(row["vessel_density_percent"]) == pytest.approx(100 * label.sum() / (np.pi * 150**2), rel=0.05)


def test_segment_measures_cardiac_function(tiny_bundles):
    label = np.zeros((40, 40, 5, 4), np.uint8)
    for frame_index, (left_width, right_width) in enumerate([(8, 9), (10, 10), (4, 5), (6, 7)]):
        label[:10, :right_width, :, frame_index] = 1
        label[12:16, :10, :, frame_index] = 2
        label[20:30, :left_width, :, frame_index] = 3
    label = np.pad(label, [(1, 1)] * 3 + [(0, 0)])

    segment_case(tiny_bundles["acdc"], save_image("cine.nii", label * np.int16(100)))

    values = {(row["structure"], row["measure"], row["frame"]): row["value"] for row in read_table("measurements.csv")}
    expected = {
        ("left ventricle", "volume", "4"): 6,
        ("left ventricle", "end-diastolic volume", "2"): 10,
        ("left ventricle", "end-systolic volume", "3"): 4,
        ("left ventricle", "stroke volume", ""): 6,
        ("left ventricle", "ejection fraction", ""): 60,
        ("right ventricle", "ejection fraction", ""): 50,
        ("myocardium", "mass", "2"): 4.2,
    }
    assert {key: float(values[key]) for key in expected} == pytest.approx(expected)
    assert [row["myocardium_mass_g"] for row in read_table("patients.csv")] == ["4.2"]


def test_evaluate_writes_cardiac_function(tiny_bundles):
    for phase, label_radius, image_radius in [("ED", 11, 11), ("ES", 8, 6)]:
        save_image(f"data/images/heart_{phase}.nii", create_heart_label(image_radius) * 60)
        save_image(f"data/labels/heart_{phase}.nii", create_heart_label(label_radius))

    assert run_cli("evaluate", tiny_bundles["acdc"], "data", "--split", "all", "--output_dir", "out") == 0

    (row,) = read_table("cardiac_function.csv")
    for prefix, radius in [("true", 8), ("predicted", 6)]:
        expected = 100 * (1 - np.sum(create_heart_label(radius) == 3) / np.sum(create_heart_label(11) == 3))
        assert float(row[f"{prefix}_left_ventricle_ejection_fraction_percent"]) == pytest.approx(expected, abs=0.01)


def test_preview_is_radiological_at_true_scale(tiny_bundles):
    array = np.full((40, 20, 4), -1000, np.int16)
    array[:10, 15:] = 275  # 20 x 20 mm, left anterior

    segment_case(tiny_bundles["synapse"], save_image("ct.nii", array, np.diag([2, 4, 5, 1])))

    axial_panel = np.array(Image.open("out/ct_preview.png").convert("RGB"))[:, :PANEL_SIZE]
    rows, columns = np.nonzero((axial_panel == ImageColor.getrgb(get_class_color(8))).all(-1))
    assert (rows.max(), columns.min()) == pytest.approx((PANEL_SIZE / 4, PANEL_SIZE * 3 / 4), abs=20)
