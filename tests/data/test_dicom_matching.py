"""Tests for pairing DICOM SEG and RTSTRUCT files with their series."""

from pathlib import Path

import pytest

from bundles.data.case_discovery import find_cases
from bundles.io.discovery import find_inputs
from bundles.utils.errors import UserError
from tests.utils.annotation_files import write_rtstruct
from tests.utils.dicom_files import create_dicom_dataset
from tests.utils.label_files import write_dicom_seg
from tests.utils.phantoms import create_ct_phantom, save_image, write_dicom_series

pydicom = pytest.importorskip("pydicom", minversion="3")

IMAGE, LABEL = create_ct_phantom()


def write_series(directory, series_uid):
    write_dicom_series(directory, IMAGE, uid=series_uid, FrameOfReferenceUID="1.2.3.4")


def write_label(path, modality, series_uid, **tags):
    if modality == "RTSTRUCT":
        write_rtstruct(path, {"liver": []}, series_uid, **tags)
        return
    dataset = pydicom.dcmread(write_dicom_seg(path, {"liver": LABEL == 5}))
    dataset.ReferencedSeriesSequence = [create_dicom_dataset(SeriesInstanceUID=series_uid)]
    dataset.update(tags)
    dataset.save_as(path)


def get_label_names():
    return {case.name: [label.path.name for label in case.labels] for case in find_cases("data", False)}


@pytest.mark.parametrize("modality", ["SEG", "RTSTRUCT"])
def test_label_in_sibling_directory_selects_referenced_series(modality):
    write_series("data/p1/study/2-arterial", "1.2.1")
    write_series("data/p1/study/3-venous", "1.2.2")
    write_label("data/p1/study/300-Segmentation-1/1-1.dcm", modality, "1.2.2")

    assert get_label_names() == {"p1/study/3-venous": ["1-1.dcm"]}


def test_frame_of_reference_pairs_label_without_series_reference():
    write_series("data/ct", "1.2.1")
    write_label("data/plans/rs.dcm", "RTSTRUCT", None)

    assert get_label_names() == {"ct": ["rs.dcm"]}


@pytest.mark.parametrize("modality", ["SEG", "RTSTRUCT"])
def test_label_of_missing_series_is_not_paired_with_adjacent_series(modality):
    write_series("data/p1/ct", "1.2.1")
    write_label("data/p1/drawn.dcm", modality, "1.2.2")

    with pytest.raises(UserError, match=r"references the series 1\.2\.2"):
        find_cases("data", False)


def test_seg_takes_precedence_over_rtstruct():
    write_series("data/p1/ct", "1.2.1")
    write_label("data/p1/a/first.dcm", "RTSTRUCT", "1.2.1")
    write_label("data/p1/b/second.dcm", "SEG", "1.2.1")

    assert get_label_names() == {"p1/ct": ["second.dcm"]}


@pytest.mark.parametrize("modality", ["SEG", "RTSTRUCT"])
def test_exported_prediction_does_not_label_unlabeled_series(modality):
    write_series("data/p1/ct", "1.2.1")
    write_series("data/p2/ct", "1.2.2")
    write_label("data/p1/drawn.dcm", modality, "1.2.1")
    write_label("data/out/ct.dcm", modality, "1.2.2", Manufacturer="medseg-bundles")

    assert get_label_names() == {"p1/ct": ["drawn.dcm"]}


def test_rtstruct_pairs_with_nifti_by_name():
    save_image("data/images/a.nii.gz", IMAGE)
    write_label("data/labels/a.dcm", "RTSTRUCT", "1.2.1")

    assert get_label_names() == {"a": ["a.dcm"]}


def test_rtstruct_is_not_input_of_segment():
    write_series("data/ct", "1.2.1")
    write_label("data/ct/rs.dcm", "RTSTRUCT", "1.2.1")

    assert list(find_inputs(Path("data"), False)) == [Path("ct")]
