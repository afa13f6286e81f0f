"""Limits and path handling of zip extraction."""

import tempfile
import zipfile
from pathlib import Path

import pytest

from bundles.io import archive
from bundles.io.archive import extract_archive
from bundles.utils.errors import InputError


@pytest.fixture(autouse=True)
def temporary_dir(tmp_path, monkeypatch):
    (tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    return tmp_path / "temp"


def write_archive(members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile("study.zip", "w", compression) as zip_file:
        for name, content in members.items():
            zip_file.writestr(name, content)
    return Path("study.zip")


def list_extracted_files(path):
    with extract_archive(path) as root:
        return sorted(file.relative_to(root).as_posix() for file in root.rglob("*") if file.is_file())


@pytest.mark.parametrize("name", ["a/b", "a\\b", "/a/b", "C:\\a\\b", "./a/b"])
def test_member_is_extracted_below_root(name):
    assert list_extracted_files(write_archive({name: b"content"})) == ["a/b"]


@pytest.mark.parametrize("name", ["../a", "a/../../b", "..\\a", "a/C:b"])
def test_member_outside_root_is_rejected(name):
    with pytest.raises(InputError, match="points outside"):
        list_extracted_files(write_archive({name: b"content"}))


def test_duplicate_member_is_rejected():
    with pytest.raises(InputError, match="two members"):
        list_extracted_files(write_archive({"a/b": b"1", "a\\b": b"2"}))


@pytest.mark.parametrize(
    ("limit_name", "expected"), [("MAX_MEMBER_COUNT", "3 members"), ("MAX_EXTRACTED_BYTES", "6 bytes")]
)
def test_archive_beyond_limit_is_rejected(limit_name, expected, monkeypatch):
    monkeypatch.setattr(archive, limit_name, 2)
    with pytest.raises(InputError, match=f"{expected}, and the limit is 2"):
        list_extracted_files(write_archive(dict.fromkeys("abc", b"12")))


def test_high_compression_ratio_is_rejected():
    with pytest.raises(InputError, match="compression ratio"):
        list_extracted_files(write_archive({"a": bytes(33 * 2**20)}))


def test_unbounded_compression_method_is_rejected():
    with pytest.raises(InputError, match="compression method"):
        list_extracted_files(write_archive({"a": b"content"}, zipfile.ZIP_BZIP2))


def test_encrypted_archive_is_rejected():
    content = bytearray(write_archive({"a": b"content"}).read_bytes())
    content[content.index(b"PK\1\2") + 8] |= 1  # the flags in the central directory
    Path("study.zip").write_bytes(content)
    with pytest.raises(InputError, match="encrypted"):
        list_extracted_files(Path("study.zip"))


def test_directory_is_removed_after_use(temporary_dir):
    list_extracted_files(write_archive({"a": b"content"}))
    assert not any(temporary_dir.iterdir())


def test_directory_is_removed_after_checksum_error(temporary_dir):
    path = write_archive({"a": b"first", "b": b"second"}, zipfile.ZIP_STORED)
    path.write_bytes(path.read_bytes().replace(b"second", b"edited"))
    with pytest.raises(InputError, match="damaged"):
        list_extracted_files(path)
    assert not any(temporary_dir.iterdir())
