"""Detection of short-axis stacks that lack basal or apical slices."""

import nibabel as nib
import numpy as np
import pytest

from bundles.metrics.cardiac import compute_pair_cardiac_function, flag_truncated_pair
from tests.utils.measurement_phantoms import (
    create_cine_mask,
    create_cone_cine,
    create_heart_mask,
    get_left_ventricle_row,
    get_outcomes,
    measure_cone_cine,
    measure_heart,
    measure_phase_pair,
)

SLICE_ORDERS = pytest.mark.parametrize("slice_step", [1, -1], ids=["base_first", "apex_first"])


@SLICE_ORDERS
@pytest.mark.parametrize("slices", [np.s_[1:], np.s_[2:], np.s_[3:], np.s_[:5]])
def test_truncated_pair_has_no_function(slices, slice_step):
    rows = compute_pair_cardiac_function(*measure_phase_pair(slices, slice_step), "")
    assert get_outcomes(rows) == {(None, "cut_off")}


@SLICE_ORDERS
@pytest.mark.parametrize("slices", [np.s_[2:], np.s_[:5]])
def test_truncated_cine_has_no_values(slices, slice_step):
    cine = create_cine_mask(8)[:, :, slices][:, :, ::slice_step]
    assert get_outcomes(measure_heart(cine)) == {(None, "cut_off")}


@pytest.mark.parametrize(("slices", "expected_flag"), [(np.s_[2:3], "single_slice"), (np.s_[:3], "cut_off")])
def test_cine_of_few_slices_has_no_values(slices, expected_flag):
    array, mask = create_cone_cine()
    rows = measure_cone_cine(array[:, :, slices], mask[:, :, slices])
    assert get_outcomes(rows.values()) == {(None, expected_flag)}


def test_missing_apex_is_flagged_when_stack_starts_above_base():
    mask = np.pad(create_heart_mask(0)[:, :, :5], [(0, 0), (0, 0), (2, 0)])
    assert get_outcomes(measure_heart(mask)) == {(None, "cut_off")}


@pytest.mark.parametrize("phase", [0, 1])
def test_file_of_truncated_pair_has_only_volume_in_view(phase):
    rows = flag_truncated_pair(*measure_phase_pair(np.s_[1:]))[phase]
    expected_ml = 0.04 * np.sum(create_heart_mask(phase)[..., 1:] == 3)
    assert get_left_ventricle_row(rows, "volume")["value"] is None
    assert get_left_ventricle_row(rows, "volume in view")["value"] == pytest.approx(expected_ml)


def test_heart_in_end_slice_states_coverage_assumption():
    rows = measure_heart(create_heart_mask(0))
    assert "assumed to cover the heart" in get_left_ventricle_row(rows, "volume")["note"]


def test_heart_with_margin_has_no_note():
    rows = measure_heart(np.pad(create_heart_mask(0), 1))
    assert get_left_ventricle_row(rows, "volume")["note"] == ""


@pytest.mark.parametrize(("first_slice", "expected_flag"), [(0, ""), (2, "cut_off")])
def test_acdc_labels_are_flagged_only_without_base(first_slice, expected_flag, real_data_dir):
    phases = []
    for frame in ("04", "11"):
        label = nib.load(real_data_dir / f"acdc/training/patient090/patient090_frame{frame}_gt.nii.gz")
        phases.append(measure_heart(np.asarray(label.dataobj, np.uint8)[:, :, first_slice:], label.header.get_zooms()))
    assert get_left_ventricle_row(compute_pair_cardiac_function(*phases, ""))["flag"] == expected_flag
