"""Contrast phases, overlapping acquisitions and repeated slices in DICOM series."""

import shutil
import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.utils.dicom_files import read_all_images, read_single_image, write_cine_slice, write_slice, write_stack

pytest.importorskip("pydicom", minversion="3")

VOLUME = np.random.default_rng(0).integers(0, 500, (6, 4, 8)).astype(np.int16)
PHASE_TAGS = {
    "acquisition_number": lambda phase, index: {"AcquisitionNumber": phase + 1},
    "time_per_phase": lambda phase, index: {"AcquisitionNumber": 1, "AcquisitionTime": f"10000{phase}"},
    "time_per_slice": lambda phase, index: {"AcquisitionTime": f"1000{8 * phase + index:02}.5"},
    "date_time": lambda phase, index: {"AcquisitionDateTime": f"20000101100{phase}0{index}"},
    "instance_order": lambda phase, index: {"InstanceNumber": 8 * phase + index},
    "reversed_instance_order": lambda phase, index: {"InstanceNumber": 15 - index if phase else index},
    "restarted_instance_order": lambda phase, index: {"InstanceNumber": index},
}


def write_phases(directory, offset, get_tags, **tags):
    for phase, index in np.ndindex(2, 8):
        position = (0, 0, 5 * index + offset * phase)
        pixels = VOLUME[..., index] + phase
        write_slice(f"{directory}/{phase}.{index}", pixels, position, **get_tags(phase, index), **tags)


@pytest.mark.parametrize("modality", ["CT", "MR"])
@pytest.mark.parametrize("tag_scheme", PHASE_TAGS)
def test_phases_offset_by_half_a_slice_are_separate_volumes(tag_scheme, modality):
    write_phases("in", 2.5, PHASE_TAGS[tag_scheme], modality=modality)
    volumes = read_all_images("in")
    assert list(volumes) == ["in_series1_acquisition1", "in_series1_acquisition2"]
    for phase, image in enumerate(volumes.values()):
        assert np.array_equal(image.array, VOLUME + phase)
        assert image.spacing == (2, 2, 5)


@settings(max_examples=12)
@given(
    st.integers(-120, 120).filter(bool),
    st.sampled_from(["acquisition_number", "time_per_slice", "instance_order"]),
)
def test_phases_are_never_mixed_at_any_offset(offset_tenths, tag_scheme):
    with tempfile.TemporaryDirectory() as directory:
        write_phases(directory, offset_tenths / 10, PHASE_TAGS[tag_scheme])
        first, second = read_all_images(directory).values()
    assert np.array_equal(first.array, VOLUME)
    assert np.array_equal(second.array, VOLUME + 1)


@pytest.mark.parametrize(
    ("modality", "tag_scheme"),
    [("MR", "acquisition_number"), ("MR", "date_time"), ("MR", "instance_order"), ("CT", "instance_order")],
)
def test_interleaved_acquisition_is_one_volume(modality, tag_scheme):
    write_phases("in", 2.5, PHASE_TAGS[tag_scheme], modality=modality, SliceThickness=2.5)
    image = read_single_image("in")
    assert np.array_equal(image.array[..., ::2], VOLUME)
    assert np.array_equal(image.array[..., 1::2], VOLUME + 1)
    assert not image.quality_flags


@pytest.mark.parametrize("tag_scheme", ["acquisition_number", "instance_order"])
def test_partly_overlapping_acquisition_is_dropped_with_quality_flag(tag_scheme):
    write_phases("in", 27.5, PHASE_TAGS[tag_scheme])
    image = read_single_image("in")
    assert np.array_equal(image.array[..., :8], VOLUME)
    assert "Dropped 2 of the images" in dict(image.quality_flags)["dropped_slices"]


def test_second_image_at_one_position_gives_quality_flag():
    write_stack("in", VOLUME)
    write_slice("in/repeat", VOLUME[..., 2] + 1, (0, 0, 10))
    assert "Dropped 1 of the images" in dict(read_single_image("in").quality_flags)["dropped_slices"]


def test_exact_copy_of_a_slice_gives_no_quality_flag():
    shutil.copy(write_stack("in", VOLUME)[2], "in/copy")
    assert not read_single_image("in").quality_flags


@pytest.mark.parametrize("has_one_series", [False, True])
def test_repeated_cine_slice_gives_quality_flag(has_one_series):
    for index in range(5):
        write_cine_slice("in", VOLUME, (0, 0, 8 * index), 1 if has_one_series else index)
    write_cine_slice("in", VOLUME + 1, (0, 0, 16.01), 1 if has_one_series else 5, InstanceNumber=99)
    image = read_single_image("in")
    assert np.array_equal(image.array[:, :, 2], VOLUME + 1)
    assert "Dropped 8 of the images" in dict(image.quality_flags)["dropped_slices"]


@pytest.mark.parametrize("offset", [0, 1.7])
def test_longer_of_overlapping_acquisitions_is_kept(offset):
    write_stack("in", np.full((8, 8, 8), 10), AcquisitionNumber=1)
    write_stack("in", np.full((8, 8, 6), 20), np.arange(25, 55, 5) + offset, prefix="b", AcquisitionNumber=2)
    values = read_single_image("in").array[0, 0].tolist()
    assert len(values) == 11
    assert values[:8] == [10] * 8
    assert values[-2:] == [20, 20]
