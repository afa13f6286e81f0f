"""Reading a dataset's class names from `dataset.json`, `labelmap.txt`, `class_names.txt` or a label table."""

from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from bundles.io.case_names import get_directory_info
from bundles.io.labels.class_mapping import LabelMetadata
from bundles.io.labels.label_tables import find_directory_table
from bundles.io.labels.raster import format_color_key
from bundles.io.naming import ROLE_IMAGE
from bundles.utils.errors import InputError, wrap_read_errors
from bundles.utils.files import is_file, read_json


def create_label_metadata_finder(root: Path) -> Callable[[Path], LabelMetadata | None]:
    """Create a cached function that returns the label metadata nearest to a label directory, or None.

    Args:
        root: the dataset directory. The search ascends to it, and above it only out of subset and label directories.
    """

    @cache
    def find_label_metadata(directory: Path) -> LabelMetadata | None:
        if label_metadata := _read_label_metadata(directory) or find_directory_table(directory):
            return label_metadata
        directory_info = get_directory_info(directory.name)
        if root in directory.parents or directory_info.subset or directory_info.role not in (None, ROLE_IMAGE):
            return find_label_metadata(directory.parent)
        return None

    return find_label_metadata


def parse_label_metadata(path: Path, content: Any) -> LabelMetadata | None:
    """Parse the "labels" key, which maps values to names in the Decathlon's format and names to values in nnU-Net's.

    Args:
        path: the JSON file, for error messages.
        content: its parsed content.

    Returns:
        The class names sorted by label value, or None if `content` has no "labels".

    Raises:
        InputError: if "labels" is malformed, repeats a value or defines overlapping regions.
    """
    labels = content.get("labels") if isinstance(content, Mapping) else None
    if not labels:
        return None
    if not isinstance(labels, Mapping):
        raise InputError(
            path, f'has the "labels" {labels!r:.80}. Expected a mapping such as {{"background": 0, "liver": 1}}.'
        )
    labels = {key: value[0] if isinstance(value, list) and len(value) == 1 else value for key, value in labels.items()}
    if any(isinstance(value, list) for value in labels.values()):
        raise InputError(path, 'defines overlapping regions in "labels". Expected one class for each voxel.')

    is_keyed_by_value = all(key.strip().isdigit() for key in labels)
    value_name_pairs = labels.items() if is_keyed_by_value else zip(labels.values(), labels, strict=True)
    names_by_value: dict[int, str] = {}
    for raw_value, name in value_name_pairs:
        digits = str(raw_value).strip().removesuffix(".0")
        if not digits.isdecimal() or not str(name or "").strip():
            raise InputError(
                path, f"gives {name!r} the value {raw_value!r}. Expected a name and a non-negative integer."
            )
        value = int(digits)
        if value in names_by_value:
            raise InputError(path, f"gives the value {value} to both {names_by_value[value]!r} and {name!r}. Keep one.")
        names_by_value[value] = str(name).strip()
    return LabelMetadata(path, tuple((str(value), name) for value, name in sorted(names_by_value.items())))


def read_channel_names(label_metadata: LabelMetadata | None) -> list[str]:
    """Return the image channel names in the `dataset.json` that `label_metadata` was read from, if it has any."""
    if not label_metadata or label_metadata.path.suffix != ".json":
        return []
    content = read_json(label_metadata.path)
    names = content.get("channel_names") or content.get("modality")
    if not isinstance(names, Mapping):
        return []
    return [str(names.get(str(index), index)) for index in range(len(names))]


def _read_label_metadata(directory: Path) -> LabelMetadata | None:
    """Read the first supported metadata file in `directory`."""
    readers = {
        "dataset.json": _read_dataset_json,
        "labelmap.txt": _read_cvat_labelmap,
        "class_names.txt": _read_labelme_class_names,
    }
    for file_name, read_file in readers.items():
        if is_file(directory / file_name):
            return read_file(directory / file_name)
    return None


def _read_dataset_json(path: Path) -> LabelMetadata | None:
    """Read the `dataset.json` of nnU-Net or the Decathlon."""
    with wrap_read_errors(path, "dataset metadata"):
        return parse_label_metadata(path, read_json(path))


def _read_cvat_labelmap(path: Path) -> LabelMetadata:
    """Read the color and the name of each class from CVAT's `labelmap.txt`."""
    names = []
    with wrap_read_errors(path, "a list of classes, with lines such as `liver:128,0,0::`"):
        for line in _read_nonempty_lines(path):
            if not line.startswith("#"):
                name, color, *_ = line.split(":")
                names.append((format_color_key(*map(int, color.split(","))), name.strip()))
    return LabelMetadata(path, tuple(names))


def _read_labelme_class_names(path: Path) -> LabelMetadata | None:
    """Read labelme's `class_names.txt`, or return None if the first line is not `_background_`."""
    with wrap_read_errors(path, "a list of classes"):
        names = _read_nonempty_lines(path)
    if names[:1] != ["_background_"]:
        return None
    return LabelMetadata(path, tuple((str(value), name) for value, name in enumerate(names)))


def _read_nonempty_lines(path: Path) -> list[str]:
    """Return the stripped, non-empty lines of a UTF-8 file."""
    return [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
