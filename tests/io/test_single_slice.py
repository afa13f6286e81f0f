"""2D images in volume formats, compared with SimpleITK's pixel order."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from numpy.lib.recfunctions import unstructured_to_structured

from bundles.io.image import ImageSource
from bundles.io.labels import ClassMapping, read_label
from bundles.utils.errors import InputError
from tests.utils.dicom_files import read_all_images, read_single_image
from tests.utils.phantoms import save_image

COLOR = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
GRAY = COLOR[..., 0]


def write_with_itk(name, pixels, spacing=(1, 1), is_color=False):
    image = sitk.GetImageFromArray(pixels, isVector=is_color)
    image.SetSpacing((*spacing, 1)[: image.GetDimension()])
    sitk.WriteImage(image, name)
    return name


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.nrrd", "a.mha"])
@pytest.mark.parametrize("pixels", [GRAY, GRAY[None], GRAY.astype(np.float64)], ids=["2d", "one_slice", "float"])
def test_gray_image_has_itk_pixel_order(name, pixels):
    image = read_single_image(write_with_itk(name, pixels), is_2d=True)
    assert np.array_equal(image.array[..., 1], GRAY)


@pytest.mark.parametrize("name", ["a.nii.gz", "a.nrrd", "a.mha"])
def test_vector_image_is_read_as_color(name):
    assert np.array_equal(read_single_image(write_with_itk(name, COLOR, is_color=True), is_2d=True).array, COLOR)


def test_rgb_data_type_is_read_as_color():
    voxels = unstructured_to_structured(COLOR.swapaxes(0, 1), names=list("RGB"))
    nib.save(nib.Nifti1Image(voxels, np.eye(4)), "a.nii")
    assert np.array_equal(read_single_image("a.nii", is_2d=True).array, COLOR)


@pytest.mark.parametrize(("spacing", "expected"), [((0.1, 0.25), (0.25, 0.1)), ((1, 1), None)])
def test_pixel_spacing_is_height_then_width(spacing, expected):
    assert read_single_image(write_with_itk("a.nii", GRAY, spacing), is_2d=True).pixel_mm == expected


def test_directory_search_skips_volumes():
    save_image("in/a.nii.gz", GRAY[..., None])
    save_image("in/volume.nii.gz", np.zeros((6, 9, 3), np.int16))
    assert list(read_all_images("in", is_2d=True)) == ["a"]


def test_corrupt_file_is_reported():
    save_image("in/a.nii.gz", GRAY[..., None]).write_bytes(b"content")
    with pytest.raises(InputError, match="cannot be read as NIfTI"):
        read_all_images("in", is_2d=True)


@pytest.mark.parametrize("is_flipped", [False, True])
def test_label_is_aligned_by_its_affine(is_flipped):
    expected = (GRAY > 128).astype(np.uint8)
    label = nib.Nifti1Image(expected.T[..., None], np.eye(4))
    nib.save(label.slicer[::-1] if is_flipped else label, "label.nii")
    image = read_single_image(save_image("a.nii", GRAY.T, np.eye(4)), is_2d=True)

    actual = read_label([ImageSource(Path("label.nii"))], image, ClassMapping.from_class_count(2))

    assert np.array_equal(actual, expected)
