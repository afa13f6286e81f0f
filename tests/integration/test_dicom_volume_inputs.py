"""The `segment` command on DICOM series and studies."""

import gzip
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from pydicom.uid import BasicTextSRStorage, generate_uid

from tests.utils.dicom_files import read_single_image, write_ct_study
from tests.utils.phantoms import (
    AFFINE,
    create_ct_phantom,
    create_mri_phantom,
    load_array,
    write_dicom_file,
    write_dicom_series,
    write_enhanced_dicom,
)
from tests.utils.tiny_bundles import run_cli
from tests.utils.volumes import create_rotated_affine

pytest.importorskip("pydicom", minversion="3")

VOLUME, LABEL = create_ct_phantom()


def list_masks():
    return sorted(path.as_posix() for path in Path("out").rglob("*_seg.*"))


def write_series_among_unrelated_files(affine):
    paths = write_dicom_series("abdomen", VOLUME, affine)
    shutil.copy(paths[0], "abdomen/copy of a slice")
    Path("abdomen/notes.txt").write_text("hello")
    Path("abdomen/Thumbs.db").write_bytes(bytes(300))
    write_dicom_series("abdomen", VOLUME[..., :1], number=9, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_dicom_file("abdomen/report", np.zeros((4, 4), np.uint8), SOPClassUID=BasicTextSRStorage, Modality="SR")


@pytest.mark.parametrize("affine", [AFFINE, create_rotated_affine([12, 0, -8]) @ AFFINE])
def test_shuffled_series_among_unrelated_files_is_segmented(affine, tiny_bundles):
    write_series_among_unrelated_files(affine)
    assert run_cli("segment", tiny_bundles["synapse"], "abdomen", "--output_dir", "out") == 0
    assert list_masks() == ["out/abdomen_seg.nii.gz"]
    assert np.array_equal(load_array("out/abdomen_seg.nii.gz"), LABEL)
    np.testing.assert_allclose(nib.load("out/abdomen_seg.nii.gz").affine, affine, atol=1e-3)


def test_outputs_omit_patient_identifiers(tiny_bundles, capfd):
    write_series_among_unrelated_files(AFFINE)
    assert run_cli("segment", tiny_bundles["synapse"], "abdomen", "--output_dir", "out") == 0
    assert [path for path in Path("out").rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()] == []
    assert b"SECRET" not in gzip.decompress(Path("out/abdomen_seg.nii.gz").read_bytes())
    assert "SECRET" not in "".join(capfd.readouterr())


def test_study_with_non_volume_objects_is_segmented(tiny_bundles):
    write_ct_study("in", VOLUME)
    assert run_cli("segment", tiny_bundles["synapse"], "in", "--output_dir", "out") == 0
    assert np.array_equal(load_array("out/ct_seg.nii.gz"), LABEL)


def test_nested_studies_give_one_mask_per_series(tiny_bundles):
    other_volume, other_label = create_ct_phantom(1)
    write_dicom_series("in/p1/study.1/ct", VOLUME, number=2)
    write_dicom_series("in/p1/study.1/ct", other_volume, number=3)
    write_dicom_series("in/p2/ct.1", other_volume)
    expected_masks = {
        "out/p1/study.1/ct_series2_seg.nii.gz": LABEL,
        "out/p1/study.1/ct_series3_seg.nii.gz": other_label,
        "out/p2/ct.1_seg.nii.gz": other_label,
    }

    assert run_cli("segment", tiny_bundles["synapse"], "in", "--output_dir", "out") == 0

    assert list_masks() == list(expected_masks)
    for path, expected in expected_masks.items():
        assert np.array_equal(load_array(path), expected)


def test_cine_series_gives_4d_mask(tiny_bundles):
    volumes, labels = zip(*map(create_mri_phantom, range(3)), strict=True)
    uid = generate_uid()
    for index, volume in enumerate(volumes):
        write_dicom_series("cine", volume, number=index, uid=uid, SeriesNumber=1, Modality="MR", TriggerTime=30 * index)
    assert run_cli("segment", tiny_bundles["acdc"], "cine", "--output_dir", "out") == 0
    assert np.array_equal(load_array("out/cine_seg.nii.gz"), np.stack(labels, -1))


@pytest.mark.parametrize(
    ("slice_indices", "tilt", "mask_path"),
    [([0, 1, 2, 3, 4, 5], 0.4, "out/series_seg.nrrd"), ([0, 1, 2, 4, 5], 0, "out/series_seg.nii.gz")],
)
def test_tilted_or_non_uniform_series_is_segmented(slice_indices, tilt, mask_path, tiny_bundles):
    write_dicom_series("series", VOLUME[..., slice_indices], slice_positions=slice_indices, tilt=tilt)
    assert run_cli("segment", tiny_bundles["synapse"], "series", "--output_dir", "out") == 0
    mask = read_single_image(mask_path)
    assert np.array_equal(mask.array, LABEL)
    np.testing.assert_allclose(mask.affine[:3, 2], [0, 2 * tilt, 5], atol=1e-3)


def test_enhanced_file_with_wide_gap_is_rejected(tiny_bundles, capsys):
    path = write_enhanced_dicom("ct.dcm", VOLUME, slice_positions=[0, 1, 2, 14, 15, 16])
    assert run_cli("segment", tiny_bundles["synapse"], path) == 1
    assert "gap of 60 mm" in capsys.readouterr().err


@pytest.mark.parametrize("byte_count", [200, 2000])
def test_truncated_last_slice_is_reported(byte_count, tiny_bundles, capsys):
    last_path = write_dicom_series("series", VOLUME)[-1]
    last_path.write_bytes(last_path.read_bytes()[:byte_count])
    assert run_cli("segment", tiny_bundles["synapse"], "series") == 1
    stderr = capsys.readouterr().err
    assert last_path.name in stderr
    assert "truncated" in stderr


def test_2d_bundle_rejects_ct_series(tiny_bundles, capsys):
    write_dicom_series("series", VOLUME)
    assert run_cli("segment", tiny_bundles["busi"], "series") == 1
    assert "contains only volumes" in capsys.readouterr().err
