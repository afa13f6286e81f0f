"""Pairing image sources with label sources by name."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from bundles.io.discovery import collect_sources
from bundles.io.image import VOLUME_SUFFIXES, ImageSource, get_stem, get_suffix
from bundles.io.labels.dicom_labels import read_dicom_attribute
from bundles.io.naming import CHANNEL_SUFFIX
from bundles.utils.errors import InputError, create_aggregate_error

ImageLabelPairs = dict[str, tuple[ImageSource, tuple[ImageSource, ...]]]


def find_label_sources(
    files: Sequence[Path], is_2d: bool, images: Sequence[ImageSource] | None = None
) -> list[ImageSource]:
    """Return the sources among `files` that can be labels: images, volume files, and DICOM SEG and RTSTRUCT files.

    Args:
        files: the files to examine.
        is_2d: whether the dataset has 2D images rather than volumes.
        images: the result of `collect_sources` for `files`, if the caller already has it.
    """
    sources = list(collect_sources(files, is_2d) if images is None else images)
    collected_files = {file for source in sources for file in source.files}
    for path in files:
        if path not in collected_files and (
            get_suffix(path) in VOLUME_SUFFIXES or get_label_modality(ImageSource(path))
        ):
            sources.append(ImageSource(path))
    return sources


def get_label_modality(source: ImageSource) -> str:
    """Return "SEG" or "RTSTRUCT" for such a DICOM file, which is a label regardless of its name, and otherwise ""."""
    if source.error_message or source.members:
        return ""
    try:
        modality = read_dicom_attribute(source.path, "Modality")
    except InputError:  # reported when the file is loaded, together with the other invalid files
        return ""
    return modality if modality in ("SEG", "RTSTRUCT") else ""


def strip_first_channel_suffix(stem: str) -> str:
    """Return `stem` without nnU-Net's suffix for channel 0, `_0000`."""
    match = CHANNEL_SUFFIX.fullmatch(stem)
    return match[1] if match and int(match[2]) == 0 else stem


def group_sources_by_name(sources: Iterable[ImageSource], pattern: str) -> dict[str, list[ImageSource]]:
    """Group the sources whose entire stem matches `pattern`, ignoring case, by the first capture group."""
    sources_by_name = defaultdict(list)
    for source in sources:
        if match := re.fullmatch(pattern, get_stem(source.path), re.IGNORECASE):
            sources_by_name[match[1]].append(source)
    return dict(sources_by_name)


def pair_sources(images: Mapping[str, list[ImageSource]], labels: Mapping[str, list[ImageSource]]) -> ImageLabelPairs:
    """Pair each image with the labels that have the same case name.

    Args:
        images: the image sources by case name.
        labels: the label sources by case name.

    Returns:
        The image and the labels of each case, sorted by name.

    Raises:
        UserError: if files are unpaired or two images have the same name. The message lists them.
    """
    images = {name: _remove_extracted_archives(sources) for name, sources in images.items()}
    messages = [f"{images[name][0].path}: has no label." for name in sorted(images.keys() - labels.keys())]
    messages += [f"{labels[name][0].path}: has no image." for name in sorted(labels.keys() - images.keys())]
    messages += [
        f"{sources[0].path}: has the same name as {sources[1].path}. Remove one, or pass a directory with only one."
        for sources in images.values()
        if len(sources) > 1
    ]
    if messages:
        raise create_aggregate_error("Images and labels cannot be paired:", messages)
    return {name: (images[name][0], tuple(_remove_extracted_archives(labels[name]))) for name in sorted(images)}


def _remove_extracted_archives(sources: list[ImageSource]) -> list[ImageSource]:
    """Return `sources` without the `.gz` files whose extracted copies are also among them."""
    archive_paths = {Path(f"{source.path}.gz") for source in sources}
    return [source for source in sources if source.path not in archive_paths]
