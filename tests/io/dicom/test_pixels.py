"""Decoding of DICOM pixel data: MONOCHROME1, padding and color."""

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom.uid import CTImageStorage, RLELossless

from tests.utils.dicom_files import (
    AXIAL,
    read_all_images,
    read_single_image,
    write_dicom_instance,
    write_stack,
    write_ultrasound,
)
from tests.utils.phantoms import write_enhanced_dicom

pytest.importorskip("pydicom", minversion="3")

HOUNSFIELD = np.random.default_rng(0).integers(-500, 500, (3, 8, 6)) * 2  # (slice, row, column)
COLOR_FILES = [
    *("SC_rgb_rle", "SC_rgb_rle_16bit", "SC_rgb_rle_32bit", "SC_rgb_rle_16bit_2frame", "SC_rgb_rle_32bit_2frame"),
    *("ExplVR_BigEnd", "SC_rgb_small_odd", "SC_ybr_full_422_uncompressed", "SC_rgb_jpeg_dcmtk", "examples_palette"),
]


def write_ct(stored_values, photometric="MONOCHROME2", bits=16, compressed=False, padding=(), **tags):
    """Write a series to `in`. `padding` holds PixelPaddingValue and, optionally, PixelPaddingRangeLimit."""
    geometry = {"ImageOrientationPatient": AXIAL, "PixelSpacing": [2, 2], "SeriesInstanceUID": "1.2.3.4"}
    tags = {"SOPClassUID": CTImageStorage, "Modality": "CT", **geometry, **tags}
    for index, pixels in enumerate(stored_values):
        path = write_dicom_instance(
            f"in/{index}", pixels, photometric, bits, ImagePositionPatient=[0, 0, 5 * index], **tags
        )
        dataset = pydicom.dcmread(path)
        for keyword, value in zip(("PixelPaddingValue", "PixelPaddingRangeLimit"), padding, strict=False):
            dataset.add_new(keyword, "SS" if value < 0 else "US", value)
        if compressed:
            dataset.compress(RLELossless)
        dataset.save_as(path)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("bits", [12, 16])
