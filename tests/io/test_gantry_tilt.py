"""Masks of series with gantry tilt."""

from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

from bundles.io.image import ImageSource
from bundles.io.labels import read_label
from bundles.io.mask_writer import read_unmodified_mask, write_mask
from bundles.metrics.measurements import measure_structures
from bundles.models.recipe import Preprocessing
from tests.utils.dicom_files import read_single_image
from tests.utils.ellipsoids import CENTER_MM, RADII_MM, write_ellipsoid_series

pytest.importorskip("pydicom", minversion="3")

PREPROCESSING = Preprocessing(modality="ct", window=(-125, 275), spacing=2.0)
CLASSES = ["background", "cyst"]
MASK_PATH = Path("a_seg.nii.gz")


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tilted")
    write_ellipsoid_series(directory, range(0, 125, 5), tilt_degrees=15)
    return read_single_image(directory)


@pytest.fixture
def mask(image):
    """The mask of `image`, which is also written to `MASK_PATH`."""
    foreground = (image.array > 0).view(np.uint8)
    write_mask(MASK_PATH, foreground, image, 2, "test")
    return foreground


@pytest.mark.parametrize("file_name", ["a_seg.nii.gz", "a_seg.nrrd"])
@pytest.mark.parametrize("tilt_degrees", [-20, 12])
def test_tilted_mask_has_correct_physical_position_in_simpleitk(file_name, tilt_degrees):
    write_ellipsoid_series("in", [*range(0, 60, 3), *range(60, 125, 6)], tilt_degrees)
    image = read_single_image("in")

    write_mask(MASK_PATH, (image.array > 0).view(np.uint8), image, 2, "test")

    itk_mask = sitk.ReadImage(file_name)
    voxel_indices = np.argwhere(sitk.GetArrayFromImage(itk_mask).T)[::7]
    points = np.array([itk_mask.TransformIndexToPhysicalPoint(index) for index in voxel_indices.tolist()])
    assert np.linalg.norm((points - CENTER_MM) / RADII_MM, axis=1).max() < 1.05
    assert points.mean(0) == pytest.approx(CENTER_MM, abs=1)


def test_shear_corrected_mask_has_same_measurements(image, mask):
    _, stored_mask = read_unmodified_mask(MASK_PATH, 2)
    expected = measure_structures(mask, image, CLASSES, PREPROCESSING)
    assert measure_structures(stored_mask, image, CLASSES, PREPROCESSING) == expected


def test_read_label_restores_shear(image, mask):
    assert np.array_equal(read_label([ImageSource(MASK_PATH)], image, 2), mask)


def test_unmodified_nrrd_mask_is_overwritten(image, mask):
    write_mask(MASK_PATH, 1 - mask, image, 2, "test")
    assert np.array_equal(read_single_image("a_seg.nrrd").array, 1 - mask)


def test_modified_nrrd_mask_is_preserved(image, mask):
    sitk.WriteImage(sitk.ReadImage("a_seg.nrrd") * 2, "a_seg.nrrd")
    write_mask(MASK_PATH, mask, image, 2, "test")
    assert np.array_equal(read_single_image("a_seg.nrrd").array, mask * 2)
