"""Detection of the ultrasound region in a scanner screenshot."""

import numpy as np
import pytest
from scipy import ndimage

from bundles.transforms.ultrasound import find_ultrasound_roi
from tests.utils.phantoms import create_2d_phantom

SPECKLE, _ = create_2d_phantom(shape=(200, 260))
BORDER = ((200, 200), (200, 200), (0, 0))
IMAGES_WITHOUT_ROI = {
    "full-frame ultrasound": SPECKLE,
    "acoustic shadow": np.pad(SPECKLE, ((0, 400), (0, 0), (0, 0))),
    "color photograph": np.pad(SPECKLE // np.uint8([1, 2, 3]), BORDER),
    "no speckle": np.pad(ndimage.gaussian_filter(SPECKLE, (20, 20, 0)) // 16 * 16, BORDER),
}


def test_find_ultrasound_roi_excludes_screenshot_border():
    screenshot = np.pad(SPECKLE, ((90, 310), (400, 340), (0, 0)))
    screenshot[10:22, 20:600:3] = 255  # a line of text
    assert find_ultrasound_roi(screenshot) == np.s_[90:290, 400:660]


@pytest.mark.parametrize("image_name", IMAGES_WITHOUT_ROI)
def test_find_ultrasound_roi_returns_none_for_non_screenshot(image_name):
    assert find_ultrasound_roi(IMAGES_WITHOUT_ROI[image_name]) is None