@pytest.mark.parametrize(("dtype", "intercept"), [(np.int16, 0), (np.uint16, -1024)])
def test_monochrome1_ct_has_its_hounsfield_units(dtype, intercept, bits, compressed):
    stored_values = ((HOUNSFIELD - intercept) // 2).astype(dtype)
    write_ct(stored_values, "MONOCHROME1", bits, compressed, RescaleSlope=2, RescaleIntercept=intercept)
    assert np.array_equal(read_single_image("in").array, HOUNSFIELD.T)


def test_monochrome1_enhanced_ct_has_its_hounsfield_units():
    dataset = pydicom.dcmread(write_enhanced_dicom("ct.dcm", HOUNSFIELD.T, intercepts=[-1024, -2000, -1100]))
    dataset.PhotometricInterpretation = "MONOCHROME1"
    dataset.save_as("ct.dcm")
    assert np.array_equal(read_single_image("ct.dcm").array, HOUNSFIELD.T)


@pytest.mark.parametrize("is_stored_inverted", [False, True])
def test_monochrome1_mr_has_a_dark_background(is_stored_inverted):
    magnitude = HOUNSFIELD.clip(0).astype(np.uint16)
    write_ct(4095 - magnitude if is_stored_inverted else magnitude, "MONOCHROME1", 12, Modality="MR")
    assert np.array_equal(read_single_image("in").array, magnitude.T)


def test_compressed_monochrome1_image_is_read_as_displayed():
    displayed = np.arange(256, dtype=np.uint8).reshape(16, 16)
    dataset = pydicom.dcmread(write_ultrasound("a.dcm", 255 - displayed, "MONOCHROME1"))
    dataset.compress(RLELossless)
    dataset.save_as("a.dcm")
    assert np.array_equal(read_single_image("a.dcm", is_2d=True).array[..., 0], displayed)


@pytest.mark.parametrize(
    ("dtype", "stored_padding", "padding"),
    [
        (np.uint16, 4095, [4095]),
        (np.uint16, 63536, [-2000]),
        (np.int16, 32767, [32767]),
        (np.uint16, 4050, [4000, 4095]),
        (np.int16, 4050, [4095, 4000]),
    ],
)
def test_ct_padding_becomes_air(dtype, stored_padding, padding):
    stored_values = (HOUNSFIELD + 1024).astype(dtype)
    stored_values[:, :2] = stored_padding
    write_ct(stored_values, padding=padding, RescaleSlope=1, RescaleIntercept=-1024)
    expected = HOUNSFIELD.copy()
    expected[:, :2] = -1000
    assert np.array_equal(read_single_image("in").array, expected.T)


def test_tissue_with_the_padding_value_is_kept():
    stored_values = np.full((3, 8, 6), 50, np.int16)
    stored_values[:, 0] = stored_values[:, 4, 3] = 0
    write_ct(stored_values, padding=[0])
    values = read_single_image("in").array.T
    assert (values[:, 0] == -1000).all()
    assert (values[:, 4, 3] == 0).all()


def write_padded_ultrasound(path):
    """Write an image whose first row is padding, and return its pixels."""
    pixels = np.full((8, 8), 100, np.uint8)
    pixels[0] = 255
    pixels[1] = 0
    dataset = pydicom.dcmread(write_ultrasound(path, pixels))
    dataset.add_new("PixelPaddingValue", "US", 255)
    dataset.save_as(path)
    return pixels


def test_padding_of_2d_image_is_black():
    write_padded_ultrasound("a.dcm")
    image = read_single_image("a.dcm", is_2d=True)
    assert image.array[:3, 0, 0].tolist() == [0, 0, 100]


def test_digest_of_2d_image_includes_padding():
    pixels = write_padded_ultrasound("a.dcm")
    image = read_single_image("a.dcm", is_2d=True)
    assert np.array_equal(image.digest_array[..., 0], pixels)


@pytest.mark.parametrize("options", [{"photometric": "MONOCHROME1"}, {"padding": [500, 2000]}])
def test_digest_is_computed_from_itk_values(options):
    write_ct(HOUNSFIELD.astype(np.int16), **options)
    itk_values = sitk.GetArrayFromImage(sitk.ReadImage([f"in/{index}" for index in range(3)])).T
    image = read_single_image("in")
    assert not np.array_equal(image.array, itk_values)
    assert np.array_equal(image.digest_array, itk_values)


@pytest.mark.parametrize("spacing", [0, -5])
def test_invalid_spacing_between_slices_is_ignored(spacing):
    write_stack("in", HOUNSFIELD.T, modality="MR", SpacingBetweenSlices=spacing)
    assert np.array_equal(read_single_image("in").array, HOUNSFIELD.T)


@pytest.mark.parametrize("name", COLOR_FILES)
def test_color_file_matches_pydicom(name):
    dataset = pydicom.dcmread(pydicom.data.get_testdata_file(f"{name}.dcm", download=False))
    dataset.pop("SequenceOfUltrasoundRegions", None)
    dataset.save_as("a.dcm")
    expected = dataset.pixel_array
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        expected = pydicom.pixels.apply_color_lut(expected, dataset)
    expected = expected / np.iinfo(expected.dtype).max * 255
    frames = [image.array for image in read_all_images("a.dcm", is_2d=True).values()]
    np.testing.assert_allclose(np.reshape(frames, expected.shape), expected, atol=1)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("planar_configuration", [0, 1])
@pytest.mark.parametrize(("photometric", "dtype"), [("RGB", np.uint8), ("RGB", np.uint16), ("YBR_FULL", np.uint8)])
def test_planar_configuration_matches_pydicom(photometric, dtype, planar_configuration, compressed):
    scale = np.iinfo(dtype).max // 255
    pixels = (np.random.default_rng(0).integers(90, 160, (32, 24, 3)) * scale).astype(dtype)
    dataset = pydicom.dcmread(write_ultrasound("a.dcm", pixels, photometric))
    expected = dataset.pixel_array // scale
    if compressed:
        dataset.compress(RLELossless, pixels)
    elif planar_configuration:
        dataset.PixelData = pixels.transpose(2, 0, 1).tobytes()
    dataset.PlanarConfiguration = planar_configuration
    dataset.save_as("a.dcm")
    np.testing.assert_allclose(read_single_image("a.dcm", is_2d=True).array.astype(int), expected, atol=2)
