"""Volumes of organs, and the flags of those that are invalid."""

from dataclasses import replace

import pytest

from tests.utils.dicom_files import read_single_image, write_stack
from tests.utils.measurement_phantoms import (
    CT_SETTINGS,
    ORGAN_CLASSES,
    create_ct_image,
    create_head,
    create_trunk,
    create_trunk_with_head,
    get_outcome,
    measure_by_key,
    measure_cone_cine,
    measure_organs,
)


@pytest.mark.parametrize("trunk_slice_count", [21, 30, 100])
def test_liver_volume_excludes_head(trunk_slice_count):
    rows = measure_organs(*create_trunk_with_head(trunk_slice_count))
    assert get_outcome(rows["liver", "volume"]) == (pytest.approx(64), "stray")


def test_head_ct_has_no_liver():
    assert measure_organs(*create_head())["liver", "volume"]["flag"] == "not_found"


def test_liver_volume_excludes_distant_component():
    array, mask = create_trunk(80)
    mask[30:45, 35:45, 60:70] = 1
    assert measure_organs(array, mask)["liver", "volume"]["value"] == pytest.approx(64)


def test_oversized_organ_is_implausible():
    assert measure_organs(*create_trunk(), spacing_mm=20)["liver", "volume"]["flag"] == "implausible"


def test_anterior_spine_is_reported():
    array, mask = create_trunk()
    assert "front and back" in measure_organs(array[:, ::-1], mask[:, ::-1])["liver", "volume"]["note"]


def test_ct_is_reported_by_cardiac_mri_model():
    assert "Hounsfield" in measure_cone_cine(*create_trunk())["myocardium", "volume"]["note"]


def test_single_dicom_slice_has_no_volume():
    array, mask = create_trunk()
    image = read_single_image(write_stack("series", array[..., 11:14])[1])
    rows = measure_by_key(mask[..., 12:13], image, ORGAN_CLASSES, CT_SETTINGS)
    assert get_outcome(rows["liver", "volume"]) == (None, "single_slice")


def test_volume_without_spacing_is_voxel_count():
    array, mask = create_trunk()
    image = replace(create_ct_image(array), has_spacing=False)
    row = measure_by_key(mask, image, ORGAN_CLASSES, CT_SETTINGS)["liver", "volume"]
    assert (row["value"], row["unit"], row["voxel_size_x_mm"]) == (1000, "voxels", None)
