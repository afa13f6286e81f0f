"""Tests for the error that explains a dataset directory without cases."""

from pathlib import Path

import pytest

from bundles.data.case_discovery import find_cases
from bundles.utils.errors import InputError
from tests.utils.annotation_files import write_coco, write_labelme
from tests.utils.dataset_layouts import create_placeholder_files


@pytest.mark.parametrize(
    ("paths", "expected_message"),
    [
        (["a.png", "b.png", "notes/a.xml"], "Found: 2 .png files such as a.png; notes/a.xml"),
        (["a.png"], "can be a_mask.png next to it"),
        (["raw/a.png", "traced/a.png"], "raw/ and traced/ have equal file names"),
        (["a.png", "b_mask.png"], "for example b_mask.png and a.png"),
        (["a_mask.png"], "All files are named like labels"),
        (["a.png", "labels/original/a.png"], "go to labels/final"),
        (["a.nii.gz"], "These are volumes"),
        (["export.zip"], "Extract export.zip"),
        (["a.psd"], "No file is an image"),
    ],
)
def test_error_names_nearest_layout(paths, expected_message):
    create_placeholder_files(*paths)

    with pytest.raises(InputError, match=expected_message):
        find_cases("data", True)


def test_error_suggests_datalist_in_directory():
    create_placeholder_files("a.png", "b.png")
    Path("data/cases.csv").write_text("image,label\na.png,b.png\n")

    with pytest.raises(InputError, match=r"cases\.csv is a list of cases"):
        find_cases("data", True)


def test_error_explains_labelme_file_without_image():
    write_labelme("data/a.json", [])

    with pytest.raises(InputError, match="labelme file without an image"):
        find_cases("data", True)


def test_error_explains_coco_file_with_only_boxes():
    create_placeholder_files("a.png")
    write_coco("data/instances.json", {"a.png": [(1, [])]})

    with pytest.raises(InputError, match="rather than boxes"):
        find_cases("data", True)
