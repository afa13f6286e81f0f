"""Cardiac function of cines and of pairs of files."""

import numpy as np
import pytest

from bundles.metrics.cardiac import compute_ejection_fraction, compute_pair_cardiac_function
from tests.utils.measurement_phantoms import (
    create_cine_mask,
    create_heart_mask,
    get_left_ventricle_row,
    measure_heart,
    measure_phase_pair,
)


@pytest.mark.parametrize(("volumes", "expected"), [((120, 48), 60), ((0, 0), 0), ((0, 5), 0)])
def test_ejection_fraction_matches_definition(volumes, expected):
    assert compute_ejection_fraction(*volumes) == pytest.approx(expected)


@pytest.mark.parametrize("slice_step", [1, -1], ids=["base_first", "apex_first"])
@pytest.mark.parametrize("scale", [1, 0.5, 0.1])
def test_complete_pair_of_any_size_has_unflagged_ejection_fraction(slice_step, scale):
    phases = measure_phase_pair(slice_step=slice_step, spacing=scale * np.array([2, 2, 10]))
    rows = compute_pair_cardiac_function(*phases, "")
    expected = 100 * (1 - np.sum(create_heart_mask(1) == 3) / np.sum(create_heart_mask(0) == 3))
    assert get_left_ventricle_row(rows)["value"] == pytest.approx(expected)
    assert not any(row["flag"] for row in rows)


def test_stroke_volumes_match_voxel_counts():
    rows = compute_pair_cardiac_function(*measure_phase_pair(), "")
    count_changes = np.bincount(create_heart_mask(0).ravel()) - np.bincount(create_heart_mask(1).ravel())
    actual = [row["value"] for row in rows if row["measure"] == "stroke volume"]
    assert actual == pytest.approx(0.04 * count_changes[[1, 3]])


def test_pair_without_shape_rows_states_both_assumptions():
    """Version 0.3.0 stored only volumes, which are strings where they were read from its table."""
    stored_phases = [
        [row | {"value": str(row["value"]), "note": ""} for row in rows if row["measure"] == "volume"]
        for rows in measure_phase_pair()
    ]
    row = get_left_ventricle_row(compute_pair_cardiac_function(*stored_phases, "With b as end-systole."))
    assert row["flag"] == ""
    assert row["note"].startswith("With b as end-systole. The two files are assumed to be end-diastole and")
    assert "assumed to cover the heart" in row["note"]


def test_whole_cycle_in_few_frames_is_flagged():
    cine = np.roll(create_cine_mask(5), 1, axis=-1)
    assert get_left_ventricle_row(measure_heart(cine))["flag"] == "few_frames"


def test_cine_of_two_frames_states_phase_assumption():
    row = get_left_ventricle_row(measure_heart(np.stack([create_heart_mask(0), create_heart_mask(1)], axis=-1)))
    assert row["flag"] == ""
    assert "two frames are assumed" in row["note"]
