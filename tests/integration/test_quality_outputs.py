"""Confidence and quality flags in `cases.csv` and on the review page."""

import re
import shutil
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from bundles import Segmenter, load_model
from tests.utils.output_capture import capture_in_directory
from tests.utils.output_directories import read_cases, read_review_cases, read_table
from tests.utils.phantoms import create_2d_phantom, create_ct_phantom, create_synthetic_dataset, load_array, save_image
from tests.utils.tiny_bundles import run_cli


def run_segmentation(bundle_root):
    return run_cli("segment", bundle_root, "in", "--output_dir", "out")


def write_inputs():
    save_image("in/lesion.png", create_2d_phantom(100)[0])
    save_image("in/blank.png", (create_2d_phantom(101)[0] // 8 + 55).astype(np.uint8))
    save_image("in/stripes.png", np.tile(np.uint8([0, 255]), (64, 32)))
    Path("in/corrupt.png").write_bytes(b"not an image")


@pytest.fixture(scope="module")
def calibrated_bundle(tiny_bundles, tmp_path_factory):
    directory = tmp_path_factory.mktemp("calibrated")
    bundle_root = shutil.copytree(tiny_bundles["busi"], directory / "fm_unet_busi")
    with capture_in_directory(directory):
        assert run_cli("calibrate", bundle_root, create_synthetic_dataset("busi", "data", range(1, 31))) == 0
    return bundle_root


@pytest.fixture(scope="module")
def segmentation(calibrated_bundle, tmp_path_factory):
    """One run of `medseg segment` on the files of `write_inputs`."""
    directory = tmp_path_factory.mktemp("segmentation")
    with capture_in_directory(directory) as output:
        write_inputs()
        exit_status = run_segmentation(calibrated_bundle)
        rows = read_cases()
    return SimpleNamespace(directory=directory, exit_status=exit_status, output=output.getvalue(), rows=rows)


def test_calibration_preserves_weights(calibrated_bundle, tiny_bundles):
    assert load_model(calibrated_bundle / "models").weights == load_model(tiny_bundles["busi"] / "models").weights


def test_case_table_starts_with_quality_columns(segmentation):
    columns = list(segmentation.rows["lesion"])

    assert columns[:5] == ["case", "bundle", "status", "confidence", "flags"]


def test_in_distribution_image_is_measured_without_flags(segmentation):
    row = segmentation.rows["lesion"]

    assert float(row["confidence"]) > 0.7
    assert row["flags"] == ""
    assert int(row["lesion_area_pixels"]) == np.count_nonzero(load_array(segmentation.directory / "out/lesion_seg.png"))


def test_out_of_distribution_image_is_not_measured(segmentation):
    row = segmentation.rows["stripes"]

    assert (row["confidence"], row["flags"], row["lesion_area_pixels"]) == ("0.0", "unfamiliar", "")


def test_blank_image_is_flagged_with_zero_confidence(segmentation):
    assert float(segmentation.rows["blank"]["confidence"]) == 0
    assert segmentation.rows["blank"]["flags"]


def test_corrupt_file_is_listed_as_rejected(segmentation):
    assert segmentation.exit_status == 1
    assert segmentation.rows["corrupt"]["status"] == "refused"
    assert segmentation.rows["corrupt"]["note"].startswith("corrupt.png: cannot be read")


def test_log_counts_flagged_cases(segmentation):
    assert "2 of 3 cases are flagged" in segmentation.output


def test_review_page_lists_worst_case_first(segmentation):
    with chdir(segmentation.directory):
        case_names = list(read_review_cases())

    assert (case_names[0], case_names[-1]) == ("corrupt", "lesion")


def test_segmenter_confidence_matches_case_table(segmentation, calibrated_bundle):
    _, assessment = Segmenter(calibrated_bundle).with_trust(segmentation.directory / "in/lesion.png")

    assert assessment.confidence == pytest.approx(float(segmentation.rows["lesion"]["confidence"]), abs=0.002)
    assert assessment.flags == ()


def test_rerun_updates_only_modified_cases(calibrated_bundle):
    write_inputs()
    run_segmentation(calibrated_bundle)
    original_rows = read_cases()
    save_image("in/corrupt.png", create_2d_phantom(102)[0])
    save_image("out/stripes_seg.png", create_2d_phantom(1)[1] * 255)

    assert run_segmentation(calibrated_bundle) == 0

    rows = read_cases()
    assert rows["lesion"] == original_rows["lesion"]
    assert rows["corrupt"]["status"] == "segmented"
    assert [rows["stripes"][key] for key in ("status", "confidence", "lesion_area_pixels")] == ["corrected", "", "336"]


@pytest.fixture(scope="module")
def shared_output_dir(tiny_bundles, tmp_path_factory):
    """The output of two uncalibrated bundles, in a directory in which the user had a binary file `cases.csv`."""
    directory = tmp_path_factory.mktemp("two_bundles")
    with capture_in_directory(directory):
        image_path = save_image("in/a.png", create_2d_phantom()[0])
        save_image("in/a.nii.gz", create_ct_phantom()[0])
        Path("out").mkdir()
        shutil.copyfile(image_path, "out/cases.csv")
        assert run_segmentation(tiny_bundles["busi"]) == 0
        assert run_segmentation(tiny_bundles["synapse"]) == 0
    return directory / "out"


def test_user_file_named_like_case_table_is_preserved(shared_output_dir):
    assert (shared_output_dir / "cases.csv").read_bytes() == (shared_output_dir.parent / "in/a.png").read_bytes()


def test_uncalibrated_bundles_have_empty_confidence(shared_output_dir):
    rows = read_table(shared_output_dir / "cases-2.csv")

    assert [(row["bundle"], row["confidence"]) for row in rows] == [("fif_unet_synapse", ""), ("fm_unet_busi", "")]


def test_review_page_links_previews_of_both_bundles(shared_output_dir):
    preview_names = re.findall(r'"([^"]*_preview[^"]*\.png)"', (shared_output_dir / "review.html").read_text())

    assert len(preview_names) == 2
    assert min(Image.open(shared_output_dir / name).width for name in preview_names) > 300
