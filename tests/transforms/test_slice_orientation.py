"""Selection of the slice axis and the in-plane orientation."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

from bundles.io.image import create_volume
from bundles.io.nifti import read_nifti
from bundles.transforms.slice_orientation import SliceOrientation
from tests.utils.phantoms import AFFINE, create_ct_phantom
from tests.utils.volumes import ORIENTATIONS, create_rotated_affine, create_tissue_texture

VOLUME, _ = create_ct_phantom()


def extract_slices(affine, orientation, modality):
    nib.save(nib.Nifti1Image(VOLUME, affine).as_reoriented(orientation), "image.nii")
    image = read_nifti(Path("image.nii"))
    return SliceOrientation.from_image(image, modality).view_slices(image.array)


def test_ct_slices_are_identical_in_all_48_orientations():
    # VOLUME is RAS. The slices start inferior, with anterior at the top and the patient's left on the right.
    expected = VOLUME[::-1, ::-1].T
    for orientation in ORIENTATIONS:
        assert np.array_equal(extract_slices(AFFINE, orientation, "ct")[0], expected)


@pytest.mark.parametrize("orientation", ORIENTATIONS[::7])
def test_oblique_mri_is_sliced_along_acquisition_axis(orientation):
    affine = create_rotated_affine([70, 0, 20]) @ AFFINE
    assert extract_slices(affine, orientation, "mri").shape[:2] == (1, 6)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("spline_order", [1, 3])
def test_isotropically_resampled_mri_is_sliced_along_acquisition_axis(axis, spline_order):
    upsampled_volume = ndimage.zoom(create_tissue_texture((9, 40, 48)), (7, 1, 1), order=spline_order)
    image = create_volume(Path("a"), np.moveaxis(upsampled_volume, 0, axis), np.diag([1.5, 1.5, 1.5, 1]))
    assert SliceOrientation.from_image(image, "mri").axes[0] == axis
