"""Non-ASCII paths under the conditions of Windows: ASCII-only file names in ITK, and no symbolic links."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

from bundles.io import itk_paths
from bundles.io.itk import read_itk
from bundles.utils.errors import UserError

VOXELS = np.arange(24, dtype=np.int16).reshape(2, 3, 4)


@pytest.fixture(autouse=True)
def simulate_windows(monkeypatch):
    def deny_link(*_arguments):
        raise OSError("A required privilege is not held by the client")

    monkeypatch.setattr(itk_paths, "_REQUIRES_ASCII", True)
    monkeypatch.setattr(Path, "symlink_to", deny_link)
    Path("José").mkdir()


@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".mha", ".mhd"])
def test_substitute_is_ascii_with_same_voxels(suffix):
    path = Path(f"José/cœur{suffix}")
    sitk.WriteImage(sitk.GetImageFromArray(VOXELS), path, useCompression=True)

    with itk_paths.open_itk_path(path) as file_name:
        assert all(str(file).isascii() for file in Path(file_name).parent.iterdir())
        assert file_name.isascii()
    assert np.array_equal(read_itk(path).array.T, VOXELS)


def test_non_ascii_temporary_directory_is_avoided(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "José"))
    monkeypatch.setenv("PROGRAMDATA", str(tmp_path))

    with itk_paths.create_itk_directory() as directory:
        assert Path(directory).parent == tmp_path


def test_missing_ascii_directory_names_variable(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "José"))
    monkeypatch.delenv("PROGRAMDATA", raising=False)

    with pytest.raises(UserError, match="TMPDIR"):
        itk_paths.create_itk_directory()
