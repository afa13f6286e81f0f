"""Modality checks and the intensity range of MRI."""

import numpy as np
import pytest

from bundles import Segmenter, UserError
from bundles.transforms.modality import compute_mri_range
from bundles.utils.errors import InputError
from tests.utils.dicom_files import write_stack
from tests.utils.phantoms import AFFINE, create_ct_phantom
from tests.utils.volumes import create_tissue_texture

CT_VOLUME, CT_LABEL = create_ct_phantom()
PADDING_VALUES = [-2000, -1024, -32768]


@pytest.mark.parametrize(
    ("dicom_modality", "bundle_name", "expected_message"),
    [("CT", "acdc", "'ct'.*expected 'mri'"), ("MR", "synapse", "'mri'.*expected 'ct'")],
)
def test_segmenter_rejects_modality_mismatch(dicom_modality, bundle_name, expected_message, tiny_bundles):
    write_stack("in", CT_VOLUME, modality=dicom_modality)
    with pytest.raises(InputError, match=expected_message):
        Segmenter(tiny_bundles[bundle_name])("in")


@pytest.mark.parametrize("padding_value", PADDING_VALUES)
def test_ct_without_rescale_intercept_is_rejected(padding_value, tiny_bundles):
    stored_values = CT_VOLUME + 1024
    stored_values[:3] = padding_value
    with pytest.raises(UserError, match="intercept"):
        Segmenter(tiny_bundles["synapse"])(stored_values, AFFINE)


@pytest.mark.parametrize("padding_value", PADDING_VALUES)
def test_ct_with_padding_is_segmented(padding_value, tiny_bundles):
    volume = CT_VOLUME.copy()
    volume[:3] = padding_value
    assert np.array_equal(Segmenter(tiny_bundles["synapse"])(volume, AFFINE), CT_LABEL)


def test_mri_range_equals_percentiles():
    volume = create_tissue_texture((6, 100, 100))
    assert compute_mri_range(volume) == tuple(np.percentile(volume, np.array([0.5, 99.5])))


@pytest.mark.parametrize("area_fraction", [0.01, 0.03])
@pytest.mark.parametrize("intensity_ratio", [2, 5, 100])
def test_mri_range_ignores_high_intensity_artifact(area_fraction, intensity_ratio):
    volume = create_tissue_texture((6, 100, 100))
    expected = compute_mri_range(volume)
    artifact_size = round(100 * area_fraction**0.5)
    volume[:, :artifact_size, :artifact_size] = intensity_ratio * volume.max()
    assert compute_mri_range(volume) == pytest.approx(expected, abs=5)


def test_mri_range_includes_small_anatomy_in_noise():
    volume = np.random.default_rng(0).uniform(0, 20, (6, 100, 100))
    volume[:, :17, :17] = create_tissue_texture((6, 17, 17))
    assert compute_mri_range(volume)[1] > 300
