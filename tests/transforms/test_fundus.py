"""Field-of-view detection and illumination correction for fundus images."""

import pytest
import torch

from bundles import Segmenter
from bundles.transforms.fundus import correct_illumination, find_fov_box
from tests.utils.phantoms import compute_dice, create_2d_phantom, create_fundus_phantom, save_image


@pytest.fixture(scope="module", params=[(300, (320, 340)), (300, (900, 1500)), (1800, (1500, 2200))])
def fundus_phantom(request):
    """The FOV diameter in pixels, the image and its label."""
    diameter, shape = request.param
    return diameter, *create_fundus_phantom(diameter, shape)


def test_fov_box_matches_diameter(fundus_phantom):
    diameter, image, _ = fundus_phantom
    _, columns = find_fov_box(image)
    assert columns.stop - columns.start == pytest.approx(1.06 * diameter, rel=0.02)


def test_fundus_is_segmented_at_any_fov_size(fundus_phantom, tiny_bundles):
    _, image, label = fundus_phantom
    mask = Segmenter(tiny_bundles["stare"])(save_image("eye.jpg", image, quality=95))
    assert compute_dice(mask, label) > 0.9


def test_illumination_correction_is_invariant_to_exposure():
    image, _ = create_2d_phantom(shape=(60, 90))
    batch = torch.from_numpy(image).permute(2, 0, 1)[None]
    difference = correct_illumination(batch).float() - correct_illumination(batch // 2).float()
    assert difference.abs().mean() < 1
