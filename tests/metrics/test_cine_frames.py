"""Corrupt frames of a cine, and 4D images that are no cine."""

import numpy as np
import pytest

from tests.utils.measurement_phantoms import EJECTION_FRACTION_KEY, create_cone_cine, get_outcome, measure_cone_cine


def measure_ejection_fraction(array, mask):
    return get_outcome(measure_cone_cine(array, mask)[EJECTION_FRACTION_KEY])


@pytest.mark.parametrize("frame_count", [6, 12, 30])
@pytest.mark.parametrize("corruption", ["none", "blank", "noisy", "blank_slice", "incomplete_mask"])
def test_bad_frame_is_excluded_from_ejection_fraction(corruption, frame_count):
    array, mask = create_cone_cine(frame_count)
    if corruption == "blank":
        array[..., 2] = mask[..., 2] = 0
    elif corruption == "noisy":
        array[..., 2] += np.random.default_rng(1).normal(0, 100, array.shape[:3])
        mask[:, :, :2, 2] = mask[:, :, :2, 2].clip(0, 1)
    elif corruption == "blank_slice":
        array[:, :, 0, 2] = mask[:, :, 0, 2] = 0
    elif corruption == "incomplete_mask":
        mask[:, :, :5, 2] = 0
    expected_flag = "" if corruption == "none" else "bad_frame"
    assert measure_ejection_fraction(array, mask) == (pytest.approx(40, abs=1), expected_flag)


def test_echoes_have_no_ejection_fraction():
    array, mask = create_cone_cine()
    assert measure_ejection_fraction(array[..., :1] * [1, 0.7, 0.5], mask[..., :3]) == (None, "not_a_cine")


def test_channels_have_no_ejection_fraction():
    array, mask = create_cone_cine()
    channels = np.stack([array[..., 0], 500 - array[..., 0]], axis=-1)
    assert measure_ejection_fraction(channels, mask[..., :2]) == (None, "not_a_cine")


def test_identical_frames_have_no_ejection_fraction():
    array, mask = create_cone_cine()
    assert measure_ejection_fraction(array[..., [0, 0, 0]], mask[..., [0, 0, 0]]) == (None, "implausible")


def test_cine_with_half_its_masks_empty_has_no_ejection_fraction():
    array, mask = create_cone_cine()
    assert measure_ejection_fraction(array, mask * (np.arange(12) < 6)) == (None, "bad_frame")


def test_blank_cine_has_no_ejection_fraction():
    array, mask = create_cone_cine()
    assert measure_ejection_fraction(array * 0, mask * 0) == (None, "not_found")
