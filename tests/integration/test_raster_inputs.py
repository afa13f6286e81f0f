"""Segmentation of raster images in different formats, orientations and sizes."""

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from bundles import Segmenter
from tests.utils.phantoms import compute_dice, create_2d_phantom, load_array, save_image
from tests.utils.tiny_bundles import run_cli


@pytest.mark.parametrize("name", ["a.png", "a.PNG", "a.bmp", "a.tif", "a.TIFF", "a.ppm", "a.ppm.gz", "a.Jpg", "a.jpeg"])
def test_raster_format_gives_binary_png_mask(name, tiny_bundles):
    image, label = create_2d_phantom(shape=(60, 90))
    assert run_cli("segment", tiny_bundles["busi"], save_image(name, image), "--output_dir", "out") == 0
    mask = load_array("out/a_seg.png")
    assert set(np.unique(mask)) == {0, 255}
    assert compute_dice(mask, label * 255) > 0.97


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_mask_has_exif_display_orientation(orientation, suffix, tiny_bundles):
    image, label = create_2d_phantom(shape=(301, 523))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    expected = np.array(ImageOps.exif_transpose(Image.open(save_image("label.png", label, exif=exif))))
    mask = Segmenter(tiny_bundles["busi"])(save_image(f"a{suffix}", image, exif=exif))
    assert compute_dice(mask, expected) > 0.95


def test_30_megapixel_jpeg_gives_full_resolution_mask(tiny_bundles):
    image, label = (array.repeat(100, 0).repeat(100, 1) for array in create_2d_phantom(shape=(45, 67)))
    assert run_cli("segment", tiny_bundles["isic"], save_image("large.jpg", image), "--output_dir", "out") == 0
    assert compute_dice(load_array("out/large_seg.png"), label * 255) > 0.97
