"""Detection of cines that lack end-diastole or end-systole."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bundles.metrics.cardiac_cycle import find_partial_cycle
from tests.utils.measurement_phantoms import (
    compute_contractions,
    create_cine_mask,
    get_left_ventricle_row,
    get_outcome,
    measure_heart,
)


@pytest.mark.parametrize(
    "frames",
    [np.s_[:5], np.s_[1:5], np.s_[3:], np.s_[3:11], np.s_[8:], np.s_[4:10]],
    ids=["early_systole", "mid_systole", "late_start", "late_start_early_end", "diastole", "around_end_systole"],
)
def test_partial_cycle_has_no_ejection_fraction(frames):
    rows = measure_heart(create_cine_mask(20)[..., frames])
    assert get_outcome(get_left_ventricle_row(rows)) == (None, "partial_cycle")


@given(frame_count=st.integers(12, 50), shift=st.integers(0, 49))
def test_whole_cycle_passes_from_any_starting_phase(frame_count, shift):
    assert find_partial_cycle(np.roll(150 - 90 * compute_contractions(frame_count), shift)) is None


@given(frame_count=st.integers(20, 50), covered_fraction=st.floats(0.5, 1))
def test_prospectively_gated_cine_passes(frame_count, covered_fraction):
    volumes = 150 - 90 * compute_contractions(frame_count)
    assert find_partial_cycle(volumes[: round(covered_fraction * frame_count)]) is None
