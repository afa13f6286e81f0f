"""Tests for how `medseg segment` validates `--formats`, and updates exported files when it runs again."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest

from tests.utils.exported_files import ALL_FORMATS, STUDY_UIDS, rasterize_rtstruct, run_segment
from tests.utils.phantoms import create_2d_phantom, create_ct_phantom, load_array, save_image, write_dicom_series
from tests.utils.tiny_bundles import run_cli

MASK_PATH = "out/ct_seg.nii.gz"


@pytest.fixture
def ct_bundle(tiny_bundles):
    """The CT bundle, with its input series in `ct`."""
    write_dicom_series("ct", create_ct_phantom()[0], **STUDY_UIDS)
    return tiny_bundles["synapse"]


def remove_liver_from_mask():
    mask = load_array(MASK_PATH)
    save_image(MASK_PATH, mask * (mask != 5), nib.load(MASK_PATH).affine)


@pytest.mark.parametrize(
    ("bundle_name", "formats", "expected_message"),
    [
        ("synapse", ALL_FORMATS, "not DICOM:"),
        ("synapse", "rtstuct", "Did you mean"),
        ("busi", "rtstruct", "needs a CT or MRI"),
    ],
)
def test_unsupported_format_is_rejected_before_inference(bundle_name, formats, expected_message, tiny_bundles, capsys):
    image, _ = create_ct_phantom()
    save_image("in/b.nii.gz", image)

    assert run_cli("segment", tiny_bundles[bundle_name], "in", "--output_dir", "out", "--formats", formats) == 1

    assert expected_message in capsys.readouterr().err
    assert not Path("out").exists()


def test_rerun_exports_existing_mask_only_once(ct_bundle):
    run_segment(ct_bundle, "ct")
    run_segment(ct_bundle, "ct", "--formats", ALL_FORMATS)
    original_content = Path("out/ct_seg.dcm").read_bytes()

    run_segment(ct_bundle, "ct", "--formats", ALL_FORMATS)

    assert Path("out/ct_seg.dcm").read_bytes() == original_content


def test_rerun_updates_exports_of_corrected_mask(ct_bundle):
    run_segment(ct_bundle, "ct", "--formats", ALL_FORMATS)
    remove_liver_from_mask()

    run_segment(ct_bundle, "ct")

    assert np.array_equal(rasterize_rtstruct("out/ct_rtstruct.dcm", MASK_PATH), load_array(MASK_PATH))
    assert pydicom.dcmread("out/ct_seg.dcm").SegmentSequence[0].SegmentAlgorithmType == "SEMIAUTOMATIC"


def test_rerun_preserves_edited_export(ct_bundle, capsys):
    run_segment(ct_bundle, "ct", "--formats", "seg_nrrd")
    Path("out/ct.seg.nrrd").write_text("saved by Slicer")
    remove_liver_from_mask()

    run_segment(ct_bundle, "ct")

    assert Path("out/ct.seg.nrrd").read_text() == "saved by Slicer"
    assert "Keeping" in "".join(capsys.readouterr())


def test_new_prediction_removes_outdated_probabilities(tiny_bundles):
    save_image("in/a.png", create_2d_phantom(shape=(90, 70))[0])
    run_segment(tiny_bundles["busi"], "in", "--probabilities")
    assert Path("out/a_prob.tif").exists()

    run_segment(tiny_bundles["busi"], "in", "--tta")

    assert not Path("out/a_prob.tif").exists()
