"""Discovery and reading of the DICOM images in a zip archive. No extracted file outlives the call that needs it."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from bundles.io.archive import ArchiveSource, extract_archive
from bundles.io.dicom.frames import read_dicom_frame
from bundles.io.dicom.headers import read_image_header
from bundles.io.dicom.series import find_2d_images, find_series
from bundles.io.dicom.volume import read_dicom_volume
from bundles.io.discovery import walk_files
from bundles.io.image import (
    RASTER_SUFFIXES,
    VOLUME_SUFFIXES,
    ImageSource,
    MedicalImage,
    get_file_version,
    get_stem,
    get_suffix,
)
from bundles.io.reader import is_dicom
from bundles.io.unsupported_files import describe_unsupported_file, log_skipped_files
from bundles.utils.errors import InputError

_clip_cache_lock = threading.Lock()


def list_archive_sources(path: Path, is_2d: bool) -> list[ImageSource]:
    """Return a source for each DICOM image in the zip archive `path`.

    A single image is named after the archive. Several have the names that they would have if `study.zip` were
    extracted to `study`. Images in other formats yield one additional source with an error message.

    Raises:
        InputError: if the archive cannot be extracted, or contains no DICOM image of the type that `is_2d` selects.
    """
    with extract_archive(path) as root:
        is_dicom_by_file = {file: is_dicom(file) for file in walk_files(root)}
        dicom_files = [file for file in is_dicom_by_file if is_dicom_by_file[file]]
        other_files = [file for file in is_dicom_by_file if not is_dicom_by_file[file]]
        find_sources = find_2d_images if is_2d else find_series
        extracted_sources = find_sources(dicom_files, log_skipped=True)
        other_images = [file.relative_to(root) for file in other_files if _may_contain_images(file, is_2d)]
    if not extracted_sources:
        expected_type = "2D DICOM images" if is_2d else "DICOM volumes"
        raise InputError(path, f"is an archive without {expected_type}. For other formats, extract it first.")
    log_skipped_files("files that are not DICOM", (path / file.relative_to(root) for file in other_files))
    is_single_image = len(extracted_sources) == 1
    sources: list[ImageSource] = [_create_source(path, root, source, is_single_image) for source in extracted_sources]
    if other_images:
        message = f"is an archive that also contains files such as {other_images[0]}. Extract it to segment those."
        sources.append(ImageSource(path, error_message=message))
    return sources


def read_archived_image(source: ArchiveSource, is_2d: bool) -> MedicalImage:
    """Read a 2D image or a volume from an archive. Its `dicom_images` have paths of the form `study.zip/member`.

    Raises:
        InputError: if the archive or the image is unreadable.
    """
    archive_path = source.files[0]
    content = source.content
    if is_2d and content.frames:
        with _clip_cache_lock:
            frames = _read_clip(archive_path, content.files[0], get_file_version(archive_path))
        return replace(frames[content.frames[0]], path=source.path)
    with _extract_members(archive_path, content.files) as root:
        members = tuple(root / member for member in content.members)
        extracted_source = replace(content, path=source.path if members else root / content.path, members=members)
        image = read_dicom_frame(extracted_source) if is_2d else read_dicom_volume(extracted_source)
        return replace(_detach_image(image, root, archive_path), path=source.path)


def _may_contain_images(path: Path, is_2d: bool) -> bool:
    """Return whether a file that is not DICOM would be segmented or rejected in a directory."""
    expected_suffixes = RASTER_SUFFIXES if is_2d else VOLUME_SUFFIXES
    return get_suffix(path) in expected_suffixes or bool(describe_unsupported_file(path, is_2d))


def _create_source(archive_path: Path, root: Path, source: ImageSource, is_single_image: bool) -> ArchiveSource:
    """Convert a `source` among the files that were extracted to `root`."""
    # Several series at the top level have names beside `root`, such as study_series2.
    content_path = source.path.relative_to(root if source.path.is_relative_to(root) else root.parent)
    content = replace(source, path=content_path, members=tuple(file.relative_to(root) for file in source.members))
    if is_single_image:
        return ArchiveSource(archive_path, (archive_path,), name=Path(root.name), content=content)
    name = source.path.relative_to(root.parent)
    if not source.members:
        name = name.with_name(get_stem(name))
    return ArchiveSource(archive_path / content_path, (archive_path,), name=name, content=content)


@contextmanager
def _extract_members(archive_path: Path, members: tuple[Path, ...]) -> Iterator[Path]:
    """Like `extract_archive`, but an `InputError` about an extracted file names the archive's member instead."""
    with extract_archive(archive_path, members) as root:
        try:
            yield root
        except InputError as error:
            path, message = (str(text).replace(os.fspath(root), os.fspath(archive_path)) for text in error.args)
            raise InputError(path, message) from error.__cause__


def _detach_image(image: MedicalImage, root: Path, archive_path: Path) -> MedicalImage:
    """Return `image` without references to the extracted files in `root`."""
    dicom_images = tuple(
        tuple(dicom_image._replace(path=archive_path / dicom_image.path.relative_to(root)) for dicom_image in volume)
        for volume in image.dicom_images
    )
    # The digest must equal that of the extracted image, which may be among a model's training images.
    legacy_decoder = image.digest_array.view if image.legacy_decoder else None
    return replace(image, dicom_images=dicom_images, legacy_decoder=legacy_decoder)


@lru_cache(1)
def _read_clip(archive_path: Path, member: Path, _file_version: tuple[int, int]) -> list[MedicalImage]:
    """Return all frames of a clip. The cache avoids one extraction for each frame."""
    with _extract_members(archive_path, (member,)) as root:
        frame_count = read_image_header(root / member).frame_count
        frames = (read_dicom_frame(ImageSource(root / member, frames=(index,))) for index in range(frame_count))
        return [_detach_image(frame, root, archive_path) for frame in frames]
