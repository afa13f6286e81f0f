"""Error messages of `segment` for corrupt, unreadable and unsupported files."""

import gzip
import os
import zipfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from tests.utils.corrupt_files import deny_access, truncate_file, write_text_file
from tests.utils.phantoms import AFFINE, create_2d_phantom, create_ct_phantom, save_image
from tests.utils.tiny_bundles import run_cli

VOLUME, LABEL = create_ct_phantom()
IMAGE_2D, _ = create_2d_phantom(shape=(60, 90))
OVERSIZED_NRRD = "NRRD0004\ntype: short\ndimension: 3\nsizes: 9000 9000 9000\nendian: little\nencoding: raw\n\nxx"


def write_oversized_nifti():
    header = nib.Nifti1Image(VOLUME, AFFINE).header
    header.set_data_shape((30000, 30000, 30000))
    path = Path("oversized.nii.gz")
    path.write_bytes(gzip.compress(header.binaryblock + bytes(100)))
    return path


def write_volume_with_itk(name):
    sitk.WriteImage(sitk.ReadImage(str(save_image("ct.nii", VOLUME))), name)
    return Path(name)


def write_multipage_tiff():
    return save_image("pages.tif", Image.fromarray(IMAGE_2D), save_all=True, append_images=[Image.fromarray(IMAGE_2D)])


# The bundle, a function that writes the input, and the expected cause in the error message.
INVALID_INPUTS = [
    ("synapse", lambda: truncate_file(save_image("a.nii", VOLUME)), "truncated"),
    ("synapse", lambda: truncate_file(save_image("a.nii.gz", VOLUME)), "truncated"),
    ("synapse", lambda: truncate_file(write_volume_with_itk("a.nrrd")), "truncated"),
    ("synapse", lambda: truncate_file(write_volume_with_itk("a.mha")), "truncated"),
    ("synapse", lambda: write_text_file("empty.nii.gz", ""), "is empty"),
    ("synapse", lambda: write_text_file("html.nii", "<html>" * 200), "cannot be read"),
    ("synapse", lambda: write_text_file("notes.txt", "hello"), "no known format"),
    ("synapse", lambda: save_image("nan.nii", np.where(LABEL == 3, np.nan, VOLUME)), "NaN"),
    ("synapse", lambda: save_image("photo.png", LABEL[..., 0]), "is a 2D image"),
    ("synapse", lambda: save_image("unit_range.nii", LABEL / 8), "Hounsfield"),
    ("synapse", lambda: save_image("uint8.nii", LABEL * 31), "Hounsfield"),
    ("synapse", lambda: save_image("zscore.nii", (VOLUME - VOLUME.mean()) / VOLUME.std()), "Hounsfield"),
    ("synapse", lambda: save_image("coarse.nii", VOLUME, np.diag([900, 900, 1, 1])), "voxel size"),
    ("synapse", write_oversized_nifti, "too large"),
    ("synapse", lambda: write_text_file("oversized.nrrd", OVERSIZED_NRRD), "too large"),
    ("synapse", lambda: Path("missing.nii"), "does not exist"),
    ("busi", lambda: truncate_file(save_image("a.png", IMAGE_2D)), "truncated"),
    ("busi", lambda: truncate_file(save_image("a.jpg", IMAGE_2D)), "truncated"),
    ("busi", lambda: write_text_file("empty.png", ""), "is empty"),
    ("busi", lambda: write_text_file("oversized.ppm", "P6 11500 11500 255 xx"), "too large"),
    ("busi", lambda: write_text_file("above_pillow_limit.ppm", "P6 90000 90000 255 xx"), "too large"),
    ("busi", lambda: save_image("nan.tif", np.full((20, 20), np.nan, np.float32)), "NaN"),
    ("busi", lambda: save_image("ct.nii.gz", VOLUME), "is a volume"),
    ("busi", write_multipage_tiff, "2 pages"),
]


@pytest.mark.parametrize(("bundle_name", "write_input", "expected_cause"), INVALID_INPUTS)
def test_invalid_input_is_rejected_with_its_cause(bundle_name, write_input, expected_cause, tiny_bundles, capsys):
    path = write_input()

    assert run_cli("segment", tiny_bundles[bundle_name], path, "--output_dir", "out") == 1

    stderr = capsys.readouterr().err
    assert path.name in stderr
    assert expected_cause in stderr
    assert "Traceback" not in stderr
    assert {file.name for file in Path().glob("out/[!.]*")} <= {"cases.csv", "review.html"}


def test_archive_fails_without_blocking_other_inputs(tiny_bundles, capsys):
    path = save_image("in/ct.nii.gz", VOLUME)
    with zipfile.ZipFile("in/study.zip", "w") as archive:
        archive.write(path)
    assert run_cli("segment", tiny_bundles["synapse"], "in", "--output_dir", "out") == 1
    assert "study.zip: is an archive" in capsys.readouterr().err
    assert Path("out/ct_seg.nii.gz").exists()


def test_unsupported_format_fails_without_blocking_other_inputs(tiny_bundles, capsys):
    save_image("in/a.png", IMAGE_2D)
    Path("in/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    assert run_cli("segment", tiny_bundles["busi"], "in", "--output_dir", "out") == 1
    assert "phone.HEIC" in capsys.readouterr().err
    assert Path("out/a_seg.png").exists()


def test_unreadable_directory_fails_without_blocking_other_inputs(tiny_bundles, monkeypatch, capsys):
    save_image("in/readable/a.png", IMAGE_2D)
    save_image("in/unreadable/b.png", IMAGE_2D)
    deny_access(monkeypatch, os, "scandir", "unreadable")
    assert run_cli("segment", tiny_bundles["busi"], "in", "--output_dir", "out") == 1
    assert "unreadable: cannot be read (Permission denied)" in capsys.readouterr().err
    assert Path("out/readable/a_seg.png").exists()
