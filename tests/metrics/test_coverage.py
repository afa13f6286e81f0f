"""Detection of organs that extend beyond the field of view."""

import numpy as np
import pytest

from tests.utils.measurement_phantoms import GRID_X, GRID_Y, create_trunk, get_outcome, measure_organs


@pytest.mark.parametrize(("crop", "expected_ml"), [(np.s_[..., :19], 57.6), (np.s_[:55], 32), (np.s_[:, :42], 44.8)])
def test_truncated_organ_has_only_volume_in_view(crop, expected_ml):
    array, mask = create_trunk()
    rows = measure_organs(array[crop], mask[crop])
    assert get_outcome(rows["liver", "volume"]) == (None, "cut_off")
    assert rows["liver", "volume in view"]["value"] == pytest.approx(expected_ml)
    assert get_outcome(rows["spleen", "volume"]) == (pytest.approx(9.6), "")


def test_circular_fov_truncates_organ():
    array, mask = create_trunk()
    mask[60:75, 60:75, 10:20] = 1
    is_padding = np.hypot(GRID_X, GRID_Y) > 40
    array[is_padding] = -2000
    mask[is_padding] = 0
    assert measure_organs(array, mask)["liver", "volume"]["flag"] == "cut_off"
