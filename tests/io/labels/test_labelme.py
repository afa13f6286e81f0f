"""Tests for reading labelme files."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

from bundles.io.labels import ClassMapping
from bundles.utils.errors import InputError
from tests.utils.annotation_files import IMAGE_SHAPE, create_box_polygon, create_labelme_shape, write_labelme
from tests.utils.label_files import read_2d_label, write_exif_image
from tests.utils.phantoms import save_image

BINARY = ClassMapping(("background", "lesion"))
FUNDUS = ClassMapping(("background", "disc", "cup"))
ROWS, COLUMNS = np.indices(IMAGE_SHAPE)
BOX = (ROWS >= 5) & (ROWS < 20) & (COLUMNS >= 10) & (COLUMNS < 30)
BOX_POLYGON = create_box_polygon((10, 30), (5, 20))
INNER_POLYGON = create_box_polygon((12, 16), (8, 11))


def read_shapes(shapes, classes=BINARY, **options):
    save_image("a.png", np.zeros(IMAGE_SHAPE, np.uint8))
    return read_2d_label([write_labelme("a.json", shapes, **options)], "a.png", classes)


@pytest.mark.parametrize(
    ("shape_type", "points"),
    [
        ("polygon", BOX_POLYGON),
        (None, [[10, 5], [29, 5], [29, 19], [10, 19]]),
        ("rectangle", [[29, 19], [10, 5]]),
        ("oriented_rectangle", BOX_POLYGON),
    ],
)
def test_box_shapes_fill_box(shape_type, points):
    assert np.array_equal(read_shapes([create_labelme_shape("Lesion", points, shape_type)]), BOX)


@pytest.mark.parametrize(
    ("shape_type", "points", "radius"), [("circle", [[20, 15], [26, 23]], 10), ("point", [[20, 15]], 5)]
)
def test_round_shapes_fill_disk(shape_type, points, radius):
    label = read_shapes([create_labelme_shape("lesion", points, shape_type)])
    distances = np.hypot(ROWS - 15, COLUMNS - 20)
    is_off_outline = abs(distances - radius) > 0.7

    assert np.array_equal(label[is_off_outline], (distances < radius)[is_off_outline])


@pytest.mark.parametrize(
    ("shape_type", "points"), [("line", [[5, 15], [35, 15]]), ("linestrip", [[5, 15], [30, 15], [30, 25]])]
)
def test_lines_are_ten_pixels_wide(shape_type, points):
    assert read_shapes([create_labelme_shape("lesion", points, shape_type)])[:, 10].sum() == 10


def test_mask_shape_is_pasted_at_its_box():
    patch = np.random.default_rng(0).integers(0, 2, (15, 20), np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(patch).save(buffer, "PNG")
    shape = create_labelme_shape(
        "lesion", [[10, 5], [29, 19]], "mask", mask=base64.b64encode(buffer.getvalue()).decode()
    )

    assert np.array_equal(read_shapes([shape]), np.pad(patch, ((5, 10), (10, 10))))


def test_background_shape_cuts_hole():
    shapes = [create_labelme_shape("lesion", BOX_POLYGON), create_labelme_shape("_background_", INNER_POLYGON)]

    assert read_shapes(shapes).sum() == BOX.sum() - 4 * 3


def test_later_shape_takes_overlap():
    shapes = [
        create_labelme_shape("cup", create_box_polygon((8, 12), (8, 11))),
        create_labelme_shape("disc", BOX_POLYGON),
    ]

    assert read_shapes(shapes, FUNDUS)[9, 8:12].tolist() == [2, 2, 1, 1]


def test_shape_hidden_by_later_shape_is_kept():
    shapes = [create_labelme_shape("cup", INNER_POLYGON), create_labelme_shape("disc", BOX_POLYGON)]

    assert np.count_nonzero(read_shapes(shapes, FUNDUS) == 2) == 4 * 3


def test_ignore_shape_maps_to_ignore_index():
    assert np.array_equal(read_shapes([create_labelme_shape("__ignore__", BOX_POLYGON)]), 255 * BOX)


def test_file_without_shapes_is_empty():
    assert not read_shapes([]).any()


def test_stored_orientation_is_converted_to_displayed():
    write_exif_image("a.jpg", np.zeros(IMAGE_SHAPE, np.uint8), 6)
    path = write_labelme("a.json", [create_labelme_shape("lesion", BOX_POLYGON)])

    assert np.array_equal(read_2d_label([path], "a.jpg"), np.rot90(BOX, -1))


@pytest.mark.parametrize(("name", "classes"), [("fovea", FUNDUS), ("mask", FUNDUS), ("fovea", 3)])
def test_name_without_class_is_rejected(name, classes):
    with pytest.raises(InputError, match=f"names '{name}'"):
        read_shapes([create_labelme_shape(name, BOX_POLYGON)], classes)


@pytest.mark.parametrize(
    ("shape", "expected_message"),
    [
        (create_labelme_shape("lesion", BOX_POLYGON, "cuboid"), "shape_type 'cuboid'"),
        (create_labelme_shape("lesion", BOX_POLYGON[:2]), "2 points, but a polygon needs 3"),
        (create_labelme_shape("lesion", BOX_POLYGON * np.nan), "not a number"),
    ],
)
def test_invalid_shape_is_rejected(shape, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_shapes([shape])


def test_other_image_size_is_rejected():
    with pytest.raises(InputError, match=r"shape is \(40, 30\), expected \(30, 40\)"):
        read_shapes([], shape=(40, 30))
