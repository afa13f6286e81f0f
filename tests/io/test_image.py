"""Stability of image digests across releases."""

import numpy as np
import pytest

from bundles.data.case import Case
from bundles.data.fingerprints import compute_fingerprints
from bundles.io.image import ImageSource
from tests.utils.dicom_files import create_ultrasound_region, read_single_image, write_slice, write_ultrasound
from tests.utils.phantoms import save_image
from tests.utils.raster_files import (
    GRAY_PATTERN,
    RGB_PATTERN,
    convert_to_12_bits,
    write_overshooting_float_tiff,
    write_rgb_with_itk,
    write_white_is_zero_tiff,
)


def write_12_bit_color_png():
    return write_rgb_with_itk("a.png", convert_to_12_bits(RGB_PATTERN))


def write_inverted_tiff():
    return write_white_is_zero_tiff(4095 - convert_to_12_bits(GRAY_PATTERN))


def write_inverted_ultrasound():
    return write_ultrasound("a.dcm", convert_to_12_bits(GRAY_PATTERN), "MONOCHROME1")


def write_ultrasound_with_region():
    region = create_ultrasound_region((4, 20), (4, 20))
    return write_ultrasound("a.dcm", GRAY_PATTERN, SequenceOfUltrasoundRegions=[region])


def write_oblique_series():
    orientation = [0.8, 0.6, 0, -0.48, 0.64, 0.6]
    normal = np.array([0.36, -0.48, 0.8])
    for index in range(4):
        position = [10.1, -20.3, 7.7] + 3.3 * index * normal
        pixels = RGB_PATTERN[..., index % 3] + np.int16(index)
        write_slice(f"in/{index}", pixels, position, ImageOrientationPatient=orientation)
    return "in"


def write_isotropic_volume():
    return save_image("a.nii", np.arange(20 * 20 * 30, dtype=np.int16).reshape(20, 20, 30) * 7 % 251, np.eye(4))


# Version 0.2.1 stored the fingerprint in models, and the digest in the provenance tags of masks.
@pytest.mark.parametrize(
    ("write_image", "modality", "expected_fingerprint", "expected_digest"),
    [
        (write_12_bit_color_png, "picture", "7f102abefbbc", "36283e9b050a"),
        (write_overshooting_float_tiff, "picture", "e173d068cc8b", "4bb757c21d50"),
        (write_inverted_tiff, "picture", "986d8d2f460f", "fc78b72c0262"),
        (write_inverted_ultrasound, "picture", "717cf0bab105", "ff29c3a80208"),
        (write_ultrasound_with_region, "picture", "02805f2752cb", "f141002c06af"),
        (write_oblique_series, "ct", "883fcad93d02", "0528b186fa6a"),
        (write_isotropic_volume, "mri", "90762d927ce0", "688c8eaf29eb"),
    ],
)
def test_digests_match_version_0_2_1(write_image, modality, expected_fingerprint, expected_digest):
    image = read_single_image(write_image(), is_2d=modality == "picture")
    case = Case("a", ImageSource(image.path), (), "a")
    assert list(compute_fingerprints(case, image, modality)) == [expected_fingerprint]
    assert image.digest == expected_digest
