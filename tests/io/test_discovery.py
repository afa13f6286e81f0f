"""Selection, rejection and logging of the files in an input directory."""

import gzip
import logging
import os
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

from bundles.data.dataset_files import parse_dataset_path
from bundles.io.discovery import find_inputs, walk_files
from bundles.io.image import ImageSource
from bundles.utils.errors import InputError
from tests.utils.corrupt_files import deny_access


def create_files(*names, content=b"content"):
    for name in names:
        path = Path("in", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def find_error_messages(path="in", is_2d=False):
    return {name.as_posix(): source.error_message for name, source in find_inputs(Path(path), is_2d).items()}


@pytest.mark.parametrize(
    "label_name",
    [
        *(f"{name}/a.png" for name in ("gt", "annotations", "segmentations", "SegmentationClass", "1st_manual")),
        *("train_masks/a.png", "labels/frames/a.png", "mask_a.png", "a_1stHO.png"),
    ],
)
def test_training_label_is_not_segmented(label_name, caplog):
    create_files("images/a.png", label_name)
    with caplog.at_level(logging.INFO):
        assert list(find_error_messages(is_2d=True)) == ["images/a"]
    assert str(Path(label_name)) in caplog.text
    assert parse_dataset_path(Path("in"), ImageSource(Path("in", label_name))).is_label


def test_input_directory_with_a_label_name_is_segmented():
    create_files("gt/a.png")
    assert list(find_error_messages("in/gt", is_2d=True)) == ["a"]


def test_image_directory_inside_a_label_directory_is_segmented():
    create_files("segmentation/images/a.png", "segmentation/gt/a.png")
    assert list(find_error_messages(is_2d=True)) == ["segmentation/images/a"]


def test_label_prefix_is_ignored_without_other_images():
    create_files("seg_01.png")
    assert list(find_error_messages(is_2d=True)) == ["seg_01"]


def test_directory_with_only_labels_is_rejected_with_an_example():
    create_files("gt/a.png")
    with pytest.raises(InputError, match=r"named like labels, such as .*a\.png"):
        find_error_messages(is_2d=True)


@pytest.mark.parametrize("name", ["a.ZIP", "a.tar", "a.tar.gz", "a.tgz", "a.7z", "a.rar", "a.dcm.gz", "IM1.gz"])
def test_archive_is_rejected(name):
    create_files("ct.nii", name)
    assert "archive" in find_error_messages()[name]
    assert "archive" in find_error_messages(f"in/{name}")[name]


def test_archive_without_extension_is_rejected():
    create_files("1.2.840", content=gzip.compress(b"content"))
    assert "archive" in find_error_messages()["1.2.840"]


@pytest.mark.parametrize("name", ["a.npy", "a.mat", "a.raw", "a.img.gz"])
def test_unsupported_image_format_is_rejected(name):
    create_files("ct.nii", name)
    assert "unsupported format" in find_error_messages()[name]


@pytest.mark.parametrize("name", ["ct.mhd", "ct.nhdr"])
@pytest.mark.parametrize("compressed", [False, True])
def test_data_file_of_a_detached_header_is_not_rejected(name, compressed):
    Path("in").mkdir()
    sitk.WriteImage(sitk.GetImageFromArray(np.zeros((2, 3, 4), np.int16)), f"in/{name}", compressed)
    assert find_error_messages() == {"ct": ""}


def test_walk_files_rejects_unreadable_directory(monkeypatch):
    create_files("readable/a.png", "unreadable/b.png")
    deny_access(monkeypatch, os, "scandir", "unreadable")
    with pytest.raises(InputError, match="unreadable: cannot be read"):
        list(walk_files(Path("in")))


def test_other_files_are_logged(caplog):
    names = ["notes.txt", "table.csv.gz", "unknown.xyz", "photo.png", "README"]
    create_files("ct.nii", *names)
    create_files("table.xlsx", content=b"PK\3\4")
    Path("in/link").symlink_to("missing")
    with caplog.at_level(logging.INFO):
        assert find_error_messages() == {"ct": ""}
    assert [name for name in [*names, "table.xlsx", "link"] if name not in caplog.text] == []
