"""Conversion of a list of DICOM files to named image sources."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from bundles.io.dicom.headers import DicomHeader, read_header
from bundles.io.dicom.planes import Plane, RepeatedSliceSource, SkippedFiles, Stack, read_planes
from bundles.io.dicom.stacks import find_stacks
from bundles.io.image import ImageSource, create_frame_sources, get_stem
from bundles.io.unsupported_files import log_skipped_files
from bundles.utils.errors import InputError

_TOMOGRAPHIC_MODALITIES = ("CT", "MR", "PT", "NM")


def find_series(files: Iterable[Path], log_skipped: bool = False) -> list[ImageSource]:
    """Return a source for each CT or MR volume among `files`.

    A corrupt file is added to every series in its directory, or becomes a separate source if there is none, so that
    reading reports it.

    Args:
        files: DICOM files.
        log_skipped: whether to log the files that belong to no volume.
    """
    planes: list[Plane] = []
    other_files: SkippedFiles = defaultdict(list)
    corrupt_files_by_directory: dict[Path, list[Path]] = defaultdict(list)
    for path in files:
        try:
            header = read_header(path, for_decoding=False)
            if header.is_image and not header.is_2d:
                planes += read_planes(header)
            else:
                other_files[_describe_file_type(header)].append(path)
        except InputError:
            corrupt_files_by_directory[path.parent].append(path)
    stacks, skipped_files = find_stacks(planes)
    if log_skipped:
        _log_skip_reasons(other_files | skipped_files)

    sources = []
    affected_directories = set()
    for stack, name in zip(stacks, _assign_names(stacks), strict=True):
        headers = list({plane.header.path: plane.header for plane in stack.planes}.values())
        members = tuple(header.path for header in headers)
        frames = _compute_frame_indices(stack, headers)
        if name == members[0]:
            sources.append(ImageSource(name, frames=frames))
            continue
        # A corrupt file could belong to any series in its directory, so each of them may be incomplete.
        for directory in sorted({header.directory for header in headers} & corrupt_files_by_directory.keys()):
            affected_directories.add(directory)
            members += tuple(corrupt_files_by_directory[directory])
        if stack.superseded_files:
            sources.append(RepeatedSliceSource(name, members, frames=frames, superseded_files=stack.superseded_files))
        else:
            sources.append(ImageSource(name, members, frames=frames))
    for directory, corrupt_files in corrupt_files_by_directory.items():
        if directory not in affected_directories:
            sources += map(ImageSource, corrupt_files)
    return sources


def find_2d_images(files: Iterable[Path], log_skipped: bool = False) -> list[ImageSource]:
    """Return a source for each 2D image and each frame of a clip among `files`.

    A corrupt file also becomes a source, so that reading reports it.

    Args:
        files: DICOM files.
        log_skipped: whether to log the files that are not 2D images.
    """
    sources: list[ImageSource] = []
    skipped_files: SkippedFiles = defaultdict(list)
    for path in files:
        try:
            header = read_header(path, for_decoding=False)
        except InputError:
            sources.append(ImageSource(path))
            continue
        if not header.is_image or not header.is_2d or header.tags.get("Modality") in _TOMOGRAPHIC_MODALITIES:
            skipped_files[_describe_file_type(header)].append(path)
        elif header.frame_count == 1 or not header.is_complete:
            sources.append(ImageSource(path))
        else:
            sources += create_frame_sources(path, get_stem(path), header.frame_count)
    if log_skipped:
        _log_skip_reasons(skipped_files)
    return sources


def _compute_frame_indices(stack: Stack, headers: list[DicomHeader]) -> tuple[int, ...]:
    """Return `ImageSource.frames` for a stack whose files have `headers`."""
    first_frame_indices = {}
    total_frame_count = 0
    for header in headers:
        first_frame_indices[header.path] = total_frame_count
        total_frame_count += header.frame_count
    if len(stack.planes) == total_frame_count:
        return ()
    return tuple(first_frame_indices[plane.header.path] + plane.frame_index for plane in stack.planes)


def _assign_names(stacks: list[Stack]) -> list[Path]:
    """Name each stack after its parent path, with suffixes that distinguish the stacks of one path."""
    parent_paths = [_find_common_parent(stack) for stack in stacks]
    parent_counts = Counter(parent_paths)
    names = [
        _append_series_suffix(parent_path, stack) if parent_counts[parent_path] > 1 else parent_path
        for stack, parent_path in zip(stacks, parent_paths, strict=True)
    ]
    name_counts = Counter(names)
    occurrence_counts: Counter[Path] = Counter()
    for index, name in enumerate(names):
        if name_counts[name] > 1:
            occurrence_counts[name] += 1
            names[index] = name.with_name(f"{name.name}-{occurrence_counts[name]}")
    return names


def _find_common_parent(stack: Stack) -> Path:
    """Return the multi-frame file or the deepest directory that contains all planes of `stack`."""
    paths = {plane.header.path for plane in stack.planes}
    if len(paths) == 1 and stack.planes[0].header.frame_count > 1:
        return paths.pop()
    return Path(os.path.commonpath({plane.header.directory for plane in stack.planes}))


def _append_series_suffix(parent_path: Path, stack: Stack) -> Path:
    """Append the series, echo and acquisition numbers of `stack` to its parent path."""
    is_file = parent_path == stack.planes[0].header.path
    name = get_stem(parent_path) if is_file else f"{parent_path.name}_series{stack.tags.get('SeriesNumber', 0)}"
    if stack.echo:
        name += f"_echo{stack.echo}"
    if stack.acquisition:
        name += f"_acquisition{stack.acquisition}"
    return parent_path.with_name(name)


def _describe_file_type(header: DicomHeader) -> str:
    """Return a plural noun phrase for the type of a skipped file."""
    if not header.is_image:
        return f"files without an image ({header.sop_class_name.removesuffix(' Storage') or 'private'})"
    modality = header.tags.get("Modality", "other")
    return "screen captures" if header.is_2d and modality in ("CT", "MR") else f"{modality} images"


def _log_skip_reasons(skipped_files: SkippedFiles) -> None:
    """Log one line for each reason in `skipped_files`."""
    for reason, paths in skipped_files.items():
        log_skipped_files(reason, paths)
