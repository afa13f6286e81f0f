"""Hounsfield units of organs, against SimpleITK's label statistics."""

from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

from bundles.io.image import create_volume
from tests.utils.measurement_phantoms import (
    CT_SETTINGS,
    ORGAN_CLASSES,
    create_head,
    create_trunk,
    create_trunk_with_head,
    get_outcome,
    measure_by_key,
    measure_organs,
)


def create_noisy_trunk():
    """Return a trunk whose noise extends beyond the model's window."""
    array, mask = create_trunk()
    noise = np.random.default_rng(0).normal(0, 150, array.shape)
    return (array + (mask > 0) * (noise + 30 * mask)).astype(np.int16), mask


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)])
def test_statistics_match_simpleitk(axes):
    array, mask = (volume.transpose(axes) for volume in create_noisy_trunk())
    image = create_volume(Path("ct"), array, np.diag([4, 4, 4, 1])[:, [*axes, 3]])
    statistics = sitk.LabelStatisticsImageFilter()
    statistics.Execute(sitk.GetImageFromArray(array), sitk.GetImageFromArray(mask))

    rows = measure_by_key(mask, image, ORGAN_CLASSES, CT_SETTINGS)

    for class_index, organ in enumerate(ORGAN_CLASSES[1:], start=1):
        assert rows[organ, "mean"]["value"] == pytest.approx(statistics.GetMean(class_index))
        assert rows[organ, "sd"]["value"] == pytest.approx(statistics.GetSigma(class_index))


def test_truncated_organ_has_flagged_mean():
    array, mask = (volume[..., :19] for volume in create_noisy_trunk())
    expected = (pytest.approx(array[mask == 1].mean()), "cut_off")
    assert get_outcome(measure_organs(array, mask)["liver", "mean"]) == expected


def test_mean_excludes_head():
    assert measure_organs(*create_trunk_with_head(30))["liver", "mean"]["value"] == 40


def test_absent_organ_has_no_mean():
    assert get_outcome(measure_organs(*create_head())["liver", "mean"]) == (None, "not_found")


def test_windowed_ct_has_no_mean():
    array, mask = create_noisy_trunk()
    assert get_outcome(measure_organs(array.clip(-125, 275), mask)["liver", "mean"]) == (None, "clipped")


def test_windowed_ct_has_mean_of_organ_within_window():
    array, mask = create_trunk()
    assert get_outcome(measure_organs(array.clip(-125, 275), mask)["liver", "mean"]) == (40, "")
