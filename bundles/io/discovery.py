"""Discovery of the images in an input directory."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from bundles.io.archive import ArchiveSource, is_zip_archive
from bundles.io.channel_files import Channels, count_channels, group_channel_files
from bundles.io.image import (
    DICOM_SUFFIXES,
    RASTER_SUFFIXES,
    VOLUME_SUFFIXES,
    ImageSource,
    get_stem,
    get_suffix,
    is_video,
)
from bundles.io.naming import LABEL_PREFIX, LABEL_SUFFIX, OBSERVER_SUFFIX, is_label_directory
from bundles.io.reader import format_read_error, is_dicom
from bundles.io.single_slice import is_single_slice
from bundles.io.source_names import assign_unique_names
from bundles.io.unsupported_files import describe_unsupported_file, find_detached_data_files, log_skipped_files
from bundles.utils.errors import InputError
from bundles.utils.files import exists, is_dir

_NON_IMAGE_STEM = re.compile(r"^label\d+$|_(preview|prob|rtstruct|superpixels|attribute_\w+)$", re.IGNORECASE)


def walk_files(directory: Path, on_error: Callable[[OSError], None] | None = None) -> Iterator[Path]:
    """Yield the files below `directory` in sorted order, except hidden files and `__MACOSX` directories.

    Args:
        directory: root of the search. Symbolic links are followed, and each directory is visited once.
        on_error: called with the error for each directory that cannot be listed.

    Raises:
        InputError: if a directory cannot be listed and `on_error` is None.
    """
    visited_paths = set()
    error_handler = on_error or _raise_listing_error
    for parent, directory_names, file_names in os.walk(directory, onerror=error_handler, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited_paths:
            directory_names.clear()
            continue
        visited_paths.add(real_path)
        directory_names[:] = sorted(name for name in directory_names if not name.startswith(".") and name != "__MACOSX")
        parent_path = Path(parent)
        yield from (parent_path / name for name in sorted(file_names) if not name.startswith("."))


def collect_sources(files: Iterable[Path], is_2d: bool, channels: Channels = 1) -> list[ImageSource]:
    """Group `files` into image sources: one for each image file, DICOM volume or frame of a 2D DICOM clip.

    Args:
        files: candidate files. Those that are not images of the expected dimensionality are ignored.
        is_2d: whether to collect 2D images rather than volumes.
        channels: the model's channel count, or the names of its MRI sequences. With several channels, files that
            differ only in nnU-Net's channel suffix (_0000, _0001, ...) or in those names form one source.
    """
    sources, _ = _classify_files(files, is_2d, channels, log_skipped=False)
    return sources


def list_file_sources(path: Path, is_2d: bool, channels: Channels = 1) -> list[ImageSource]:
    """Return the images in one file: a single image, the frames of a clip, or the echoes of an enhanced DICOM file.

    If `path` holds one channel, its source includes the sibling files with the other channels. For `is_2d` and
    `channels`, see `collect_sources`.

    Raises:
        InputError: if `path` is an archive or a DICOMDIR with several independent images.
    """
    if is_zip_archive(path) or _is_dicomdir(path):
        sources = list(find_inputs(path, is_2d).values())
        contents = [source.content if isinstance(source, ArchiveSource) else source for source in sources]
        if len({content.files for content in contents}) > 1:
            raise InputError(path, f"contains {len(sources)} images, expected 1. Pass the path of one image.")
        return sources
    if _is_package(path, is_2d):
        return _list_packaged_sources(path, is_2d)
    suffix = get_suffix(path)
    if count_channels(channels) > 1 and suffix in VOLUME_SUFFIXES and exists(path):
        siblings = [ImageSource(file) for file in sorted(path.parent.iterdir()) if get_suffix(file) == suffix]
        sources = [source for source in group_channel_files(siblings, channels) if path in source.files]
        return sources or [ImageSource(path)]  # a sequence that the model does not take
    if suffix in RASTER_SUFFIXES + VOLUME_SUFFIXES:
        return [ImageSource(path)]
    sources, other_files = _classify_files([path], is_2d, channels=1, log_skipped=False)
    if other_files:
        return [ImageSource(path, error_message=describe_unsupported_file(path, is_2d))]
    return sources if len(sources) > 1 else [ImageSource(path)]


def resolve_source(path: Path, is_2d: bool, channels: Channels = 1) -> ImageSource:
    """Return the single image at `path`, which is a file, or a directory, archive or DICOMDIR with one series.

    For `is_2d` and `channels`, see `collect_sources`.

    Raises:
        InputError: if a directory does not contain exactly one image.
    """
    if not is_dir(path) and (is_zip_archive(path) or _is_dicomdir(path)):
        source, *other_frames = list_file_sources(path, is_2d)
        if other_frames:
            raise InputError(path, f"contains a clip of {len(other_frames) + 1} frames, expected a single 2D image.")
        return source
    if not is_dir(path):
        return list_file_sources(path, is_2d, channels)[0] if count_channels(channels) > 1 else ImageSource(path)
    sources = collect_sources(walk_files(Path(os.path.abspath(path))), is_2d, channels)
    if not sources:
        find_inputs(path, is_2d, channels)  # logs the skipped files, and raises an error that names the cause
    if len(sources) != 1:
        raise InputError(path, f"is a directory with {len(sources)} images, expected 1. Pass the path of one image.")
    return sources[0]


def find_inputs(path: Path, is_2d: bool, channels: Channels = 1) -> dict[Path, ImageSource]:
    """Find the images to segment in the file or directory `path`, excluding labels and earlier outputs.

    `path` may also be a zip archive or a DICOMDIR. Every skipped file is logged.
    For `is_2d` and `channels`, see `collect_sources`.

    Returns:
        The sources by unique relative name. Unreadable directories and files in unsupported formats are
        included, with `error_message` set.

    Raises:
        InputError: if `path` does not exist or contains no image to segment.
    """
    if not exists(path):
        raise InputError(path, "does not exist.")
    if not is_dir(path):
        return _find_file_inputs(path, is_2d, channels)

    root = Path(os.path.abspath(path))
    listing_errors: list[OSError] = []
    files = list(walk_files(root, listing_errors.append))
    label_files = _find_label_files(files, root)
    log_skipped_files("files that are named like labels or earlier outputs", label_files)
    excluded_files = set(label_files)
    candidate_files = [file for file in files if file not in excluded_files]

    sources, other_files = _classify_files(candidate_files, is_2d, channels, log_skipped=True)
    sources += (ImageSource(Path(error.filename), error_message=format_read_error(error)) for error in listing_errors)
    log_skipped_files(
        f"{_format_image_type(not is_2d)}, since this bundle segments {_format_image_type(is_2d)}",
        (file for file in other_files if get_suffix(file)),
    )
    unknown_files = []
    for file in other_files:
        if _is_package(file, is_2d):
            sources += _list_packaged_sources(file, is_2d)
        elif not get_suffix(file):
            unknown_files.append(file)
    if unknown_files:
        data_files = find_detached_data_files(files)
        sources += _create_unsupported_sources([file for file in unknown_files if file not in data_files], is_2d)
    if not sources:
        raise InputError(path, _describe_missing_inputs(candidate_files, label_files, is_2d))
    return assign_unique_names(root, sources)


def _find_file_inputs(path: Path, is_2d: bool, channels: Channels) -> dict[Path, ImageSource]:
    """Return the result of `find_inputs` for a file."""
    if _is_package(path, is_2d):
        return assign_unique_names(path.parent, _list_packaged_sources(path, is_2d))
    if not _is_dicomdir(path):
        return assign_unique_names(path.parent, list_file_sources(path, is_2d, channels))
    from bundles.io.dicom.dicomdir import select_indexed_files

    index_path = Path(os.path.abspath(path))
    files = select_indexed_files(index_path, walk_files(index_path.parent, on_error=lambda _error: None))
    sources, _ = _classify_files(files, is_2d, channels=1, log_skipped=True)
    if not sources:
        raise InputError(path, _describe_missing_inputs(files, [], is_2d))
    return assign_unique_names(index_path.parent, sources)


def _is_dicomdir(path: Path) -> bool:
    """Return whether `path` has the name of the index of a DICOM medium."""
    return path.name.upper() == "DICOMDIR"


def _is_package(path: Path, is_2d: bool) -> bool:
    """Return whether `path` is a zip archive or, if `is_2d`, a video."""
    return is_zip_archive(path) or (is_2d and is_video(path))


def _list_packaged_sources(path: Path, is_2d: bool) -> list[ImageSource]:
    """Return the images in an archive or a video, or one source with an error message."""
    from bundles.io.dicom.archived_images import list_archive_sources
    from bundles.io.video import list_video_sources

    try:
        return list_archive_sources(path, is_2d) if is_zip_archive(path) else list_video_sources(path)
    except InputError as error:
        return [ImageSource(path, error_message=error.args[1])]


def _select_single_slices(files: list[Path], include_corrupt: bool) -> set[Path]:
    """Return the 2D images in a volume format. Corrupt files count beside such images, or if `include_corrupt`."""
    single_slices = set()
    corrupt_files = set()
    for path in files:
        try:
            if not path.name.lower().endswith(".seg.nrrd") and is_single_slice(path):
                single_slices.add(path)
        except InputError:  # reading the source reports it
            corrupt_files.add(path)
    return single_slices | corrupt_files if single_slices or include_corrupt else single_slices


def _raise_listing_error(error: OSError) -> None:
    """Raise `InputError` for a directory that exists but cannot be listed."""
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise InputError(error.filename, format_read_error(error)) from error


def _classify_files(
    files: Iterable[Path], is_2d: bool, channels: Channels, log_skipped: bool
) -> tuple[list[ImageSource], list[Path]]:
    """Return the result of `collect_sources`, and the files that are neither DICOM nor of the expected image type."""
    expected_suffixes = RASTER_SUFFIXES if is_2d else VOLUME_SUFFIXES
    files = list(files)
    single_slices = _select_single_slices(files, include_corrupt=log_skipped) if is_2d else set()
    sources = []
    unreadable_sources = []
    dicom_files = []
    other_files = []
    for path in files:
        try:
            if get_suffix(path) in expected_suffixes or path in single_slices:
                sources.append(ImageSource(path))
            elif is_dicom(path):
                dicom_files.append(path)
            else:
                other_files.append(path)
        except OSError as error:
            unreadable_sources.append(ImageSource(path, error_message=format_read_error(error)))
    if not is_2d:
        sources = group_channel_files(sources, channels)
    if not dicom_files:
        return sources + unreadable_sources, other_files

    from bundles.io.dicom.series import find_2d_images, find_series

    if is_2d:
        return sources + find_2d_images(dicom_files, log_skipped) + unreadable_sources, other_files
    # An unreadable file without an alphabetic extension may be a slice of the series in its directory.
    dicom_directories = {path.parent for path in dicom_files}
    unrelated_sources = []
    for source in unreadable_sources:
        if source.path.parent in dicom_directories and not source.path.suffix[1:].isalpha():
            dicom_files.append(source.path)
        else:
            unrelated_sources.append(source)
    return sources + find_series(dicom_files, log_skipped) + unrelated_sources, other_files


def _find_label_files(files: list[Path], root: Path) -> list[Path]:
    """Return the labels and earlier outputs among `files`. The name of `root` itself is ignored."""
    label_files = []
    prefixed_files = []
    has_images = False
    for path in files:
        suffix = get_suffix(path)
        if not suffix:
            continue
        stem = get_stem(path)
        has_label_name = any(pattern.search(stem) for pattern in (LABEL_SUFFIX, OBSERVER_SUFFIX, _NON_IMAGE_STEM))
        if has_label_name or is_label_directory(path.parts[len(root.parts) : -1]):
            label_files.append(path)
        elif suffix not in DICOM_SUFFIXES and LABEL_PREFIX.match(stem):
            prefixed_files.append(path)
        else:
            has_images = True
    # A name such as seg_01 indicates a label only if another file can be its image.
    return label_files + prefixed_files if has_images else label_files


def _create_unsupported_sources(files: list[Path], is_2d: bool) -> list[ImageSource]:
    """Return a source with an error message for each file that may contain images, and log the other files."""
    error_messages = {file: describe_unsupported_file(file, is_2d) for file in files}
    log_skipped_files("files that are not images", (file for file, message in error_messages.items() if not message))
    return [ImageSource(file, error_message=message) for file, message in error_messages.items() if message]


def _format_image_type(is_2d: bool) -> str:
    """Return the plural noun for an image type in messages."""
    return "2D images" if is_2d else "volumes"


def _describe_missing_inputs(candidate_files: list[Path], label_files: list[Path], is_2d: bool) -> str:
    """Return the error message for a directory that contains no image to segment."""
    expected_type = _format_image_type(is_2d)
    if collect_sources(candidate_files, not is_2d):
        return f"contains only {_format_image_type(not is_2d)}, but this bundle segments {expected_type}."
    if not is_2d and (dicom_files := [file for file in candidate_files if is_dicom(file)]):
        return (
            f"contains no volumes to segment. Its DICOM files, such as {dicom_files[0]}, are projections (MIP), "
            "localizers or other non-volume data, as the log shows. Export the original CT or MR slices."
        )
    if label_files:
        return (
            f"contains no {expected_type} to segment, only files that are named like labels, such as "
            f"{label_files[0]}. If they are images, pass their directory or the file itself as the input."
        )
    if candidate_files:
        return f"contains no {expected_type} to segment. The log names the files that were skipped."
    return "is an empty directory."
