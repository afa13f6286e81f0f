"""Segmentation of DICOM ultrasound images, clips and scanner screenshots."""

import numpy as np
import pytest
from pydicom.uid import UltrasoundImageStorage, UltrasoundMultiFrameImageStorage

from bundles import Segmenter
from bundles.metrics.measurements import measure_structures
from bundles.models.recipe import Preprocessing
from bundles.visualize.overlay import render_panels
from tests.utils.dicom_files import create_ultrasound_region, read_single_image, write_ultrasound
from tests.utils.phantoms import create_2d_phantom, load_array, write_dicom_file
from tests.utils.tiny_bundles import run_cli

pytest.importorskip("pydicom", minversion="3")

RGB_IMAGE, LABEL = create_2d_phantom()
GRAY_IMAGE = RGB_IMAGE[..., 0].copy()
PREPROCESSING = Preprocessing(modality="picture", size=64)
ROI = np.s_[30:94, 50:114]
SCREENSHOT_MASK = np.zeros((120, 160), np.uint8)
SCREENSHOT_MASK[ROI] = LABEL


def write_clip():
    """Write three frames, and return the path and their labels."""
    images, labels = zip(*map(create_2d_phantom, range(3)), strict=True)
    path = write_ultrasound("clip.dcm", np.stack(images)[..., 0], SOPClassUID=UltrasoundMultiFrameImageStorage)
    return path, np.stack(labels)


def write_screenshot(banner_intensity=255):
    """Write `GRAY_IMAGE` at `ROI` with 0.2 mm pixels, below a banner that is declared as a waveform region."""
    pixels = np.zeros(SCREENSHOT_MASK.shape, np.uint8)
    pixels[2:20, 10:150] = banner_intensity
    pixels[ROI] = GRAY_IMAGE
    regions = [
        create_ultrasound_region((30, 94), (50, 114), spacing_cm=0.02),
        create_ultrasound_region((0, 25), (0, 160), spatial_format=4),
    ]
    return write_ultrasound(f"{banner_intensity}.dcm", pixels, SequenceOfUltrasoundRegions=regions)


def render_preview(path):
    return render_panels(read_single_image(path, is_2d=True), [SCREENSHOT_MASK], PREPROCESSING)[0][0]


@pytest.mark.parametrize(
    ("pixels", "tags"),
    [(RGB_IMAGE, {}), (GRAY_IMAGE, {}), (255 - GRAY_IMAGE, {"PhotometricInterpretation": "MONOCHROME1"})],
    ids=["color", "gray", "inverted"],
)
def test_ultrasound_image_gives_png_mask(pixels, tags, tiny_bundles):
    write_dicom_file("in/1.2.840.1", pixels, Modality="US", SOPClassUID=UltrasoundImageStorage, **tags)
    assert run_cli("segment", tiny_bundles["busi"], "in", "--output_dir", "out") == 0
    assert np.array_equal(load_array("out/1.2.840.1_seg.png"), LABEL * 255)


def test_cli_writes_mask_for_each_frame_of_clip(tiny_bundles):
    path, labels = write_clip()
    assert run_cli("segment", tiny_bundles["busi"], path, "--output_dir", "out") == 0
    assert np.array_equal([load_array(f"out/clip_frame00{number}_seg.png") for number in (1, 2, 3)], labels * 255)


def test_segmenter_returns_mask_for_each_frame_of_clip(tiny_bundles):
    path, labels = write_clip()
    assert np.array_equal(Segmenter(tiny_bundles["busi"])(path), labels)


def test_screenshot_is_segmented_only_within_roi(tiny_bundles):
    assert np.array_equal(Segmenter(tiny_bundles["busi"])(write_screenshot()), SCREENSHOT_MASK)


def test_screenshot_is_measured_relative_to_roi():
    image = read_single_image(write_screenshot(), is_2d=True)
    rows = measure_structures(SCREENSHOT_MASK, image, ["background", "lesion"], PREPROCESSING)
    values_by_unit = {row["unit"]: row["value"] for row in rows}
    assert values_by_unit["mm²"] == pytest.approx(0.04 * LABEL.sum())
    assert values_by_unit["% of the picture"] == pytest.approx(100 * LABEL.mean())


def test_screenshot_preview_shows_only_roi():
    preview = render_preview(write_screenshot(banner_intensity=255))
    assert preview == render_preview(write_screenshot(banner_intensity=0))
    assert preview.width == preview.height
