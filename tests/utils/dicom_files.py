"""Writers for synthetic DICOM files with explicit slice positions, and readers for input directories."""

from pathlib import Path

import numpy as np
import pydicom
import pytest
from pydicom.uid import (
    CTImageStorage,
    EnhancedMRImageStorage,
    ExplicitVRLittleEndian,
    MRImageStorage,
    MRSpectroscopyStorage,
    SecondaryCaptureImageStorage,
    UltrasoundImageStorage,
    UltrasoundMultiFrameImageStorage,
    XRayRadiationDoseSRStorage,
    generate_uid,
)

from bundles.io.discovery import find_inputs
from bundles.io.reader import read_image

AXIAL = [1, 0, 0, 0, 1, 0]
CORONAL = [1, 0, 0, 0, 0, -1]


def create_dicom_dataset(**tags):
    """Return a pydicom dataset with `tags`, by keyword."""
    dataset = pydicom.Dataset()
    dataset.update(tags)
    return dataset


def write_dicom_instance(path, pixels, photometric="MONOCHROME2", bits=None, **tags):
    """Write `pixels` in DICOM's axis order. The patient name and ID contain SECRET, which tests can search for."""
    dataset = create_dicom_dataset(
        SOPInstanceUID=generate_uid(), StudyInstanceUID="1.2.3", PatientName="SECRET^NAME", PatientID="SECRET"
    )
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    if not hasattr(dataset, "set_pixel_data"):
        pytest.skip("writing these files needs pydicom 3")
    dataset.set_pixel_data(np.ascontiguousarray(pixels), photometric, bits or 8 * pixels.itemsize)
    dataset.update(tags)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return Path(path)


def write_slice(path, pixels, position, series=1, modality="CT", **tags):
    """Write a CT or MR slice with 2 mm pixels. `pixels` has shape (columns, rows), and `position` is LPS in mm."""
    default_tags = {
        "SOPClassUID": CTImageStorage if modality == "CT" else MRImageStorage,
        "Modality": modality,
        "SeriesInstanceUID": f"1.2.3.{series}",
        "SeriesNumber": series,
        "ImagePositionPatient": [round(float(value), 4) for value in position],
        "ImageOrientationPatient": AXIAL,
        "PixelSpacing": [2, 2],
        "SliceThickness": 5,
    }
    return write_dicom_instance(path, pixels.T.astype(np.int16), **default_tags | tags)


def write_stack(directory, volume, slice_positions=None, prefix="", **tags):
    """Write one file for each slice of `volume`, named after its position. The default slice spacing is 5 mm."""
    if slice_positions is None:
        slice_positions = 5 * np.arange(volume.shape[2])
    return [
        write_slice(f"{directory}/{prefix}{z}", volume[..., index], (0, 0, z), **tags)
        for index, z in enumerate(slice_positions)
    ]


def write_ct_study(directory, volume):
    """Write `volume` to `directory`/ct among six objects that are not volumes, and return the names of those."""
    write_stack(f"{directory}/ct", volume)
    write_slice(f"{directory}/ct/undeclared_localizer", volume[..., 0], (0, 0, 0), ImageOrientationPatient=CORONAL)
    write_stack(f"{directory}/scout", volume[..., :2], series=2, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_stack(f"{directory}/capture", volume[..., :2], series=3, SOPClassUID=SecondaryCaptureImageStorage)
    write_stack(f"{directory}/bolus", volume[..., :1], series=4)
    pixels = np.zeros((2, 2), np.uint8)
    write_dicom_instance(f"{directory}/dose", pixels, SOPClassUID=XRayRadiationDoseSRStorage, Modality="SR")
    write_dicom_instance(
        f"{directory}/spectrum", pixels, SOPClassUID=MRSpectroscopyStorage, Modality="MR", PixelData=b""
    )
    return ["undeclared_localizer", "scout", "capture", "bolus", "dose", "spectrum"]


def write_cine_slice(directory, frames, position, series, enhanced=False, **tags):
    """Write `frames`, with shape (columns, rows, frames), as one file for each frame or as one enhanced file."""
    trigger_times = range(0, 40 * frames.shape[2], 40)
    if not enhanced:
        for frame_index, trigger_time in enumerate(trigger_times):
            path = f"{directory}/{series}.{position[2]}.{frame_index}"
            write_slice(path, frames[..., frame_index], position, series, "MR", TriggerTime=trigger_time, **tags)
        return
    shared_groups = create_dicom_dataset(
        PlaneOrientationSequence=[create_dicom_dataset(ImageOrientationPatient=AXIAL)],
        PixelMeasuresSequence=[create_dicom_dataset(PixelSpacing=[2, 2], SliceThickness=5)],
    )
    frame_groups = [
        create_dicom_dataset(
            PlanePositionSequence=[create_dicom_dataset(ImagePositionPatient=list(position))],
            CardiacSynchronizationSequence=[create_dicom_dataset(NominalCardiacTriggerDelayTime=trigger_time)],
        )
        for trigger_time in trigger_times
    ]
    write_dicom_instance(
        f"{directory}/{position[2]}.dcm",
        frames.T.astype(np.uint16),
        SharedFunctionalGroupsSequence=[shared_groups],
        PerFrameFunctionalGroupsSequence=frame_groups,
        SOPClassUID=EnhancedMRImageStorage,
        Modality="MR",
        SeriesInstanceUID=f"1.2.3.{series}",
    )


def write_ultrasound(path, pixels, photometric="MONOCHROME2", bits=None, **tags):
    """Write an ultrasound image or clip."""
    is_clip = pixels.ndim == (3 if photometric.startswith(("MONOCHROME", "PALETTE")) else 4)
    sop_class = UltrasoundMultiFrameImageStorage if is_clip else UltrasoundImageStorage
    default_tags = {"SOPClassUID": sop_class, "Modality": "US"}
    return write_dicom_instance(path, pixels, photometric, bits, **default_tags | tags)


def create_ultrasound_region(rows, columns, spacing_cm=0.01, spatial_format=1):
    """Return an item of SequenceOfUltrasoundRegions. `rows` and `columns` are half-open (start, stop) ranges."""
    return create_dicom_dataset(
        RegionSpatialFormat=spatial_format,
        RegionLocationMinY0=rows[0],
        RegionLocationMaxY1=rows[1] - 1,
        RegionLocationMinX0=columns[0],
        RegionLocationMaxX1=columns[1] - 1,
        PhysicalUnitsXDirection=3,
        PhysicalUnitsYDirection=3,
        PhysicalDeltaX=spacing_cm,
        PhysicalDeltaY=spacing_cm,
    )


def read_all_images(path, is_2d=False, channels=1):
    """Read every image that `segment` would find at `path`, by relative name."""
    inputs = find_inputs(Path(path), is_2d, channels)
    return {name.as_posix(): read_image(source, is_2d, None, channels) for name, source in inputs.items()}


def read_single_image(path, is_2d=False):
    """Read the only image at `path`."""
    (image,) = read_all_images(path, is_2d).values()
    return image
