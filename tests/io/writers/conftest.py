"""Output directories of `medseg segment` that the writer tests share. Tests must not modify them."""

import nibabel as nib
import numpy as np
import pydicom
import pytest
from pydicom.data import get_testdata_file
from pydicom.uid import OphthalmicPhotography8BitImageStorage
from scipy.spatial.transform import Rotation

from tests.utils.dicom_files import create_ultrasound_region, write_cine_slice, write_ultrasound
from tests.utils.exported_files import ALL_FORMATS, NON_ASCII_PATIENT_NAME, STUDY_UIDS, run_segment
from tests.utils.phantoms import (
    AFFINE,
    create_2d_phantom,
    create_ct_phantom,
    create_mri_phantom,
    load_array,
    save_image,
    write_dicom_series,
    write_enhanced_dicom,
)

OBLIQUE_ROTATION = Rotation.from_euler("xyz", (12, -9, 20), degrees=True).as_matrix()
AFFINES = {
    "axial": AFFINE,
    "reversed": AFFINE * [1, 1, -1, 1],
    "oblique": nib.affines.from_matvec(OBLIQUE_ROTATION) @ AFFINE,
}


@pytest.fixture(scope="session", params=AFFINES)
def ct_output_dir(request, tmp_path_factory, tiny_bundles):
    """All formats for the series `../in/ct`, whose liver has a hole."""
    case_dir = tmp_path_factory.mktemp("export")
    image, label = create_ct_phantom()
    x, y = np.argwhere(label[..., 3] == 5).min(0)
    image[x + 3 : x + 6, y + 2 : y + 4] = -1000
    tags = {"SpecificCharacterSet": "ISO_IR 100", "PatientName": NON_ASCII_PATIENT_NAME, **STUDY_UIDS}
    write_dicom_series(case_dir / "in/ct", image, AFFINES[request.param], **tags)
    output_dir = case_dir / "out"
    run_segment(tiny_bundles["synapse"], case_dir / "in/ct", "--formats", ALL_FORMATS, output_dir=output_dir)
    assert set(np.unique(load_array(output_dir / "ct_seg.nii.gz"))) == set(range(9))
    return output_dir


@pytest.fixture(scope="session", params=["tilted", "nonuniform", "enhanced"])
def irregular_ct_export(request, tmp_path_factory, tiny_bundles):
    """The output directory for a CT that is not a regular single-frame series, and the slice positions in voxels."""
    case_dir = tmp_path_factory.mktemp("export")
    image, _ = create_ct_phantom()
    slice_positions = [0, 1, 2, 3, 5, 7] if request.param == "nonuniform" else list(range(6))
    if request.param == "enhanced":
        path = write_enhanced_dicom(case_dir / "in/ct.dcm", image)
        dataset = pydicom.dcmread(path)
        dataset.update(STUDY_UIDS | {"SeriesInstanceUID": "1.2.5"})
        dataset.save_as(path)
    else:
        tilt = 0.7 if request.param == "tilted" else 0.0
        write_dicom_series(case_dir / "in/ct", image, slice_positions=slice_positions, tilt=tilt, **STUDY_UIDS)
    options = ("--formats", ALL_FORMATS, "--probabilities")
    run_segment(tiny_bundles["synapse"], case_dir / "in", *options, output_dir=case_dir / "out")
    return case_dir / "out", slice_positions


@pytest.fixture(scope="session")
def empty_output_dir(tmp_path_factory, tiny_bundles):
    """All formats for the series `ct`, in which the model predicts no foreground."""
    case_dir = tmp_path_factory.mktemp("export")
    image = np.full((44, 36, 6), -1000, np.int16)
    image[5:30, 5:30] = -120
    write_dicom_series(case_dir / "in/ct", image, **STUDY_UIDS)
    run_segment(tiny_bundles["synapse"], case_dir / "in/ct", "--formats", ALL_FORMATS, output_dir=case_dir / "out")
    return case_dir / "out"


@pytest.fixture(scope="session")
def cine_output_dir(tmp_path_factory, tiny_bundles):
    """All formats and the probabilities for the cine MRI `heart`, which has three time frames."""
    case_dir = tmp_path_factory.mktemp("export")
    input_dir = case_dir / "in/heart"
    cine = np.stack([create_mri_phantom(seed)[0] for seed in range(3)], -1)
    for index in range(6):
        write_cine_slice(input_dir, cine[:, :, index], (0, 0, 10 * index), index + 1, FrameOfReferenceUID="1.2")
    options = ("--formats", ALL_FORMATS, "--probabilities")
    run_segment(tiny_bundles["acdc"], input_dir, *options, output_dir=case_dir / "out")
    return case_dir / "out"


def write_jpeg_clip(path):
    """Write the first two frames of pydicom's example of a real ultrasound clip."""
    dataset = pydicom.dcmread(get_testdata_file("examples_ybr_color.dcm"))
    frames = list(pydicom.encaps.generate_frames(dataset.PixelData, number_of_frames=dataset.NumberOfFrames))
    dataset.PixelData = pydicom.encaps.encapsulate(frames[:2])
    dataset.NumberOfFrames = 2
    dataset.save_as(path)


@pytest.fixture(scope="session")
def ultrasound_output_dir(tmp_path_factory, tiny_bundles):
    """DICOM SEG and NRRD files for the 2D images in `../in`. The pixel count of `still` is not a multiple of 8."""
    case_dir = tmp_path_factory.mktemp("ultrasound")
    input_dir = case_dir / "in"
    pixels = create_2d_phantom(shape=(63, 81))[0]
    cine_loop = np.stack([create_2d_phantom(seed)[0][..., 0] for seed in range(2)])
    region = create_ultrasound_region((0, 63), (0, 81), spacing_cm=0.012)
    write_ultrasound(input_dir / "still.dcm", pixels[..., 0], SequenceOfUltrasoundRegions=[region])
    write_ultrasound(input_dir / "cine.dcm", cine_loop, SeriesInstanceUID="1.2")
    fundus_tags = {"SOPClassUID": OphthalmicPhotography8BitImageStorage, "Modality": "OP", "NumberOfFrames": 1}
    write_ultrasound(input_dir / "fundus.dcm", pixels, "RGB", PixelSpacing=[0.02, 0.01], **fundus_tags)
    write_jpeg_clip(input_dir / "jpeg_clip.dcm")
    run_segment(tiny_bundles["busi"], input_dir, "--formats", "dicom_seg,seg_nrrd", output_dir=case_dir / "out")
    return case_dir / "out"


@pytest.fixture
def second_frame_path(cine_output_dir):
    """A NIfTI file with the second time frame of the cine mask."""
    mask_path = cine_output_dir / "heart_seg.nii.gz"
    return save_image("frame.nii.gz", load_array(mask_path)[..., 1], nib.load(mask_path).affine)
