"""The shipped weights on real images."""

from functools import cache

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch

from bundles import Segmenter, load_model, load_split
from bundles.config.catalog import BUNDLE_NAMES, BUNDLES_DIR
from bundles.io.image import ImageSource
from bundles.io.reader import read_image
from bundles.utils.device import get_default_device, select_dtype
from tests.utils.phantoms import compute_dice, load_array
from tests.utils.tiny_bundles import run_cli
from tests.utils.training_runs import read_json_file
from tests.utils.volumes import ORIENTATIONS, assert_same_grid

VALIDATION_CASE_COUNTS = {"synapse": 3, "acdc": 18, "busi": 143, "isic": 91, "stare": 4}
PRECISION_CASE_COUNTS = {"synapse": 1, "acdc": 6}  # the 2D datasets are compared on all validation cases
EXTERNAL_CT = "formats/example_ct_sm.nii.gz"
DERMOSCOPY_IMAGE = "formats/dermoscopy_full_size.jpg"
BREAST_MRI = "formats/breast1_image.nrrd"


@cache
def load_segmenter(bundle_name):
    return Segmenter(bundle_name)


@pytest.mark.parametrize("bundle_name", BUNDLE_NAMES)
def test_validation_dice_equals_that_of_the_metadata(bundle_name, real_data_dir):
    layout = bundle_name.split("_")[2]
    validation = load_model(BUNDLES_DIR / bundle_name / "models").metadata.validation
    expected_dice = validation.get("per_site", {}).get(layout, validation["dice"])

    assert run_cli("evaluate", bundle_name, real_data_dir / layout, "--output_dir", "scores") == 0

    summary = read_json_file("scores/summary.json")
    assert summary["cases"] == VALIDATION_CASE_COUNTS[layout]
    assert summary["mean"]["dice"] == pytest.approx(expected_dice, abs=0.01)
    assert summary["mean"]["dice"] > 0.7


@pytest.mark.parametrize(
    ("bundle_name", "relative_path", "is_out_of_distribution"),
    [
        ("fm_unet_busi", DERMOSCOPY_IMAGE, True),
        ("fm_unet_isic", DERMOSCOPY_IMAGE, False),
        ("fm_unet_isic", "sites/breast/images", True),
        ("fm_unet_stare", "sites/hrf/images", False),
        ("fm_unet_stare", DERMOSCOPY_IMAGE, True),
        ("fif_unet_acdc", "sites/sunnybrook/images", False),
        ("fif_unet_acdc", BREAST_MRI, True),
    ],
)
def test_only_out_of_distribution_image_is_flagged(bundle_name, relative_path, is_out_of_distribution, real_data_dir):
    path = real_data_dir / relative_path
    _, assessment = load_segmenter(bundle_name).with_trust(min(path.iterdir()) if path.is_dir() else path)
    assert ("unfamiliar" in assessment.flags) == is_out_of_distribution


def test_at_most_five_percent_of_ultrasound_images_are_flagged(real_data_dir):
    """The threshold is a percentile of in-distribution scores, so a single image may exceed it."""
    results = list(load_segmenter("fm_unet_busi").predict_all(real_data_dir / "sites/breast/images"))
    assert sum("unfamiliar" in result.flags for result in results) <= 0.05 * len(results)


# On such hardware, tests/inferers/test_precision.py still checks bfloat16, by emulation on small inputs.
@pytest.mark.skipif(select_dtype(get_default_device()) == torch.float32, reason="float32 is this hardware's default")
@pytest.mark.parametrize("bundle_name", BUNDLE_NAMES)
def test_reduced_precision_agrees_with_float32(bundle_name, real_data_dir):
    layout = bundle_name.split("_")[2]
    cases = load_split(real_data_dir / layout, bundle_name.startswith("fm"), layout).val

    def segment_cases(segmenter):
        masks = [segmenter(case.image.path).ravel() for case in cases[: PRECISION_CASE_COUNTS.get(layout)]]
        return np.concatenate(masks)

    expected = segment_cases(Segmenter(bundle_name, precision="fp32"))
    assert compute_dice(segment_cases(load_segmenter(bundle_name)), expected) >= 0.995


@pytest.fixture(scope="module")
def external_ct_mask(real_data_dir):
    """The mask, in RAS orientation, of a CT that is not from the Synapse dataset."""
    return load_segmenter("fif_unet_synapse")(real_data_dir / EXTERNAL_CT)


def test_external_ct_has_correct_organ_laterality(external_ct_mask):
    def compute_centroid_x(class_name):
        class_index = load_segmenter("fif_unet_synapse").classes.index(class_name)
        return np.nonzero(external_ct_mask == class_index)[0].mean()

    assert compute_centroid_x("left kidney") < compute_centroid_x("aorta") < compute_centroid_x("right kidney")
    assert compute_centroid_x("spleen") < compute_centroid_x("liver")


def test_external_ct_mask_is_independent_of_axis_order(external_ct_mask, real_data_dir):
    image = nib.load(real_data_dir / EXTERNAL_CT)
    for orientation in ORIENTATIONS[::11]:
        nib.save(image.as_reoriented(orientation), "reoriented.nii")
        mask = load_segmenter("fif_unet_synapse")("reoriented.nii")
        assert np.array_equal(mask, nib.apply_orientation(external_ct_mask, orientation))


def test_jpeg_2000_series_gives_the_mask_of_its_nifti_conversion(real_data_dir):
    series_dir = real_data_dir / "formats/example_ct_dicom"
    sitk.WriteImage(sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(series_dir))), "converted.nii")
    segmenter = load_segmenter("fif_unet_synapse")

    assert run_cli("segment", "fif_unet_synapse", series_dir, "--output_dir", "masks") == 0

    assert_same_grid("masks/example_ct_dicom_seg.nii.gz", "converted.nii")
    mask = load_array("masks/example_ct_dicom_seg.nii.gz")
    assert np.array_equal(mask, segmenter("converted.nii"))
    assert segmenter.classes.index("liver") in mask


def test_transunet_slices_match_their_labels(real_data_dir):
    paths = list((real_data_dir / "formats/transunet_npz").iterdir())
    assert paths
    for path in paths:
        assert compute_dice(load_segmenter("fif_unet_synapse")(path)[..., 0], np.load(path)["label"]) > 0.8


def test_nrrd_mask_is_on_the_input_grid(real_data_dir):
    assert run_cli("segment", "fif_unet_acdc", real_data_dir / BREAST_MRI, "--output_dir", "masks") == 0
    assert_same_grid("masks/breast1_image_seg.nii.gz", real_data_dir / BREAST_MRI)


def test_full_size_photograph_gives_a_full_size_mask(real_data_dir):
    path = real_data_dir / DERMOSCOPY_IMAGE
    mask = load_segmenter("fm_unet_isic")(path)
    assert mask.shape == read_image(ImageSource(path), is_2d=True).shape
    assert 0.005 < mask.mean() < 0.9


def test_demo_segments_vessels_within_the_field_of_view(capsys):
    assert run_cli("demo") == 0
    assert capsys.readouterr().out.strip().endswith("retina_preview.png")
    vessels = load_array("demo/retina_seg.png") > 0
    row_offsets, column_offsets = np.nonzero(vessels) - np.array(vessels.shape)[:, None] / 2
    assert 0.03 < vessels.mean() < 0.15
    assert np.hypot(row_offsets, column_offsets).max() < 0.51 * len(vessels)
