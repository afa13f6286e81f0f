"""Tests for reading DICOM RTSTRUCT files."""

import numpy as np
import pytest

from bundles.io.labels import IGNORE_INDEX
from bundles.io.writers.contours import trace_contours
from bundles.utils.errors import InputError
from tests.utils.annotation_files import create_box_polygon, create_contour, write_rtstruct
from tests.utils.label_files import read_volume_label
from tests.utils.phantoms import AFFINE, create_ct_phantom, save_image, write_dicom_series

pytest.importorskip("pydicom", minversion="3")

CLASSES = ("background", "liver", "left kidney")
IMAGE = create_ct_phantom(shape=(44, 36, 10))[0]
OUTER = create_box_polygon((4, 30), (6, 28))
HOLE = create_box_polygon((8, 20), (10, 22))
ISLAND = create_box_polygon((12, 15), (14, 18))
OVERLAPPING = create_box_polygon((25, 35), (8, 12))


def read_contours(contours_by_name):
    save_image("ct.nii.gz", IMAGE)
    return read_volume_label([write_rtstruct("rs.dcm", contours_by_name)], "ct.nii.gz", CLASSES)


def test_rois_are_mapped_by_name():
    expected = np.zeros(IMAGE.shape, np.uint8)
    expected[8:20, 10:22, 2] = 2
    expected[4:30, 6:28, 3] = 1
    rois = {
        "Kidney_L": [create_contour(HOLE, 2)],
        "Liver": [create_contour(OUTER, 3)],
        "BODY": [create_contour(OUTER, 2)],
    }

    assert np.array_equal(read_contours(rois), expected)


@pytest.mark.parametrize("contour_type", ["CLOSED_PLANAR", "CLOSEDPLANAR_XOR"])
def test_nested_contours_alternate_between_hole_and_island(contour_type):
    expected = np.zeros(IMAGE.shape, np.uint8)
    expected[4:30, 6:28, 1] = 1
    expected[8:20, 10:22, 1] = 0
    expected[12:15, 14:18, 1] = 1
    contours = [create_contour(polygon, 1, contour_type) for polygon in (ISLAND, OUTER, HOLE)]

    assert np.array_equal(read_contours({"liver": contours}), expected)


@pytest.mark.parametrize(("contour_type", "overlap_value"), [("CLOSED_PLANAR", 1), ("CLOSEDPLANAR_XOR", 0)])
def test_overlap_depends_on_contour_type(contour_type, overlap_value):
    label = read_contours({"liver": [create_contour(polygon, 1, contour_type) for polygon in (OUTER, OVERLAPPING)]})

    assert label[[10, 27, 32], 9, 1].tolist() == [1, overlap_value, 1]


def test_repeated_contour_is_not_hole():
    assert read_contours({"liver": [create_contour(OUTER, 1), create_contour(OUTER, 1)]}).sum() == 26 * 22


def test_points_and_open_contours_are_skipped():
    rois = {"isocenter": [create_contour([[5, 5]], 1.5, "POINT")], "liver": [create_contour(OUTER, 1, "OPEN_PLANAR")]}

    assert not read_contours(rois).any()


def test_keyhole_contours_of_writer_round_trip():
    expected = np.random.default_rng(0).random(IMAGE.shape) < 0.7
    expected[..., 3:] = False
    contours = [
        create_contour(polygon, index) for index in range(3) for polygon in trace_contours(expected[..., index].T)
    ]

    assert np.array_equal(read_contours({"liver": contours}), expected)


def test_contours_follow_permuted_axes_of_image():
    save_image("ct.nii.gz", IMAGE.transpose(2, 1, 0), AFFINE[:, [2, 1, 0, 3]])
    path = write_rtstruct("rs.dcm", {"liver": [create_contour(OUTER, 3)]})
    expected = np.zeros(IMAGE.shape[::-1], np.uint8)
    expected[3, 6:28, 4:30] = 1

    assert np.array_equal(read_volume_label([path], "ct.nii.gz", CLASSES), expected)


def test_interpolated_slice_maps_to_ignore_index():
    write_dicom_series("ct", IMAGE)[5].unlink()
    path = write_rtstruct("rs.dcm", {"liver": [create_contour(OUTER, index) for index in (4, 6)]})

    assert read_volume_label([path], "ct", CLASSES)[10, 10, 3:8].tolist() == [0, 1, IGNORE_INDEX, 1, 0]


@pytest.mark.parametrize(
    ("slice_position", "expected_message"),
    [(2.5, "between two of its slices"), (12, "outside its slice range"), ([1, 1, 3, 3], "oblique")],
)
def test_contour_off_slices_is_rejected(slice_position, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_contours({"liver": [create_contour(OUTER, slice_position)]})


def test_other_frame_of_reference_is_rejected():
    write_dicom_series("ct", IMAGE, FrameOfReferenceUID="1.2.9")
    path = write_rtstruct("rs.dcm", {"liver": [create_contour(OUTER, 1)]})

    with pytest.raises(InputError, match=r"FrameOfReferenceUID 1\.2\.3\.4, but .* has 1\.2\.9"):
        read_volume_label([path], "ct", CLASSES)


def test_truncated_file_is_rejected():
    save_image("ct.nii.gz", IMAGE)
    path = write_rtstruct("rs.dcm", {"liver": [create_contour(OUTER, index) for index in range(9)]})
    path.write_bytes(path.read_bytes()[:-300])

    with pytest.raises(InputError, match="truncated"):
        read_volume_label([path], "ct.nii.gz", CLASSES)
