"""Tests for writing class probabilities."""

import nibabel as nib
import numpy as np
import pytest
from PIL import Image, ImageSequence

from tests.utils.exported_files import run_segment
from tests.utils.phantoms import AFFINE, create_2d_phantom, create_ct_phantom, load_array, save_image


def assert_mask_is_argmax(mask, probabilities):
    """Assert that `mask` selects the most probable class, up to the 8-bit quantization of `probabilities`."""
    selected_probabilities = np.take_along_axis(probabilities, mask[..., None], -1)[..., 0]
    assert (selected_probabilities > probabilities.max(-1) - 1.5 / 255).all()


@pytest.fixture(scope="module")
def case_dir(tmp_path_factory, tiny_bundles):
    """A CT with permuted axes and a 2D image in `in`. Their masks are in `out`, with probabilities from a rerun."""
    directory = tmp_path_factory.mktemp("probabilities")
    permuted_affine = AFFINE[:, [2, 0, 1, 3]] * [1, -0.8, 1.1, 1]
    save_image(directory / "in/ct.nii.gz", create_ct_phantom()[0][::-1].transpose(2, 0, 1), permuted_affine)
    save_image(directory / "in/a.png", create_2d_phantom(shape=(90, 70))[0])
    for bundle_name in ("synapse", "busi"):
        run_segment(tiny_bundles[bundle_name], directory / "in", output_dir=directory / "out")
        run_segment(tiny_bundles[bundle_name], directory / "in", "--probabilities", output_dir=directory / "out")
    return directory


@pytest.fixture(params=["nifti", "tiff"])
def prediction(request, case_dir):
    """A mask and its probabilities, with the classes on the last axis."""
    if request.param == "nifti":
        return load_array(case_dir / "out/ct_seg.nii.gz"), load_array(case_dir / "out/ct_prob.nii.gz")
    with Image.open(case_dir / "out/a_prob.tif") as tiff:
        pages = [np.array(page) for page in ImageSequence.Iterator(tiff)]
    return load_array(case_dir / "out/a_seg.png") // 255, np.stack(pages, -1)


def test_probabilities_sum_to_one(prediction):
    _, probabilities = prediction

    assert np.allclose(probabilities.sum(-1), 1, atol=1e-6)


def test_probabilities_are_not_one_hot(prediction):
    _, probabilities = prediction

    assert len(np.unique(probabilities)) > 9


def test_probabilities_match_mask(prediction):
    assert_mask_is_argmax(*prediction)


def test_nifti_probabilities_have_input_affine(case_dir):
    assert np.allclose(nib.load(case_dir / "out/ct_prob.nii.gz").affine, nib.load(case_dir / "in/ct.nii.gz").affine)


def test_probabilities_match_mask_of_irregular_series(irregular_ct_export):
    output_dir, _ = irregular_ct_export

    assert_mask_is_argmax(load_array(output_dir / "ct_seg.nii.gz"), load_array(output_dir / "ct_prob.nii.gz"))


def test_probabilities_match_mask_of_cine_mri(cine_output_dir):
    mask = load_array(cine_output_dir / "heart_seg.nii.gz")

    assert_mask_is_argmax(mask, load_array(cine_output_dir / "heart_prob.nii.gz"))
