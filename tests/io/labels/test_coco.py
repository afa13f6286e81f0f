"""Tests for reading COCO files."""

from itertools import groupby

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from bundles.io.labels import ClassMapping
from bundles.utils.errors import InputError
from tests.utils.annotation_files import IMAGE_SHAPE, write_coco
from tests.utils.label_files import read_2d_label
from tests.utils.phantoms import save_image

FUNDUS = ClassMapping(("background", "disc", "cup"))
LARGE_BOX = [10, 5, 30, 5, 30, 20, 10, 20]
SMALL_BOX = [12, 8, 16, 8, 16, 11, 12, 11]
CORNER_BOX = [0, 0, 3, 0, 3, 2, 0, 2]
RANDOM_MASK = np.random.default_rng(0).integers(0, 2, IMAGE_SHAPE, np.uint8) * (np.arange(IMAGE_SHAPE[1]) > 0)


def read_annotations(annotations, categories=("cup", "disc"), file_name="a.png"):
    save_image("a.png", np.zeros(IMAGE_SHAPE, np.uint8))
    path = write_coco("coco.json", {"other.png": [(1, [LARGE_BOX])], file_name: annotations}, categories)
    return read_2d_label([path], "a.png", FUNDUS)


def test_polygons_are_mapped_by_category_name():
    expected = np.zeros(IMAGE_SHAPE, np.uint8)
    expected[5:20, 10:30] = 1
    expected[:2, :3] = 1
    expected[8:11, 12:16] = 2

    assert np.array_equal(read_annotations([(1, [SMALL_BOX]), (2, [LARGE_BOX, CORNER_BOX])]), expected)


def test_annotations_of_one_category_are_merged():
    assert read_annotations([(2, [SMALL_BOX]), (2, [CORNER_BOX])]).sum() == 4 * 3 + 3 * 2


def test_uncompressed_rle_is_column_major():
    counts = [len(list(run)) for _, run in groupby(RANDOM_MASK.ravel("F"))]

    assert np.array_equal(read_annotations([(2, {"size": IMAGE_SHAPE, "counts": counts})]), RANDOM_MASK)


def test_compressed_rle_is_decoded():
    counts = coco_mask.encode(np.asfortranarray(RANDOM_MASK))["counts"].decode()

    assert np.array_equal(read_annotations([(2, {"size": IMAGE_SHAPE, "counts": counts})]), RANDOM_MASK)


def test_image_without_annotations_is_empty():
    assert not read_annotations([]).any()


def test_additional_category_is_background():
    assert not read_annotations([(3, [LARGE_BOX])], ("cup", "disc", "caliper")).any()


@pytest.mark.parametrize(
    ("segmentation", "expected_message"),
    [
        ([], "bounding box is not a mask"),
        ({"size": [40, 30], "counts": [1200]}, r"RLE size \[40, 30\]"),
        ({"size": IMAGE_SHAPE, "counts": [5, 5]}, "do not sum"),
        ([[0, 0, 1e12, 0, 5, 5]], "out of range"),
    ],
)
def test_invalid_segmentation_is_rejected(segmentation, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_annotations([(1, segmentation)])


def test_unlisted_image_is_rejected():
    with pytest.raises(InputError, match=r"no entry .* 'a\.png'"):
        read_annotations([], file_name="b.png")
