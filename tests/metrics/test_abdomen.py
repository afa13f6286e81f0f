"""A CT whose header contradicts its anatomy is flagged and not measured."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bundles import Segmenter
from bundles.io.image import create_volume
from bundles.metrics.abdomen import find_abdomen_errors
from bundles.metrics.measurements import measure_structures
from bundles.models.recipe import Preprocessing

CLASSES = (
    "background",
    "aorta",
    "gallbladder",
    "left kidney",
    "right kidney",
    "liver",
    "pancreas",
    "spleen",
    "stomach",
)
SPACING = (4.0, 4.0, 4.0)
# Center and semi-axes in RAS mm, and Hounsfield units.
ORGANS = {
    "liver": ((65, 15, 60), (75, 70, 65), 110),
    "spleen": ((-100, -35, 60), (30, 40, 36), 120),
    "stomach": ((-55, 45, 60), (35, 30, 40), -60),
    "left kidney": ((-65, -45, -40), (28, 28, 48), 170),
    "right kidney": ((65, -45, -50), (28, 28, 48), 170),
}


def build_abdomen():
    """Return the image and the mask of an elliptic trunk with a spine and ellipsoid organs, in RAS."""
    x, y, z = np.meshgrid(*(4 * (np.arange(size) - (size - 1) / 2) for size in (96, 96, 80)), indexing="ij")
    image = np.where(np.hypot(x / 165, y / 120) < 1, -90, -1000).astype(np.int16)
    mask = np.zeros(image.shape, np.uint8)
    for name, (center, semi_axes, intensity) in ORGANS.items():
        squares = [
            ((axis - offset) / size) ** 2 for axis, offset, size in zip((x, y, z), center, semi_axes, strict=True)
        ]
        is_inside = sum(squares) < 1
        image[is_inside] = intensity
        mask[is_inside] = CLASSES.index(name)
    image[np.hypot(x, y + 60) < 20] = 600
    return image, mask


IMAGE, MASK = build_abdomen()


def find_note(image=IMAGE, mask=MASK, spacing=SPACING, origin=(0, 0, 0)):
    volume = create_volume(Path("ct.nii"), image, nib.affines.from_matvec(np.diag(spacing), origin))
    errors = find_abdomen_errors(mask, volume, CLASSES)
    return errors["liver"].note if errors else None


@given(st.floats(0.4, 1.4))
def test_uniformly_scaled_abdomen_is_accepted(scale):
    assert find_note(spacing=np.multiply(SPACING, scale)) is None


@pytest.mark.parametrize("region", [np.s_[..., :40], np.s_[..., 40:], np.s_[..., 30:50], np.s_[:56], np.s_[40:]])
def test_partial_volume_is_accepted(region):
    assert find_note(IMAGE[region], MASK[region]) is None


def test_clipped_intensities_are_accepted():
    assert find_note(IMAGE.clip(-125, 275)) is None


@pytest.mark.parametrize(
    ("flipped_axes", "expected_text"),
    [
        ((0,), "left and right"),
        ((1,), "front and back"),
        ((2,), "head and foot"),
        ((0, 1), "front and back"),
        ((0, 2), "left and right"),
        ((1, 2), "front and back"),
    ],
)
def test_flipped_axis_is_named(flipped_axes, expected_text):
    assert expected_text in find_note(np.flip(IMAGE, flipped_axes), np.flip(MASK, flipped_axes))


@pytest.mark.parametrize(
    ("axes", "expected_text"), [((1, 0, 2), "at the side"), ((0, 2, 1), "across"), ((2, 1, 0), "across")]
)
def test_swapped_axes_are_named(axes, expected_text):
    assert expected_text in find_note(IMAGE.transpose(axes), MASK.transpose(axes))


@pytest.mark.parametrize("liver_hu", [110, 10])
def test_mirrored_image_is_detected_despite_centered_liver_mask(liver_hu):
    image = np.where(CLASSES.index("liver") == MASK, liver_hu, IMAGE)
    mask = np.where(CLASSES.index("liver") == MASK, np.uint8(CLASSES.index("spleen")), 0)[::-1].copy()
    mask[40:52, 50:62, 50:62] = CLASSES.index("liver")
    assert "left and right" in find_note(image[::-1], mask)


@pytest.mark.parametrize(
    ("spacing", "expected_text"),
    [
        ((4, 4, 1), "slice distance is most likely too small"),
        ((4, 4, 2), "slice distance is most likely too small"),
        ((4, 4, 8), "slice distance is most likely too large"),
        ((2, 2, 4), "in-plane spacing too small"),
        ((6.4, 6.4, 4), "in-plane spacing too large"),
        ((2, 4, 4), "in-plane spacing is most likely wrong"),
        ((0.4, 0.4, 0.4), "in-plane spacing is most likely wrong"),
        ((10, 10, 10), "in-plane spacing is most likely wrong"),
    ],
)
def test_wrong_spacing_is_named(spacing, expected_text):
    assert expected_text in find_note(spacing=spacing)


@pytest.mark.parametrize(("origin", "is_placeholder"), [((0, 0, 0), True), ((-256, -256, 40), False)])
def test_unit_spacing_is_placeholder_only_without_origin(origin, is_placeholder):
    image = np.full((512, 512, 2), -1000, np.int16)
    note = find_note(image, np.zeros(image.shape, np.uint8), (1, 1, 1), origin)
    assert ("placeholder" in str(note)) == is_placeholder


def test_mirrored_volume_has_no_volumes():
    volume = create_volume(Path("ct.nii"), IMAGE[::-1], np.diag([*SPACING, 1]))
    rows = measure_structures(
        MASK[::-1], volume, CLASSES, Preprocessing(modality="ct", window=(-125, 275), spacing=1.8)
    )
    assert {(row["value"], row["flag"]) for row in rows} == {(None, "implausible")}


@pytest.mark.parametrize(("step", "is_flagged"), [(1, False), (-1, True)])
def test_real_ct_is_flagged_only_when_mirrored(step, is_flagged, real_data_dir):
    image = nib.load(real_data_dir / "formats/example_ct_sm.nii.gz")
    volume = create_volume(Path("ct.nii"), np.asanyarray(image.dataobj)[::step], image.affine)
    mask = Segmenter("fif_unet_synapse")(volume.array, volume.affine)
    assert bool(find_abdomen_errors(mask, volume, CLASSES)) == is_flagged
