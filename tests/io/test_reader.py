"""Multichannel volumes, stored as separate files or along a fourth axis."""

from pathlib import Path

import numpy as np
import pytest
import torch

from bundles import UserError
from bundles.io.image import create_volume
from bundles.io.mask_writer import write_mask
from bundles.models.recipe import Preprocessing
from bundles.visualize.overlay import render_panels
from tests.utils.dicom_files import read_all_images
from tests.utils.phantoms import AFFINE, create_mri_phantom, load_array, save_image
from tests.utils.tiny_bundles import build_image_transform

CHANNEL_0, LABEL = create_mri_phantom(0)
CHANNEL_1 = create_mri_phantom(1)[0] * 50
PREPROCESSING = Preprocessing(modality="mri", spacing=2.0, image_channels=2)


@pytest.fixture(scope="module")
def input_dir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("channels")
    save_image(directory / "files_0000.nii.gz", CHANNEL_0)
    save_image(directory / "files_0001.nii.gz", CHANNEL_1)
    save_image(directory / "axis.nii.gz", np.stack([CHANNEL_0, CHANNEL_1], 3))
    return directory


@pytest.fixture(params=["files", "axis"])
def image(request, input_dir):
    return read_all_images(input_dir, channels=2)[request.param]


def test_channel_files_form_one_image(input_dir):
    assert sorted(read_all_images(input_dir, channels=2)) == ["axis", "files"]


def test_path_of_one_channel_selects_all_channels(input_dir):
    assert list(read_all_images(input_dir / "files_0001.nii.gz", channels=2)) == ["files"]


def test_channels_are_preprocessed_independently(image):
    transform = build_image_transform(PREPROCESSING)
    expected_channels = [
        transform({"image": create_volume(Path("a"), array, AFFINE)})["image"] for array in (CHANNEL_0, CHANNEL_1)
    ]
    assert torch.equal(transform({"image": image})["image"], torch.cat(expected_channels))


def test_mask_has_no_channel_axis(image):
    write_mask(Path("mask.nii.gz"), LABEL, image, 4, "test")
    assert image.shape == load_array("mask.nii.gz").shape == CHANNEL_0.shape


def test_preview_shows_first_channel(image):
    expected = render_panels(create_volume(Path("a"), CHANNEL_0, AFFINE), [LABEL], PREPROCESSING)
    assert render_panels(image, [LABEL], PREPROCESSING) == expected


@pytest.mark.parametrize(
    ("arrays_by_name", "expected_message"),
    [
        ({"a_0000": CHANNEL_0}, "has 1 channel, but this model takes 2"),
        ({"a": np.stack([CHANNEL_0] * 3, 3)}, "has 3 channels"),
        ({"a_0000": CHANNEL_0, "a_0002": CHANNEL_0}, "_0000, _0002, but this model takes _0000, _0001"),
        ({"a_0000": CHANNEL_0, "a_0001": CHANNEL_0[1:]}, "different grid"),
    ],
)
def test_mismatched_channels_are_rejected(arrays_by_name, expected_message):
    for name, array in arrays_by_name.items():
        save_image(f"in/{name}.nii", array)
    with pytest.raises(UserError, match=expected_message):
        read_all_images("in", channels=2)
