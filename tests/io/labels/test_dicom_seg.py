"""Tests for reading DICOM SEG objects."""

import numpy as np
import pytest

from bundles.io.labels import IGNORE_INDEX
from tests.utils.label_files import ABDOMINAL_CLASSES, read_dataset_labels, read_volume_label, write_dicom_seg
from tests.utils.phantoms import create_ct_phantom, write_dicom_series

pydicom = pytest.importorskip("pydicom", minversion="3")


@pytest.mark.parametrize("segmentation_type", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_dicom_seg_labels_series_in_same_directory(segmentation_type):
    image, label = create_ct_phantom(shape=(45, 37, 6))  # binary frames of this size are not byte-aligned
    write_dicom_series("data/anna/ct", image)
    masks = {ABDOMINAL_CLASSES[class_index].title(): label == class_index for class_index in (5, 1, 4)}
    write_dicom_seg("data/anna/annotated.dcm", masks, segmentation_type=segmentation_type)

    assert np.array_equal(read_dataset_labels("data", ABDOMINAL_CLASSES), [label * np.isin(label, (1, 4, 5))])


def test_highdicom_segments_are_mapped_by_property_type():
    highdicom = pytest.importorskip("highdicom")
    from pydicom.sr.codedict import codes

    image, label = create_ct_phantom()
    tags = dict.fromkeys(("PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate", "StudyTime"))
    tags |= {"StudyInstanceUID": highdicom.UID(), "FrameOfReferenceUID": highdicom.UID(), "SliceThickness": 5}
    descriptions = [
        highdicom.seg.SegmentDescription(number, f"Segment_{number}", codes.SCT.Organ, organ, "MANUAL")
        for number, organ in enumerate([codes.SCT.Spleen, codes.SCT.Liver], start=1)
    ]
    segmentation = highdicom.seg.Segmentation(
        source_images=[pydicom.dcmread(path) for path in write_dicom_series("ct", image, **tags)],
        pixel_array=np.stack([label.T == 7, label.T == 5], -1),
        segmentation_type="BINARY",
        segment_descriptions=descriptions,
        series_instance_uid=highdicom.UID(),
        series_number=2,
        sop_instance_uid=highdicom.UID(),
        instance_number=1,
        manufacturer="manufacturer",
        manufacturer_model_name="model",
        software_versions="1",
        device_serial_number="1",
    )
    segmentation.save_as("seg.dcm")

    assert np.array_equal(read_volume_label(["seg.dcm"], "ct", ABDOMINAL_CLASSES), label * np.isin(label, (5, 7)))


def test_interpolated_slice_maps_to_ignore_index():
    image, label = create_ct_phantom(shape=(44, 36, 10))
    write_dicom_series("ct", image)[5].unlink()
    label[..., 5] = 0
    path = write_dicom_seg("seg.dcm", {"liver": label == 5})
    expected = np.where(np.arange(10) == 5, IGNORE_INDEX, label * (label == 5))

    assert np.array_equal(read_volume_label([path], "ct", ABDOMINAL_CLASSES), expected)
