"""Lesion diameters and counts, against SimpleITK's label statistics, and vessel density."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from bundles.io.raster import create_2d_image
from bundles.metrics.measurements import measure_structures
from bundles.models.recipe import Preprocessing
from bundles.transforms.fundus import find_fov_box, remove_background_border
from tests.utils.measurement_phantoms import measure_by_key
from tests.utils.phantoms import create_fundus_phantom


def measure_lesions(mask, pixel_mm=None):
    """Return the values by measure and unit."""
    image = replace(create_2d_image(Path("lesion"), np.zeros((*mask.shape, 3), np.uint8)), pixel_mm=pixel_mm)
    settings = Preprocessing(modality="picture", size=64)
    rows = measure_structures(mask.astype(np.uint8), image, ["background", "lesion"], settings)
    return {(row["measure"], row["unit"]): row["value"] for row in rows}


def compute_itk_diameters(mask, pixel_mm):
    itk_mask = sitk.GetImageFromArray(np.pad(mask, 1).astype(np.uint8))
    itk_mask.SetSpacing(pixel_mm[::-1])
    statistics = sitk.LabelShapeStatisticsImageFilter()
    statistics.ComputeFeretDiameterOn()
    statistics.Execute(sitk.ConnectedComponent(itk_mask, True))
    return [statistics.GetFeretDiameter(label) for label in statistics.GetLabels()]


@given(seed=st.integers(0, 1000), sigma=st.sampled_from([1, 3, 10]))
def test_lesion_measures_match_simpleitk(seed, sigma):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(90, 70)), sigma)
    mask = field > np.percentile(field, 70)
    pixel_diameters = compute_itk_diameters(mask, (1, 1))

    values = measure_lesions(mask, pixel_mm=(0.2, 0.5))

    assert values["count", ""] == len(pixel_diameters)
    assert values["max diameter", "pixels"] == pytest.approx(max(pixel_diameters))
    assert values["max diameter", "mm"] == pytest.approx(max(compute_itk_diameters(mask, (0.2, 0.5))))


@pytest.mark.parametrize(
    ("mask", "expected"),
    [(np.ones((1, 1)), 0), (np.ones((1, 80)), 79), (np.ones((80, 1)), 79), (np.eye(80), 79 * np.sqrt(2))],
    ids=["pixel", "row", "column", "diagonal"],
)
def test_collinear_lesion_has_diameter(mask, expected):
    assert measure_lesions(np.pad(mask, 10))["max diameter", "pixels"] == pytest.approx(expected)


def test_empty_mask_has_no_diameter():
    expected = {("area", "pixels"): 0, ("share", "% of the picture"): 0, ("count", ""): 0}
    assert measure_lesions(np.zeros((32, 32))) == expected


@pytest.fixture(scope="module", params=[(border, corner) for border in (255, 230, 128, 0) for corner in (0, 20, None)])
def bordered_fundus(request):
    """A fundus of 300 pixels in diameter on a background border, and its vessel mask."""
    border_value, corner_value = request.param
    array, mask = create_fundus_phantom(300, (320, 340))
    is_corner = array[..., 0] == 0
    array //= np.uint8([1, 2, 4])
    array[is_corner] = border_value if corner_value is None else corner_value
    margins = ((100, 200), (50, 300))
    return np.pad(array, (*margins, (0, 0)), constant_values=border_value), np.pad(mask, margins)


def test_vessel_density_excludes_background_border(bordered_fundus):
    array, mask = bordered_fundus
    settings = Preprocessing(modality="picture", fundus_diameter=80)
    rows = measure_by_key(mask, create_2d_image(Path("fundus"), array), ["background", "vessel"], settings)
    assert rows["vessel", "density"]["value"] == pytest.approx(100 * mask.sum() / (np.pi * 150**2), rel=0.04)


def test_fov_box_excludes_background_border(bordered_fundus):
    array, _ = bordered_fundus
    _, columns = find_fov_box(remove_background_border(array))
    assert columns.stop - columns.start == pytest.approx(1.06 * 300, rel=0.03)
