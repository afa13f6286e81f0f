"""Tests for joining nnU-Net's channel files."""

import pytest

from bundles import UserError, load_split
from tests.utils.dataset_layouts import create_placeholder_files


def test_channel_files_form_one_image():
    create_placeholder_files("imagesTr/a_0000.nii", "imagesTr/a_0001.nii", "labelsTr/a.nii")
    (case,) = load_split("data", False).train
    assert case.name == "a"
    assert [path.name for path in case.image.files] == ["a_0000.nii", "a_0001.nii"]


def test_channel_index_gap_raises_error():
    create_placeholder_files("imagesTr/a_0000.nii", "imagesTr/a_0001.nii", "imagesTr/a_0003.nii", "labelsTr/a.nii")
    with pytest.raises(UserError, match=r"_0000, _0001, _0003\. Expected consecutive indices"):
        load_split("data", False)
