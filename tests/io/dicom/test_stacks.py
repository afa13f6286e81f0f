"""Grouping of DICOM images into volumes."""

import logging

import numpy as np
import pytest

from tests.utils.dicom_files import (
    CORONAL,
    read_all_images,
    read_single_image,
    write_cine_slice,
    write_ct_study,
    write_stack,
)
from tests.utils.phantoms import create_ct_phantom

pytest.importorskip("pydicom", minversion="3")

CT_VOLUME, _ = create_ct_phantom()
CINE = np.random.default_rng(0).integers(0, 500, (20, 16, 5, 4)).astype(np.int16)


@pytest.mark.parametrize("slice_groups", [([0, 1, 2], [3, 4, 5]), ([0, 2, 4], [1, 3, 5]), ([0, 1, 2, 3], [3, 4, 5])])
def test_series_in_two_directories_is_one_volume(slice_groups):
    for directory_name, slice_indices in zip("ab", slice_groups, strict=True):
        write_stack(f"in/ct/{directory_name}", CT_VOLUME[..., slice_indices], 5 * np.array(slice_indices))
    images = read_all_images("in")
    assert list(images) == ["ct"]
    assert np.array_equal(images["ct"].array, CT_VOLUME)


def test_unrelated_series_with_same_uid_are_separate_volumes():
    write_stack("in/a", CT_VOLUME)
    write_stack("in/b", CT_VOLUME[..., :4] + 1)
    write_stack("in/c", CT_VOLUME, range(30, 60, 5), PatientID="other")
    assert {name: image.shape[2] for name, image in read_all_images("in").items()} == {"a": 6, "b": 4, "c": 6}


def test_non_volume_objects_are_skipped_with_log_message(caplog):
    skipped_names = write_ct_study("in", CT_VOLUME)
    with caplog.at_level(logging.INFO):
        assert list(read_all_images("in")) == ["ct"]
    assert [name for name in skipped_names if name not in caplog.text] == []


def test_skipped_file_log_omits_patient_identifiers(caplog):
    write_ct_study("in", CT_VOLUME)
    with caplog.at_level(logging.INFO):
        read_all_images("in")
    assert "Skipping" in caplog.text
    assert "SECRET" not in caplog.text


@pytest.mark.parametrize("enhanced", [False, True])
@pytest.mark.parametrize("layout", ["directory per slice", "one directory", "one series"])
def test_cine_stored_slice_by_slice_is_one_volume(layout, enhanced):
    for index in range(5):
        directory = f"in/heart/{index}" if layout == "directory per slice" else "in/heart"
        series_number = 1 if layout == "one series" else 9 - index
        write_cine_slice(directory, CINE[:, :, index], (0, 0, 8 * index), series_number, enhanced)
    write_cine_slice("in/long_axis", CINE[:, :, 0], (0, 0, 0), 20, ImageOrientationPatient=CORONAL)
    images = read_all_images("in")
    assert list(images) == ["heart"]
    assert np.array_equal(images["heart"].array, CINE)
    assert images["heart"].spacing == (2, 2, 8)


def test_repeated_breath_hold_supersedes_first_acquisition():
    first_acquisition = CINE.copy()
    first_acquisition[:, :, 2] = 0
    for index in range(5):
        write_cine_slice("in", first_acquisition[:, :, index], (0, 0, 8 * index), index)
    write_cine_slice("in", CINE[:, :, 2], (0, 0, 16), 5)
    assert np.array_equal(read_single_image("in").array, CINE)


def test_repeated_stack_is_separate_volume():
    for index in range(5):
        write_cine_slice("in", CINE[:, :, index], (0, 0, 8 * index), index)
        write_cine_slice("in", CINE[:, :, index] + 1, (0, 0, 8 * index), 10 + index)
    first, second = read_all_images("in").values()
    assert np.array_equal(first.array, CINE)
    assert np.array_equal(second.array, CINE + 1)


def test_magnitude_echoes_are_separate_volumes():
    for echo in (1, 2):
        for component, volume in (("M", CINE[..., echo]), ("P", CINE[..., 0])):
            tags = {"EchoTime": 2.4 * echo, "ImageType": ["ORIGINAL", "PRIMARY", component]}
            write_stack("in", volume, prefix=f"{component}{echo}.", modality="MR", **tags)
    images = read_all_images("in")
    assert list(images) == ["in_series1_echo1", "in_series1_echo2"]
    for echo, image in enumerate(images.values(), start=1):
        assert np.array_equal(image.array, CINE[..., echo])
