"""Tests for lists of cases in CSV format."""

from pathlib import Path

import pytest

from bundles.data.case_discovery import find_cases
from bundles.utils.errors import InputError
from tests.utils.annotation_files import write_json_file


def read_table(text, encoding="utf-8", is_2d=True):
    Path("cases.csv").write_bytes(text.encode(encoding))
    return find_cases("cases.csv", is_2d)


@pytest.mark.parametrize(
    "text",
    [
        "image,label,group,split\nimg/é.png,gt/é.png,7,val\n",
        "\ufeffImage;Mask;Patient ID;Split;\r\nimg\\é.png;gt\\é.png;7;Validation;\r\n;;;;\r\n",
        'sep=,\nCases, 2024\n\n,image_path, label_path,subject,split\n0, "img/é.png", gt/é.png ,7,val',
        "image\tlabel\tmask\tgroup\tsplit\nimg/é.png\tbenign\tgt/é.png\t7\tval\nimg/b.png\t\t\t8\ttest\n",
    ],
)
def test_table_equals_json_list(text):
    path = write_json_file("cases.json", [{"image": "img/é.png", "label": "gt/é.png", "group": 7, "split": "val"}])

    assert read_table(text) == find_cases(path, True)


@pytest.mark.parametrize(("cell", "expected_fold"), [("2", 2), ("2.0", 2), ("2,00", 2), ("2E+00", 2), ("NA", None)])
def test_fold_ignores_number_format(cell, expected_fold):
    (case,) = read_table(f"image;label;fold\na.png;b.png;{cell}\n")

    assert case.fold == expected_fold


def test_group_ignores_unicode_normalization():
    cases = read_table("image,label,group\na.png,b.png,Zo\u00eb\nc.png,d.png,Zoe\u0308\n")

    assert {case.group for case in cases} == {"Zo\u00eb"}


def test_numbered_columns_are_channels():
    (case,) = read_table("image_2,image_1,label\nb.nii,a.nii,c.nii\n", is_2d=False)

    assert [path.name for path in case.image.files] == ["a.nii", "b.nii"]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("image,diagnosis\na.png,benign\n", "lacks the columns label"),
        ("image,label\na.png,b.png\nc.png,\n", "no label for 'c.png' in line 3"),
        ("image,label\n,b.png\n", "column 'image' in line 2"),
        ("image,label\na,1.png,b.png\n", "3 cells in line 2"),
        ("image,label,Label\na.png,b.png,c.png\n", "several columns named 'label'"),
        ("image,label,split\na.png,b.png,maybe\n", "line 2: .* must be train, val or test"),
        ("image,label\né.png,b.png\n", "CSV UTF-8"),
        ("image,label,patient\na.png,b.png,p1\nc.png,d.png,P1\n", "group 'P1' in line 3, but 'p1'"),
        ("image,label\n", "lists no labeled cases"),
    ],
)
def test_invalid_table_is_rejected(text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_table(text, "cp1252")
