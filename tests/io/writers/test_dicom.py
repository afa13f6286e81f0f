"""Tests for the patient and study attributes of DICOM SEG and RTSTRUCT files."""

import numpy as np
import pydicom
import pytest

from tests.utils.exported_files import (
    ALL_FORMATS,
    NON_ASCII_PATIENT_NAME,
    STUDY_UIDS,
    convert_with_dcmqi,
    resample_to_reference,
    run_segment,
)
from tests.utils.phantoms import load_array


@pytest.mark.parametrize("file_name", ["ct_seg.dcm", "ct_rtstruct.dcm"])
def test_identifiers_are_copied_from_source_series(file_name, ct_output_dir):
    expected = {"PatientName": NON_ASCII_PATIENT_NAME, **STUDY_UIDS}

    dataset = pydicom.dcmread(ct_output_dir / file_name)

    assert {keyword: dataset.get(keyword) for keyword in expected} == expected


def test_study_date_is_copied_from_source_image(ultrasound_output_dir):
    source = pydicom.dcmread(ultrasound_output_dir.parent / "in/jpeg_clip.dcm")

    dataset = pydicom.dcmread(ultrasound_output_dir / "jpeg_clip_frame001_seg.dcm")

    assert source.StudyDate
    assert (dataset.StudyDate, dataset.StudyTime) == (source.StudyDate, source.StudyTime)


def test_missing_uids_are_generated_consistently(real_data_dir, capsys):
    run_segment("fif_unet_synapse", real_data_dir / "formats/example_ct_dicom", "--formats", ALL_FORMATS)

    assert "has no StudyInstanceUID" in capsys.readouterr().err
    segmentation = pydicom.dcmread("out/example_ct_dicom_seg.dcm")
    structure_set = pydicom.dcmread("out/example_ct_dicom_rtstruct.dcm")
    assert segmentation.StudyInstanceUID == structure_set.StudyInstanceUID
    assert segmentation.FrameOfReferenceUID == structure_set.FrameOfReferenceUID
    mask_path = "out/example_ct_dicom_seg.nii.gz"
    converted_path, _ = convert_with_dcmqi("out/example_ct_dicom_seg.dcm")
    assert load_array(mask_path).any()
    assert np.array_equal(resample_to_reference(converted_path, mask_path), load_array(mask_path))
