"""Validate each kind of DICOM output with `dciodvfy` from dicom3tools."""

import shutil
import subprocess

import pytest

from tests.utils.dicom_files import write_stack
from tests.utils.exported_files import run_segment
from tests.utils.phantoms import create_ct_phantom

pytestmark = pytest.mark.skipif(not shutil.which("dciodvfy"), reason="dciodvfy (dicom3tools) is not installed")

IOD_NAMES = {"seg": "Segmentation", "rtstruct": "RTStructureSet"}


def assert_conformant(output_dir, stem, file_type):
    """Assert that `dciodvfy` recognizes the type of a file and reports no error."""
    result = subprocess.run(["dciodvfy", output_dir / f"{stem}_{file_type}.dcm"], capture_output=True, check=False)
    lines = result.stderr.decode(errors="replace").splitlines()
    assert IOD_NAMES[file_type] in lines
    assert [line for line in lines if "Error" in line] == []


@pytest.mark.parametrize("file_type", IOD_NAMES)
def test_ct_output_is_conformant(file_type, ct_output_dir):
    assert_conformant(ct_output_dir, "ct", file_type)


@pytest.mark.parametrize("file_type", IOD_NAMES)
def test_irregular_ct_output_is_conformant(file_type, irregular_ct_export):
    assert_conformant(irregular_ct_export[0], "ct", file_type)


@pytest.mark.parametrize("file_type", IOD_NAMES)
def test_empty_mask_output_is_conformant(file_type, empty_output_dir):
    assert_conformant(empty_output_dir, "ct", file_type)


@pytest.mark.parametrize("file_type", IOD_NAMES)
def test_cine_output_is_conformant(file_type, cine_output_dir):
    assert_conformant(cine_output_dir, "heart_frame02", file_type)


@pytest.mark.parametrize("stem", ["still", "cine_frame002", "jpeg_clip_frame002", "fundus"])
def test_2d_output_is_conformant(stem, ultrasound_output_dir):
    assert_conformant(ultrasound_output_dir, stem, "seg")


@pytest.mark.filterwarnings("ignore:Invalid value for VR")
@pytest.mark.parametrize("file_type", IOD_NAMES)
def test_anonymized_series_output_is_conformant(file_type, tiny_bundles, tmp_path):
    tags = {"PatientIdentityRemoved": "YES", "DeidentificationMethod": "", "PatientSex": "U", "StudyDate": "REMOVED"}
    write_stack("ct", create_ct_phantom()[0], **tags)

    run_segment(tiny_bundles["synapse"], "ct", "--formats", "dicom_seg,rtstruct")

    assert_conformant(tmp_path / "out", "ct", file_type)
