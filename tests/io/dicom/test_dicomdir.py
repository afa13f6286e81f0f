"""A DICOMDIR as the input path."""

from pathlib import Path

import pytest
from pydicom.fileset import FileSet

from bundles.utils.errors import InputError
from tests.utils.dicom_files import read_all_images, read_single_image, write_stack
from tests.utils.phantoms import create_ct_phantom

VOLUME, _ = create_ct_phantom()


@pytest.fixture
def index_path():
    file_set = FileSet()
    for path in write_stack("ct", VOLUME, StudyID="1", StudyDate="20000101", StudyTime="120000", InstanceNumber=1):
        file_set.add(path)
    file_set.write("medium")
    return Path("medium/DICOMDIR")


def test_listed_series_is_read(index_path):
    write_stack("medium/unlisted", VOLUME + 1, series=2)
    assert read_single_image(index_path).digest == read_single_image("ct").digest


def test_names_equal_those_of_directory(index_path):
    assert list(read_all_images(index_path)) == list(read_all_images("medium"))


def test_lowercase_file_names_are_matched(index_path):
    for path in sorted(Path("medium").rglob("*"), reverse=True):
        path.rename(path.with_name(path.name.lower()))
    assert read_single_image(index_path.with_name("dicomdir")).digest == read_single_image("ct").digest


def test_missing_file_is_rejected(index_path):
    max(Path("medium").rglob("IM*")).unlink()
    with pytest.raises(InputError, match="6 files, of which 1 are missing"):
        read_all_images(index_path)
