"""Tests for aligning labels to the grid of their image."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from bundles import UserError
from bundles.io.image import ImageSource
from bundles.io.labels import read_label
from bundles.io.reader import read_image
from tests.utils.label_files import RAS_TO_LPS, read_volume_label, write_exif_image, write_seg_nrrd
from tests.utils.phantoms import AFFINE, create_2d_phantom, create_ct_phantom, save_image
from tests.utils.volumes import ORIENTATIONS

IMAGE, LABEL = create_ct_phantom()


def read_ct_label(path):
    return read_volume_label([path], save_image("image.nii", IMAGE), classes=9)


@pytest.mark.parametrize("orientation", ORIENTATIONS[::5])
def test_float_label_is_reoriented_to_image_axes(orientation):
    nib.save(nib.Nifti1Image(LABEL * np.float32(0.9999), AFFINE).as_reoriented(orientation), "label.nii")

    assert np.array_equal(read_ct_label("label.nii"), LABEL)


@pytest.mark.parametrize(
    ("file_name", "values", "affine"),
    [
        ("missing_slice.nii", LABEL[..., 1:], AFFINE),
        ("shifted.nii", LABEL, AFFINE + 4 * np.eye(4, k=3)),
        ("identity_affine.nii", LABEL, np.eye(4)),
    ],
)
def test_label_on_different_grid_is_rejected(file_name, values, affine):
    with pytest.raises(UserError, match=f"{file_name}: .*different grid"):
        read_ct_label(save_image(file_name, values, affine))


def test_label_cropped_to_foreground_is_padded():
    x_start, y_start, _ = np.argwhere(LABEL).min(0)
    x_stop, y_stop, _ = np.argwhere(LABEL).max(0) + 1
    nib.save(nib.Nifti1Image(LABEL, AFFINE).slicer[x_start:x_stop, y_start:y_stop], "a.nii")

    assert np.array_equal(read_ct_label("a.nii"), LABEL)


@pytest.mark.parametrize("shift_mm", [40, 400, -400])
def test_foreground_outside_image_is_rejected(shift_mm):
    path = write_seg_nrrd("a.seg.nrrd", [LABEL > 0], [("Segment_1", 1, 0)], AFFINE + shift_mm * np.eye(4, k=3))

    with pytest.raises(UserError, match="labeled voxels are outside that image"):
        read_ct_label(path)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("shape", [(40, 50), (48, 48)])
@pytest.mark.parametrize("file_name", ["a.seg.nrrd", "a.nii.gz"])
def test_slicer_label_follows_exif_orientation_of_image(orientation, shape, file_name):
    pixels, stored_label = create_2d_phantom(shape=shape)
    image = read_image(ImageSource(write_exif_image("photo.jpg", pixels, orientation, quality=98)), True)
    label_volume = stored_label.T[..., None]
    if file_name.endswith(".nrrd"):
        write_seg_nrrd(file_name, [label_volume], [("Segment_1", 1, 0)], RAS_TO_LPS)
    else:
        save_image(file_name, label_volume)

    mask = read_label([ImageSource(Path(file_name))], image, 2)

    assert np.array_equal(mask, image.array[..., 0] > 140)
