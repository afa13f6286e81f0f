"""Tests for writing RTSTRUCT files, which pydicom and scikit-image read back."""

import numpy as np
import pydicom

from tests.utils.exported_files import rasterize_rtstruct
from tests.utils.label_files import ABDOMINAL_CLASSES
from tests.utils.phantoms import load_array


def test_filled_contours_equal_mask(ct_output_dir):
    mask_path = ct_output_dir / "ct_seg.nii.gz"

    assert np.array_equal(rasterize_rtstruct(ct_output_dir / "ct_rtstruct.dcm", mask_path), load_array(mask_path))


def test_roi_names_are_class_names(ct_output_dir):
    rois = pydicom.dcmread(ct_output_dir / "ct_rtstruct.dcm").StructureSetROISequence

    assert [roi.ROIName for roi in rois] == list(ABDOMINAL_CLASSES[1:])


def test_cine_mri_has_file_per_time_frame(cine_output_dir, second_frame_path):
    mask = rasterize_rtstruct(cine_output_dir / "heart_frame02_rtstruct.dcm", second_frame_path)

    assert np.array_equal(mask, load_array(second_frame_path))


def test_empty_mask_has_no_contours(empty_output_dir):
    rois = pydicom.dcmread(empty_output_dir / "ct_rtstruct.dcm").ROIContourSequence

    assert not any("ContourSequence" in roi for roi in rois)
