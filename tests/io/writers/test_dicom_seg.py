"""Tests for writing DICOM SEG files, which dcmqi and pydicom read back."""

from contextlib import chdir

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from tests.utils.exported_files import convert_with_dcmqi, resample_to_reference
from tests.utils.label_files import ABDOMINAL_CLASSES
from tests.utils.phantoms import AFFINE, create_ct_phantom, load_array


@pytest.fixture(scope="module")
def dcmqi_output(ct_output_dir, tmp_path_factory):
    """The path of the label map that dcmqi converts the SEG to, and its segment attributes."""
    directory = tmp_path_factory.mktemp("dcmqi")
    with chdir(directory):
        file_name, segment_attributes = convert_with_dcmqi(ct_output_dir / "ct_seg.dcm")
    return directory / file_name, segment_attributes


def test_dcmqi_reads_mask(dcmqi_output, ct_output_dir):
    converted_path, _ = dcmqi_output
    mask_path = ct_output_dir / "ct_seg.nii.gz"

    assert np.array_equal(resample_to_reference(converted_path, mask_path), load_array(mask_path))


def test_dcmqi_reads_segment_attributes(dcmqi_output):
    _, segments = dcmqi_output

    assert [segment["SegmentLabel"] for segment in segments] == list(ABDOMINAL_CLASSES[1:])
    assert {segment["SegmentAlgorithmType"] for segment in segments} == {"AUTOMATIC"}
    assert segments[2]["SegmentedPropertyTypeModifierCodeSequence"]["CodeMeaning"] == "Left"


def test_display_colors_match_seg_nrrd(ct_output_dir):
    highdicom = pytest.importorskip("highdicom")
    slicerio = pytest.importorskip("slicerio")
    slicer_segments = slicerio.read_segmentation(str(ct_output_dir / "ct.seg.nrrd"))["segments"]
    expected_colors = 255 * np.array([segment["color"] for segment in slicer_segments])

    # highdicom decodes the colors, because dcmqi 1.5.7 does not use the D50 white point that DICOM prescribes.
    colors = [
        highdicom.color.CIELabColor.from_dicom_value(segment.RecommendedDisplayCIELabValue).to_rgb()
        for segment in pydicom.dcmread(ct_output_dir / "ct_seg.dcm").SegmentSequence
    ]

    assert np.allclose(colors, expected_colors, atol=1)


def test_frame_references_source_image_at_same_position(ct_output_dir):
    source_headers = map(pydicom.dcmread, (ct_output_dir.parent / "in/ct").iterdir())
    positions_by_uid = {header.SOPInstanceUID: header.ImagePositionPatient for header in source_headers}

    for frame_groups in pydicom.dcmread(ct_output_dir / "ct_seg.dcm").PerFrameFunctionalGroupsSequence:
        source_uid = frame_groups.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID
        assert np.allclose(frame_groups.PlanePositionSequence[0].ImagePositionPatient, positions_by_uid[source_uid])


def test_frames_align_with_acquired_slices(irregular_ct_export):
    output_dir, slice_positions = irregular_ct_export
    _, expected = create_ct_phantom()
    dataset = pydicom.dcmread(output_dir / "ct_seg.dcm")

    actual = np.zeros_like(expected)
    for frame_groups, frame in zip(dataset.PerFrameFunctionalGroupsSequence, dataset.pixel_array, strict=True):
        z_mm = frame_groups.PlanePositionSequence[0].ImagePositionPatient[2]
        slice_index = slice_positions.index(round((z_mm - AFFINE[2, 3]) / AFFINE[2, 2]))
        actual[..., slice_index][frame.T > 0] = frame_groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber

    assert np.array_equal(actual, expected)


def test_cine_mri_has_file_per_time_frame(cine_output_dir, second_frame_path):
    converted_path, _ = convert_with_dcmqi(cine_output_dir / "heart_frame02_seg.dcm")

    assert np.array_equal(resample_to_reference(converted_path, second_frame_path), load_array(second_frame_path))


@pytest.mark.parametrize("stem", ["still", "cine_frame002", "jpeg_clip_frame002", "fundus"])
def test_ultrasound_pixels_equal_mask(stem, ultrasound_output_dir):
    pixels = pydicom.dcmread(ultrasound_output_dir / f"{stem}_seg.dcm").pixel_array

    assert np.array_equal(pixels * 255, load_array(ultrasound_output_dir / f"{stem}_seg.png"))


def test_ultrasound_cine_references_source_frame(ultrasound_output_dir):
    (frame_groups,) = pydicom.dcmread(ultrasound_output_dir / "cine_frame002_seg.dcm").PerFrameFunctionalGroupsSequence

    assert frame_groups.DerivationImageSequence[0].SourceImageSequence[0].ReferencedFrameNumber == 2


def test_empty_mask_is_written(empty_output_dir):
    assert not pydicom.dcmread(empty_output_dir / "ct_seg.dcm").pixel_array.any()


def test_cine_frames_reference_their_own_series(cine_output_dir):
    source_headers = map(pydicom.dcmread, (cine_output_dir.parent / "in/heart").iterdir())
    expected_uids = {
        float(header.ImagePositionPatient[2]): header.SOPInstanceUID
        for header in source_headers
        if header.TriggerTime == 40
    }

    for frame_groups in pydicom.dcmread(cine_output_dir / "heart_frame02_seg.dcm").PerFrameFunctionalGroupsSequence:
        source_uid = frame_groups.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID
        assert source_uid == expected_uids[float(frame_groups.PlanePositionSequence[0].ImagePositionPatient[2])]


def test_highdicom_reads_mask_by_source_instance(ct_output_dir):
    highdicom = pytest.importorskip("highdicom")
    source_headers = map(pydicom.dcmread, (ct_output_dir.parent / "in/ct").iterdir())
    reference = sitk.ReadImage(ct_output_dir / "ct_seg.nii.gz")
    uids = {
        reference.TransformPhysicalPointToIndex(header.ImagePositionPatient)[2]: header.SOPInstanceUID
        for header in source_headers
    }

    segmentation = highdicom.seg.segread(ct_output_dir / "ct_seg.dcm")
    planes = segmentation.get_pixels_by_source_instance([uids[index] for index in sorted(uids)], combine_segments=True)

    assert np.array_equal(planes, sitk.GetArrayFromImage(reference))
