"""Resampling of DICOM slices to a regular grid."""

import tempfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bundles.io.dicom.grid import compute_plane_affines
from bundles.io.image import LPS_TO_RAS
from bundles.metrics.measurements import measure_structures
from bundles.models.recipe import Preprocessing
from bundles.utils.errors import InputError
from tests.utils.dicom_files import read_single_image, write_cine_slice, write_stack
from tests.utils.ellipsoids import CENTER_MM, RADII_MM, write_ellipsoid_series
from tests.utils.phantoms import create_ct_phantom

pytest.importorskip("pydicom", minversion="3")

CT_VOLUME, _ = create_ct_phantom()
CINE = np.random.default_rng(0).integers(0, 500, (20, 16, 5, 4)).astype(np.int16)
PREPROCESSING = Preprocessing(modality="ct", window=(-125, 275), spacing=2.0)


def sample_slice_positions(seed, lower_spacing, upper_spacing):
    """Return shuffled positions in mm with two spacings, up to three missing slices and up to two duplicates."""
    rng = np.random.default_rng(seed)
    boundary = 40 + seed % 40
    lower_positions = np.arange(boundary, 0, -lower_spacing)[::-1]
    upper_positions = np.arange(boundary + upper_spacing, 120, upper_spacing)
    positions = np.r_[lower_positions, upper_positions]
    missing_indices = rng.choice(np.arange(2, len(positions) - 2, 3), seed % 4, replace=False)
    positions = np.delete(positions, missing_indices)
    return rng.permutation(np.r_[positions, rng.choice(positions, seed % 3)])


@given(
    st.integers(0, 2**32 - 1),
    st.floats(-25, 25),
    st.sampled_from([(2, 2), (3, 3), (2, 5), (4, 2.5)]),
    st.integers(1, 3),
)
def test_irregular_series_preserves_ellipsoid_geometry(seed, tilt_degrees, spacings, subdirectory_count):
    with tempfile.TemporaryDirectory() as directory:
        write_ellipsoid_series(directory, sample_slice_positions(seed, *spacings), tilt_degrees, subdirectory_count)
        image = read_single_image(directory)

    mask = (image.array > 0).view(np.uint8)
    measurement, *_ = measure_structures(mask, image, ["background", "cyst"], PREPROCESSING)
    centroid = LPS_TO_RAS @ image.affine @ [*np.argwhere(mask).mean(0), 1]
    assert measurement["value"] == pytest.approx(4 / 3 * np.pi * RADII_MM.prod() / 1000, rel=0.02)
    assert centroid[:3] == pytest.approx(CENTER_MM, abs=1)


def read_series_with_missing_slice():
    slice_indices = np.array([0, 1, 2, 4, 5])
    write_stack("in", CT_VOLUME[..., slice_indices], 5 * slice_indices)
    return read_single_image("in")


def test_missing_slice_is_interpolated():
    assert np.array_equal(read_series_with_missing_slice().array, CT_VOLUME)


def test_missing_slice_gives_quality_flag():
    (quality_flag,) = read_series_with_missing_slice().quality_flags
    assert quality_flag.flag == "gaps"
    assert "10.0 and 20.0 mm" in quality_flag.note


def test_wide_gap_is_rejected_with_its_position():
    write_stack("in", CT_VOLUME, [0, 5, 10, 15, 60, 65])
    with pytest.raises(InputError, match=r"gap of 45 mm between the slices at 15\.0 and 60\.0 mm"):
        read_single_image("in")


def test_label_of_acquired_slice_maps_to_nearest_planes():
    write_stack("in", np.zeros((8, 8, 8)), [0, 2, 4, 6, 8, 14, 20, 26])
    label_affine = np.diag([-2.0, -2, 1, 1])
    label_affine[2, 3] = 14
    plane_affines = compute_plane_affines(label_affine, read_single_image("in"))
    assert [affine[2, 3] for affine in plane_affines] == pytest.approx([12, 14, 16])


@pytest.mark.parametrize("shifted_index", [0, 2, 4])
def test_in_plane_shift_between_breath_holds_is_corrected(shifted_index):
    for index in range(5):
        shift = 3 if index == shifted_index else 0
        write_cine_slice("in", np.roll(CINE[:, :, index], -shift, 0), (2 * shift, 0, 8 * index + shift / 2), index)
    image = read_single_image("in")
    assert np.array_equal(image.array[3:], CINE[3:])
    np.testing.assert_allclose(image.affine, np.diag([-2, -2, 8, 1]), atol=1e-6)
