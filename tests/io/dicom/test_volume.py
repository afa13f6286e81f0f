"""Reading of enhanced multi-frame files and incomplete cines."""

import os
import sys
from pathlib import Path

import numpy as np
import pydicom
import pytest

from bundles.io.image import ImageSource
from bundles.io.reader import read_image
from bundles.utils.errors import InputError
from tests.utils.dicom_files import read_single_image, write_cine_slice, write_stack
from tests.utils.phantoms import AFFINE, create_ct_phantom, write_dicom_series, write_enhanced_dicom
from tests.utils.volumes import create_rotated_affine

pytest.importorskip("pydicom", minversion="3")

CT_VOLUME, _ = create_ct_phantom()
CINE = np.random.default_rng(0).integers(0, 500, (20, 16, 5, 4)).astype(np.int16)
FRAME_INTERCEPTS = [-1024, -1100, -1200, -2000, -1024, -3000]


def write_incomplete_cine(missing_frame_indices):
    """Write `CINE` without some frames of the slice at 16 mm."""
    for index in range(5):
        write_cine_slice("in", CINE[:, :, index], (0, 0, 8 * index), 1)
    for frame_index in missing_frame_indices:
        Path(f"in/1.16.{frame_index}").unlink()


@pytest.mark.parametrize("affine", [AFFINE, create_rotated_affine([12, 0, -8]) @ AFFINE])
@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4, 5], [5, 4, 3, 2, 1, 0], [0, 2, 4, 1, 3, 5]])
@pytest.mark.parametrize("intercepts", [None, FRAME_INTERCEPTS])
def test_enhanced_file_matches_classic_series(affine, order, intercepts):
    series_paths = write_dicom_series("series", CT_VOLUME, affine)
    enhanced_path = write_enhanced_dicom("ct.dcm", CT_VOLUME[..., order], affine, order, intercepts)

    classic_image = read_image(ImageSource(Path("series"), tuple(series_paths)), is_2d=False)
    enhanced_image = read_image(ImageSource(enhanced_path), is_2d=False)

    assert np.array_equal(classic_image.array, CT_VOLUME)
    assert np.array_equal(enhanced_image.array, CT_VOLUME)
    np.testing.assert_allclose(enhanced_image.affine, classic_image.affine, atol=1e-3)


@pytest.mark.parametrize("sop_class_name", ["EnhancedMR", "LegacyConvertedEnhancedCT", "LegacyConvertedEnhancedMR"])
@pytest.mark.parametrize("intercepts", [None, FRAME_INTERCEPTS])
def test_enhanced_sop_class_is_read(sop_class_name, intercepts):
    sop_class = getattr(pydicom.uid, f"{sop_class_name}ImageStorage")
    path = write_enhanced_dicom("image.dcm", CT_VOLUME, intercepts=intercepts, sop_class=sop_class)
    assert np.array_equal(read_image(ImageSource(path), is_2d=False).array, CT_VOLUME)


def test_enhanced_cine_has_time_axis():
    cine = np.stack([CT_VOLUME, CT_VOLUME + 7], -1)
    frames = cine.reshape(*CT_VOLUME.shape[:2], -1)
    path = write_enhanced_dicom("cine.dcm", frames, slice_positions=np.repeat(range(6), 2).tolist())
    assert np.array_equal(read_image(ImageSource(path), is_2d=False).array, cine)


def test_cine_with_one_missing_frame_is_read_with_quality_flag():
    write_incomplete_cine([3])
    image = read_single_image("in")
    assert np.array_equal(image.array[..., :3], CINE[..., :3])
    assert image.quality_flags[0].flag == "gaps"


def test_cine_with_many_missing_frames_is_rejected():
    write_incomplete_cine([2, 3])
    with pytest.raises(InputError, match=r"2 images at 16\.0 mm"):
        read_single_image("in")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems require valid Unicode file names")
def test_series_in_non_utf8_directory_is_read():
    directory = os.fsdecode("Größe".encode("latin-1"))
    write_stack(directory, CT_VOLUME)
    assert np.array_equal(read_single_image(directory).array, CT_VOLUME)
