"""Tests for finding the cases and the subsets of custom dataset directories."""

import os
from pathlib import Path

import pytest

from bundles import UserError, load_split
from tests.utils.dataset_layouts import create_placeholder_files, get_subset_names, get_subset_sizes


def get_relative_path(path):
    return path.relative_to(Path("data").absolute()).as_posix()


@pytest.mark.parametrize(
    ("image_pattern", "label_pattern", "ignored_patterns"),
    [
        ("{}.png", "{}_mask.png", ["{}_seg.png", "{}_preview.png", "segmentations/{}_seg.png"]),
        ("benign/{}.jpg", "benign/{}-label.png", []),
        ("{}.png", "masks/{}.png", []),
        ("images/{}.png", "images/{}_gt.png", []),
        ("Images/img_{}.png", "Ground Truth/mask_{}.png", []),
        ("p{}/image.png", "p{}/mask.png", []),
        ("a/b/images/{}.png", "a/b/labels/{}.seg.nrrd", ["a/b/results/{}.png", "a/unlabelled/images/x{}.png"]),
        ("images/{}_gt.png", "labels/{}_gt.png", []),
        ("images/seg_{}.png", "labels/seg_{}_mask.png", []),
        ("images/a/frames/{}.png", "labels/a/frames/{}.png", []),
        ("as taken/{}.png", "drawn/{}_mask.png", ["out/{}_seg.png"]),
        ("images/x_00{}.png", "masks/x_00{}_mask.png", []),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png", ["SegmentationObject/{}.png"]),
        (
            "training/images/{}_training.tif",
            "training/1st_manual/{}_manual1.gif",
            ["training/mask/{}_training_mask.gif", "test/images/{}_test.tif", "test/mask/{}_test_mask.gif"],
        ),
        ("Image_{}L.jpg", "Image_{}L_1stHO.png", ["Image_{}L_2ndHO.png"]),
        ("images/{}_h.jpg", "manual1/{}_h.tif", ["mask/{}_h_mask.tif"]),
    ],
)
def test_layout_pairs_image_with_its_label(image_pattern, label_pattern, ignored_patterns):
    case_ids = ("01", "02", "03")
    for pattern in (image_pattern, label_pattern, *ignored_patterns):
        create_placeholder_files(*map(pattern.format, case_ids))

    cases = load_split("data", True, "stare").select_cases("all")

    actual = {
        get_relative_path(case.image.files[0]): [get_relative_path(source.path) for source in case.labels]
        for case in cases
    }
    assert actual == {image_pattern.format(case_id): [label_pattern.format(case_id)] for case_id in case_ids}


def test_pairing_uses_names_rather_than_sort_order():
    expected = {"a.1": "a.1_mask", "a": "a_segmentation", "a b (é)": "a b (é)", "a10": "a10_gt"}
    for image_stem, label_stem in expected.items():
        create_placeholder_files(f"images/{image_stem}.jpg", f"labels/{label_stem}.png")
    create_placeholder_files("images/LICENSE.txt")
    cases = load_split("data", True).select_cases("all")
    assert {case.name: case.labels[0].path.stem for case in cases} == expected


def test_pairing_error_lists_all_unpaired_files():
    create_placeholder_files("a.png", "a_mask.png", "b.png", "c_mask.png", "a_b_mask.png")
    with pytest.raises(UserError, match=r"(?s)b.png: has no label.*a_b_mask.png: has no image.*c_mask.png: has no"):
        load_split("data", True)


@pytest.mark.parametrize(
    "pattern",
    ["{subset}/{role}/{index}", "{role}/{subset}/{index}", "{subset}_{role}/{index}", "set/{subset}/{index}_{suffix}"],
)
@pytest.mark.parametrize(
    "subset_names", [("train", "valid", "test"), ("Training", "Validation", "Testing"), ("tr", "dev", "ts")]
)
def test_subset_directories_define_split(pattern, subset_names):
    for subset, count in zip(subset_names, (5, 2, 1), strict=True):
        for role, suffix in (("images", "img"), ("masks", "mask")):
            for index in range(count):
                create_placeholder_files(pattern.format(subset=subset, role=role, index=index, suffix=suffix) + ".png")

    split = load_split("data", True)

    assert get_subset_sizes(split) == [5, 2, 1]
    for subset, case_names in zip(subset_names, get_subset_names(split), strict=True):
        assert all(subset in name for name in case_names)


def create_case_directories(*directory_names):
    for name in directory_names:
        create_placeholder_files(f"{name}/images/a.png", f"{name}/masks/a.png")


def test_subset_directories_may_repeat_file_names():
    create_case_directories("train", "val", "test")
    assert get_subset_names(load_split("data", True)) == [["train/a"], ["val/a"], ["test/a"]]


def test_numbered_subset_directories_define_split():
    create_case_directories("train2017", "val2017", "testA")
    assert get_subset_names(load_split("data", True)) == [["train2017/a"], ["val2017/a"], ["testA/a"]]


def test_cases_outside_subset_directories_join_training(caplog):
    create_case_directories("train2017", "val2017", "extra")
    assert get_subset_names(load_split("data", True)) == [["train2017/a", "extra/a"], ["val2017/a"], []]
    assert "1 cases, such as extra/a, are in no subset directory" in caplog.text


def test_unreadable_subset_directory_raises_error(monkeypatch):
    create_case_directories("train", "val")
    original_scandir = os.scandir

    def scan_directory(path):
        if Path(path).name == "val":
            raise PermissionError(13, "Permission denied", str(path))
        return original_scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scan_directory)
        with pytest.raises(UserError, match="val: cannot be read"):
            load_split("data", True)


def test_pascal_voc_lists_define_split(caplog):
    create_placeholder_files(*(f"JPEGImages/{stem}.jpg" for stem in "abcde"))
    create_placeholder_files(*(f"SegmentationClass/{stem}.png" for stem in "abcd"))
    create_placeholder_files("ImageSets/Segmentation/trainval.txt")
    Path("data/ImageSets/Segmentation/train.txt").write_text("a\r\nd\r\n")
    Path("data/ImageSets/Segmentation/val.txt").write_text("b\nc")
    assert get_subset_names(load_split("data", True)) == [["a", "d"], ["b", "c"], []]
    assert "Skipping 1 images without labels" in caplog.text
