"""DICOM images in zip archives, compared with their extracted files."""

import shutil
from pathlib import Path

import numpy as np
import pydicom
import pytest

from bundles.io.discovery import find_inputs, resolve_source
from bundles.utils.errors import InputError
from tests.utils.dicom_files import read_all_images, read_single_image, write_stack, write_ultrasound
from tests.utils.exported_files import ALL_FORMATS, run_segment
from tests.utils.phantoms import create_2d_phantom, create_ct_phantom, save_image

VOLUME, _ = create_ct_phantom()
CLIP = np.stack([create_2d_phantom(seed)[0][..., 0] for seed in range(3)])


def create_archive():
    """Pack the directory `study` into `in/study.zip`."""
    return Path(shutil.make_archive("in/study", "zip", "study"))


def read_digests(path, is_2d=False):
    return {name: image.digest for name, image in read_all_images(path, is_2d).items()}


@pytest.mark.parametrize("path", ["in", "in/study.zip"])
def test_single_series_is_named_after_archive(path):
    write_stack("study/DICOM", VOLUME)
    create_archive()
    assert read_digests(path) == {"study": read_single_image("study").digest}


@pytest.mark.parametrize("directories", [("study/a", "study/b"), ("study", "study")])
def test_several_series_have_names_of_extracted_archive(directories):
    for series, directory in enumerate(directories, 1):
        write_stack(directory, VOLUME + series, prefix=f"{series}_", series=series)
    create_archive()
    Path("extracted").mkdir()
    shutil.move("study", "extracted")
    assert read_digests("in") == read_digests("extracted")


def test_2d_images_equal_extracted_files():
    write_ultrasound("study/clip.dcm", CLIP)
    write_ultrasound("study/still.dcm", CLIP[0].astype(np.uint16) * 16)
    create_archive()
    Path("extracted").mkdir()
    shutil.move("study", "extracted")
    assert read_digests("in", is_2d=True) == read_digests("extracted", is_2d=True)


def test_archive_does_not_rename_extracted_series():
    write_stack("study", VOLUME)
    create_archive()
    shutil.move("study", "in/study")
    assert list(read_all_images("in")) == ["study", "study_zip"]


def test_error_names_archive_member():
    path = write_stack("study", VOLUME)[0]
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"in.study\.zip.0: is truncated"):
        read_all_images(create_archive())


def test_other_image_format_is_reported():
    write_stack("study/ct", VOLUME)
    save_image("study/other.nii.gz", VOLUME)
    assert "other.nii.gz" in find_inputs(create_archive(), is_2d=False)[Path("study.zip")].error_message


def test_resolve_source_rejects_several_series():
    write_stack("study/a", VOLUME)
    write_stack("study/b", VOLUME + 1, series=2)
    with pytest.raises(InputError, match="contains 2 images"):
        resolve_source(create_archive(), is_2d=False)


def test_dicom_seg_references_archived_images(tiny_bundles):
    expected_uids = {pydicom.dcmread(path).SOPInstanceUID for path in write_stack("study", VOLUME)}

    run_segment(tiny_bundles["synapse"], create_archive(), "--formats", ALL_FORMATS)

    (series,) = pydicom.dcmread("out/study_seg.dcm").ReferencedSeriesSequence
    assert {item.ReferencedSOPInstanceUID for item in series.ReferencedInstanceSequence} == expected_uids


def test_rerun_reuses_mask(tiny_bundles, capsys):
    write_stack("study", VOLUME)
    run_segment(tiny_bundles["synapse"], create_archive())

    run_segment(tiny_bundles["synapse"], "in")

    assert "1 already finished" in capsys.readouterr().err
