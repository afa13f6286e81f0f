"""Export masks with `medseg segment`, and read the exported files with third-party readers."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK as sitk

from tests.utils.tiny_bundles import run_cli

ALL_FORMATS = "seg_nrrd,dicom_seg,rtstruct"
STUDY_UIDS = {"StudyInstanceUID": "1.2.3", "FrameOfReferenceUID": "1.2.3.4"}
NON_ASCII_PATIENT_NAME = "Jörg^A"


def run_segment(bundle_dir, input_path, *options, output_dir="out"):
    """Run `medseg segment`, and assert that it succeeds."""
    assert run_cli("segment", bundle_dir, input_path, "--output_dir", output_dir, *options) == 0


def resample_to_reference(path, reference_path):
    """Return the label file `path` on the grid of `reference_path` as an (X, Y, Z) array, using SimpleITK."""
    reference = sitk.ReadImage(reference_path)
    resampled = sitk.Resample(sitk.ReadImage(path), reference, interpolator=sitk.sitkNearestNeighbor)
    return sitk.GetArrayFromImage(resampled).T


def convert_with_dcmqi(path):
    """Convert a DICOM SEG into the working directory. Return the label map's path and the segment attributes."""
    executable = Path(sys.executable).with_name("segimage2itkimage")
    subprocess.run([executable, "--inputDICOM", path, "--outputDirectory", ".", "--mergeSegments"], check=True)
    return "1.nrrd", json.loads(Path("meta.json").read_text())["segmentAttributes"][0]


def rasterize_rtstruct(path, reference_path):
    """Fill each contour separately on the grid of `reference_path`, like a program that does not support holes."""
    from skimage.draw import polygon2mask

    reference = sitk.ReadImage(reference_path)
    mask = np.zeros(reference.GetSize(), np.uint8)
    for roi in pydicom.dcmread(path).ROIContourSequence:
        for contour in roi.ContourSequence:
            points = np.reshape(contour.ContourData, (-1, 3)).astype(float).tolist()
            indices = np.array([reference.TransformPhysicalPointToContinuousIndex(point) for point in points])
            assert np.ptp(indices[:, 2]) < 1e-3
            plane = mask[..., round(indices[0, 2])]
            plane[polygon2mask(plane.shape, indices[:, :2])] = roi.ReferencedROINumber
    return mask
