"""Tests for pairing labelme and COCO files with their images."""

from pathlib import Path

import pytest

from bundles.data.case_discovery import find_cases
from bundles.io.discovery import find_inputs
from bundles.utils.errors import UserError
from tests.utils.annotation_files import write_coco, write_json_file, write_labelme
from tests.utils.dataset_layouts import create_placeholder_files

ANNOTATIONS = [(1, [[0, 0, 5, 0, 5, 5]])]


def get_label_paths():
    root = Path("data").absolute()
    cases = find_cases(root, True)
    return {case.name: [label.path.relative_to(root).as_posix() for label in case.labels] for case in cases}


@pytest.mark.parametrize(
    ("image_path", "label_path", "stored_path"),
    [
        ("a.png", "a.json", "renamed.png"),
        ("images/a.png", "json/other.json", "..\\images\\a.png"),
        ("images/a.png", "json/a.json", "C:\\moved\\a.png"),
        ("images/a.png", "labels/a.json", ""),
    ],
)
def test_labelme_file_is_paired(image_path, label_path, stored_path):
    create_placeholder_files(image_path)
    write_labelme(f"data/{label_path}", [], stored_path)
    write_json_file("data/settings.json", {"zoom": 2})

    assert get_label_paths() == {"a": [label_path]}


@pytest.mark.parametrize(("mask_name", "expected_name"), [("a_mask.png", "a_mask.png"), ("a_seg.png", "a.json")])
def test_labelme_ranks_between_mask_and_prediction(mask_name, expected_name):
    create_placeholder_files("a.png", mask_name)
    write_labelme("data/a.json", [])

    assert get_label_paths() == {"a": [expected_name]}


def test_image_without_labelme_file_is_reported():
    create_placeholder_files("a.png", "b.png")
    write_labelme("data/a.json", [])

    with pytest.raises(UserError, match=r"b\.png: has no label"):
        get_label_paths()


def test_truncated_labelme_file_is_reported():
    create_placeholder_files("a.png")
    Path("data/a.json").write_text('{"shapes": [')

    with pytest.raises(UserError, match=r"a\.json: cannot be read as JSON"):
        get_label_paths()


def test_labelme_file_is_not_input_of_segment():
    create_placeholder_files("a.png")
    write_labelme("data/a.json", [])

    assert list(find_inputs(Path("data"), True)) == [Path("a")]


@pytest.mark.parametrize(
    "label_pattern", ["annotations/instances_{}.json", "images/{}/_annotations.coco.json"], ids=["cvat", "roboflow"]
)
def test_coco_file_labels_images_of_its_subset(label_pattern):
    for subset in ("Train", "Validation"):
        create_placeholder_files(f"images/{subset}/1.png", f"images/{subset}/2.png")
        write_coco(Path("data", label_pattern.format(subset)), {"1.png": ANNOTATIONS, "2.png": []})
    expected = {
        f"{subset}/{stem}": [label_pattern.format(subset)] for subset in ("Train", "Validation") for stem in "12"
    }

    assert get_label_paths() == expected


def test_coco_file_skips_unlisted_image():
    create_placeholder_files("images/default/a.png", "images/default/b.png")
    write_coco("data/annotations/instances_default.json", {"a.png": ANNOTATIONS})

    assert list(get_label_paths()) == ["default/a"]


@pytest.mark.parametrize(
    ("image_paths", "expected_message"), [(["b.png"], "a.png: does not exist"), (["x/a.png", "y/a.png"], "could be")]
)
def test_unidentified_coco_image_is_reported(image_paths, expected_message):
    create_placeholder_files(*image_paths)
    write_coco("data/coco.json", {"a.png": ANNOTATIONS})

    with pytest.raises(UserError, match=expected_message):
        get_label_paths()
