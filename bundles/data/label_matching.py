"""Joining the channel files of an image, and matching label files to images."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from bundles.data.dataset_files import DatasetFile
from bundles.data.dicom_matching import DicomImageIndex, references_other_series
from bundles.io.case_names import normalize_stem, strip_label_suffix
from bundles.io.image import ImageSource
from bundles.io.naming import CHANNEL_SUFFIX
from bundles.utils.errors import InputError

_MAX_CHANNEL_COUNT = 100  # a higher four-digit suffix is a case number
_WORD_SEPARATOR = re.compile(r"[\W_](?=[^\W\d])")


@dataclass
class LabelMatches:
    """The result of matching label files to images.

    Attributes:
        labels_by_image: the label files of each image name.
        unmatched_labels: the label files that match no image.
        referenced_names: the images that a label identifies by its content. Unlike a match by file name, this does
            not imply that the adjacent images need labels.
    """

    labels_by_image: dict[str, list[DatasetFile]] = field(default_factory=dict)
    unmatched_labels: list[DatasetFile] = field(default_factory=list)
    referenced_names: set[str] = field(default_factory=set)

    def add_label(self, image_name: str, label: DatasetFile, is_referenced: bool = False) -> None:
        """Record that `label` belongs to the image `image_name`. For `is_referenced`, see `referenced_names`."""
        self.labels_by_image.setdefault(image_name, []).append(label)
        if is_referenced:
            self.referenced_names.add(image_name)

    def has_ground_truth(self, image_name: str) -> bool:
        """Return whether an image has a label that is not named like a prediction."""
        return any(not label.is_prediction for label in self.labels_by_image.get(image_name, ()))

    def merge(self, other: LabelMatches) -> None:
        """Adopt the labels of `other` for the images that have no label or only predictions."""
        for image_name, labels in other.labels_by_image.items():
            is_preferred = other.has_ground_truth(image_name) and not self.has_ground_truth(image_name)
            if is_preferred or image_name not in self.labels_by_image:
                self.labels_by_image[image_name] = labels
                self.referenced_names |= other.referenced_names & {image_name}
        self.unmatched_labels += other.unmatched_labels


def create_label_check(labels: Sequence[DatasetFile]) -> Callable[[DatasetFile], bool]:
    """Create a function that returns whether one of `labels` has the parent key and normalized stem of an image."""
    label_keys = {(file.parent_key, normalize_stem(file.stem)) for file in labels}
    return lambda image: (image.parent_key, normalize_stem(image.stem)) in label_keys


def create_multichannel_file(name: str, files: Sequence[DatasetFile]) -> DatasetFile:
    """Return the image `name` whose channels are `files`. A single file is only renamed."""
    image = replace(files[0], name=name)
    if len(files) == 1:
        return image
    first_path = files[0].source.path
    joined_path = first_path.with_name(first_path.name.replace(files[0].stem, image.stem, 1))
    return replace(image, source=ImageSource(joined_path, channels=tuple(file.source for file in files)))


def join_channels(images: list[DatasetFile], labels: list[DatasetFile], is_2d: bool) -> list[DatasetFile]:
    """Join nnU-Net's channel files, such as `a_0000` and `a_0001`, into one image unless each has a label.

    Args:
        images: the image files of a dataset.
        labels: its label files.
        is_2d: whether the images are 2D, in which case they must have a single channel file.

    Returns:
        One entry for each image.

    Raises:
        InputError: if the channel indices are not consecutive from 0, or a 2D image has several channel files.
    """
    has_label = create_label_check(labels)
    joined_images = []
    channels_by_name = defaultdict(list)
    for file in images:
        match = CHANNEL_SUFFIX.fullmatch(file.name)
        if match and int(match[2]) < _MAX_CHANNEL_COUNT and not has_label(file):
            channels_by_name[match[1]].append((int(match[2]), file))
        else:
            joined_images.append(file)
    for name, channels in channels_by_name.items():
        channels.sort(key=lambda channel: channel[0])
        indices = [index for index, _ in channels]
        files = [file for _, file in channels]
        image = replace(files[0], name=name)
        if indices[0] != 0 and not has_label(image):
            joined_images += files
            continue
        _check_channels(files, indices, is_2d)
        joined_images.append(create_multichannel_file(name, files))
    return joined_images


def _check_channels(files: Sequence[DatasetFile], indices: list[int], is_2d: bool) -> None:
    """Raise `InputError` unless the channel `indices` are consecutive from 0, and a 2D image has only one."""
    if indices != list(range(len(files))):
        suffixes = ", ".join(f"_{index:04}" for index in indices)
        raise InputError(
            files[0].source.path,
            f"belongs to an image with the channel suffixes {suffixes}. Expected consecutive indices from _0000.",
        )
    if is_2d and len(files) > 1:
        raise InputError(files[1].source.path, "is a second channel file, but only volumes can have several.")


class _ImageIndex:
    """Lookup tables from the name of a label file to the name of its image."""

    def __init__(self, images: Sequence[DatasetFile]) -> None:
        self._name_by_stem = {(file.parent_key, file.stem): file.name for file in images}
        self._names_by_normalized_stem = defaultdict(set)
        self._names_by_parent = defaultdict(set)
        self._names_by_subset_and_stem = defaultdict(set)
        for file in images:
            self._names_by_normalized_stem[file.parent_key, normalize_stem(file.stem)].add(file.name)
            self._names_by_parent[file.parent_key].add(file.name)
            self._names_by_subset_and_stem[file.subset, file.stem].add(file.name)

    def find_by_stem(self, label: DatasetFile) -> str | None:
        """Find the image with the same parent key and the same stem, preferring an exact match to a normalized one."""
        return (
            self._name_by_stem.get((label.parent_key, label.stem))
            or self._name_by_stem.get((label.parent_key, strip_label_suffix(label.stem)))
            or _get_unique_name(self._names_by_normalized_stem[label.parent_key, normalize_stem(label.stem)])
        )

    def find_by_structure_name(self, label: DatasetFile) -> str | None:
        """Find the image of a per-structure file: `a` for a/liver or a_liver, or the only image in its directory."""
        parent_key = label.parent_key
        prefixes = [label.stem[: match.start()] for match in _WORD_SEPARATOR.finditer(label.stem)]
        keys = [(parent_key[:-1], parent_key[-1]), *((parent_key, prefix) for prefix in reversed(prefixes))]
        for key in keys:
            if key in self._name_by_stem:
                return self._name_by_stem[key]
        return _get_unique_name(self._names_by_parent[parent_key]) if len(parent_key) > 1 else None

    def find_in_any_directory(self, label: DatasetFile) -> str | None:
        """Find the only image `a` of the same subset for a label such as reviewed/a_mask."""
        if label.has_directory_role or label.is_prediction:
            return None
        return _get_unique_name(self._names_by_subset_and_stem[label.subset, strip_label_suffix(label.stem)])


def _get_unique_name(names: Collection[str]) -> str | None:
    """Return the only element of `names`, or None if there are zero or several."""
    return next(iter(names)) if len(names) == 1 else None


def match_labels(images: Sequence[DatasetFile], labels: Sequence[DatasetFile]) -> LabelMatches:
    """Match label files to images by the DICOM UIDs that they reference, or else by their paths.

    Args:
        images: the images of a dataset, after `join_channels`.
        labels: its label files.
    """
    image_index = _ImageIndex(images)
    dicom_index = DicomImageIndex(images)
    matches = LabelMatches()
    names_matched_by_stem = set()
    remaining_labels = []
    for label in labels:
        if label.is_dicom_label and (image := dicom_index.find_referenced_image(label)):
            matches.add_label(image.name, label, is_referenced=True)
        elif image_name := image_index.find_by_stem(label):
            matches.add_label(image_name, label)
            names_matched_by_stem.add(image_name)
        else:
            remaining_labels.append(label)

    images_by_name = {image.name: image for image in images}
    for label in remaining_labels:
        image_name = image_index.find_by_structure_name(label) or image_index.find_in_any_directory(label)
        if (
            not image_name
            or image_name in names_matched_by_stem
            or (label.is_dicom_label and references_other_series(label, images_by_name[image_name]))
        ):
            matches.unmatched_labels.append(label)
        else:
            matches.add_label(image_name, label)

    # `medseg segment` may have written a prediction next to the ground truth.
    for image_name, files in matches.labels_by_image.items():
        matches.labels_by_image[image_name] = [file for file in files if not file.is_prediction] or files
    return matches
