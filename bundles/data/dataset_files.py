"""Parsing the role and the subset of a file from its path within a dataset."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bundles.data.pairing import get_label_modality
from bundles.io.case_names import DirectoryInfo, get_directory_info
from bundles.io.image import ImageSource
from bundles.io.labels.json_annotations import is_json_file
from bundles.io.naming import (
    ROLE_FIRST_OBSERVER,
    ROLE_IMAGE,
    ROLE_SECOND_OBSERVER,
    ROLE_SEGMENTATION,
    ROLE_SIBLING_LABEL,
    Subset,
    find_role_index,
    parse_label_role,
)
from bundles.io.source_names import get_relative_name

_RTSTRUCT_SUFFIX = "_rtstruct"


@dataclass(frozen=True)
class DatasetFile:
    """An image or a label, with the information in its path.

    Attributes:
        source: the file or files.
        name: the relative path without the extension, and without a directory that indicates only the role.
        role: `ROLE_IMAGE`, a label role, or None if the path indicates neither.
        has_directory_role: whether a directory name determines the role, rather than the file name.
        subset: the subset that a directory name indicates, or None.
        parent_key: the subset or "", followed by the directory names that indicate neither a role nor a subset.
        collection: the prefix of `parent_key` up to the directory that determines the role.
        label_modality: "SEG" or "RTSTRUCT" for such a DICOM file, and otherwise "".
    """

    source: ImageSource
    name: str
    role: int | None
    has_directory_role: bool
    subset: Subset | None
    parent_key: tuple[str, ...]
    collection: tuple[str, ...]
    label_modality: str = ""

    @property
    def stem(self) -> str:
        """The last component of `name`."""
        return self.name.rpartition("/")[2]

    @property
    def is_label(self) -> bool:
        """Whether the file has a label role."""
        return self.role not in (None, ROLE_IMAGE)

    @property
    def is_dicom_label(self) -> bool:
        """Whether the file is a DICOM SEG or RTSTRUCT, which can reference its image by UID."""
        return bool(self.label_modality)

    @property
    def is_prediction(self) -> bool:
        """Whether the file is named like an output of `medseg segment`, and is outside any label directory."""
        has_output_name = self.role == ROLE_SEGMENTATION or self.stem.endswith(_RTSTRUCT_SUFFIX)
        return has_output_name and not self.has_directory_role


def get_path_subset(relative_path: Path) -> Subset | None:
    """Return the subset of the innermost subset directory in a path relative to the dataset root, or None."""
    return _find_innermost_subset(relative_path.parts[:-1])


def parse_dataset_path(root: Path, source: ImageSource) -> DatasetFile:
    """Parse the path of an image or a label.

    Args:
        root: the dataset directory.
        source: a file or a series below `root`.

    Returns:
        The source with its role, its subset and the keys by which it is paired.
    """
    *directory_names, stem = get_relative_name(root, source).parts
    is_json = is_json_file(source.path) and not source.members
    if is_json:
        stem = source.path.stem
    label_modality = get_label_modality(source)
    directory_infos = [get_directory_info(name) for name in directory_names]
    role_depth = find_role_index([info.role for info in directory_infos])
    directory_role = directory_infos[role_depth].role if role_depth < len(directory_names) else None
    file_role = parse_label_role(stem)
    if file_role is None and (label_modality or is_json):
        file_role = ROLE_SIBLING_LABEL
    has_directory_role = directory_role is not None and (directory_role != ROLE_IMAGE or file_role is None)
    is_observer_label = file_role in (ROLE_FIRST_OBSERVER, ROLE_SECOND_OBSERVER)
    role = directory_role if has_directory_role and not is_observer_label else file_role

    name_components = []
    generic_names = []
    collection_names = []
    for depth, (name, info) in enumerate(zip(directory_names, directory_infos, strict=True)):
        # nnU-Net's imagesTr indicates no subset: it contains the validation cases too.
        if depth != role_depth or (info.subset and not name.endswith("Tr")):
            name_components.append(name)
        if info == DirectoryInfo():
            generic_names.append(name)
            if depth < role_depth:
                collection_names.append(name)
    subset = _find_innermost_subset(name_components)
    return DatasetFile(
        source=source,
        name="/".join([*name_components, stem]),
        role=role,
        has_directory_role=has_directory_role,
        subset=subset,
        parent_key=(subset or "", *generic_names),
        collection=(subset or "", *collection_names),
        label_modality=label_modality,
    )


def _find_innermost_subset(directory_names: Sequence[str]) -> Subset | None:
    """Return the subset of the last of `directory_names` that indicates one."""
    for name in reversed(directory_names):
        if subset := get_directory_info(name).subset:
            return subset
    return None
