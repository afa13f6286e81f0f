"""Parsing datalists: explicit lists of cases in a JSON or CSV file, or in a config."""

import logging
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from bundles.data.case import Case
from bundles.data.csv_datalist import CSV_SUFFIXES, read_csv_entries
from bundles.data.label_metadata import create_label_metadata_finder, parse_label_metadata
from bundles.data.pairing import find_label_sources
from bundles.data.patient_groups import group_by_patient_directory
from bundles.io.case_names import get_directory_info, get_patient_id
from bundles.io.discovery import resolve_source, walk_files
from bundles.io.image import ImageSource, get_stem
from bundles.io.labels.coco import is_coco
from bundles.io.labels.labelme import is_labelme
from bundles.io.naming import Subset
from bundles.utils.errors import InputError, UserError, wrap_read_errors
from bundles.utils.files import is_dir, read_json

log = logging.getLogger(__name__)

_SUBSET_KEYS = ("split", "part", "subset", "set")
_SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")


def read_datalist(path: Path, is_2d: bool) -> list[Case]:
    """Read the cases of a JSON or CSV datalist file.

    Args:
        path: the file. Relative paths in it start at its directory.
        is_2d: whether the cases are 2D images rather than volumes.

    Raises:
        InputError: if the file is unreadable or is not a valid datalist.
    """
    content = _read_datalist_content(path)
    try:
        cases = parse_datalist(content, is_2d, path.parent)
    except InputError:
        raise
    except UserError as error:
        raise InputError(path, str(error)) from error
    label_metadata = parse_label_metadata(path, content)
    return [replace(case, label_metadata=label_metadata) for case in cases] if label_metadata else cases


def parse_datalist(content: Any, is_2d: bool, base_dir: Path = Path()) -> list[Case]:
    """Convert a datalist to cases, skipping unlabeled test images.

    Args:
        content: a list of entries for `parse_case`, or `{"training": [...], "validation": [...], "test": [...]}`.
        is_2d: whether the cases are 2D images rather than volumes.
        base_dir: the directory at which relative paths start.

    Raises:
        UserError: if the structure or an entry is invalid.
    """
    entry_lists = _extract_entry_lists(content)
    is_validation_candidate = ("val", []) not in entry_lists  # an empty list disables validation
    cases: list[Case] = []
    ungrouped_indices = []
    unlabeled_count = 0
    for list_subset, entries in entry_lists:
        for entry in entries:
            fields = _normalize_fields(entry)
            subset = _parse_subset(fields) or list_subset
            is_unlabeled = isinstance(entry, str) or (fields and "label" not in fields)
            if subset == "test" and is_unlabeled:  # as in the Medical Segmentation Decathlon
                unlabeled_count += 1
                continue
            if not isinstance(entry, Case) and not _normalize_value(fields.get("group")):
                ungrouped_indices.append(len(cases))
            case = parse_case(entry, is_2d, base_dir)
            cases.append(replace(case, subset=subset or case.subset, is_validation_candidate=is_validation_candidate))
    if unlabeled_count:
        log.warning("Skipping %d test images that are listed without a label.", unlabeled_count)
    return _add_directory_metadata(cases, ungrouped_indices, _make_absolute(base_dir))


def parse_case(entry: Case | Mapping[str, Any], is_2d: bool, base_dir: Path = Path()) -> Case:
    """Convert one datalist entry to a case.

    Args:
        entry: a `Case`, which is returned unchanged, or a mapping with "image" (a path, or one for each channel),
            "label" (one or more paths) and optionally "group", "site", "diagnosis" and "fold".
        is_2d: whether the image is 2D rather than a volume.
        base_dir: the directory at which relative paths start.

    Raises:
        UserError: if "image" or "label" is missing or is not a usable path.
    """
    if isinstance(entry, Case):
        return entry
    fields = _normalize_fields(entry)
    if not fields.get("image") or not fields.get("label"):
        raise UserError(f'Each case of a list needs an "image" and a "label", got {entry!r}.')
    image_paths = _parse_paths(fields["image"])
    label_paths = _parse_paths(fields["label"])
    channels = tuple(resolve_source(base_dir / path, is_2d) for path in image_paths)
    image = ImageSource(channels[0].path, channels=channels) if len(channels) > 1 else channels[0]
    labels = tuple(source for path in label_paths for source in _resolve_label_sources(base_dir / path, is_2d))
    group = _normalize_value(fields.get("group")) or get_patient_id(str(image.path.with_name(get_stem(image.path))))
    fold = _normalize_value(fields.get("fold"))
    return Case(
        name=image_paths[0],
        image=image,
        labels=labels,
        group=group,
        site=_normalize_value(fields.get("site")),
        fold=int(fold) if fold.isdecimal() else fold or None,
        diagnosis=_normalize_value(fields.get("diagnosis")),
    )


def _read_datalist_content(path: Path) -> Any:
    """Return the content of a datalist file in the form that `parse_datalist` accepts."""
    if path.suffix.lower() in _SPREADSHEET_SUFFIXES:
        raise InputError(path, 'is a spreadsheet, expected a list of cases as JSON or CSV. Save it as "CSV UTF-8".')
    if path.suffix.lower() in CSV_SUFFIXES:
        entries = read_csv_entries(path)
        for line_number, entry in entries.items():
            try:
                is_label_missing = _parse_subset(entry) != "test" and "label" not in entry
            except UserError as error:
                raise InputError(path, f"line {line_number}: {error}") from error
            if is_label_missing:
                raise InputError(
                    path, f"has no label for {entry['image'][0]!r} in line {line_number}. Add it, or delete the row."
                )
        return list(entries.values())
    with wrap_read_errors(path, "a JSON list of cases"):
        content = read_json(path)
    if is_coco(path) or is_labelme(path):
        raise InputError(
            path, "is an annotation file, expected a list of cases. Pass the directory that contains it and its images."
        )
    return content


def _add_directory_metadata(cases: Sequence[Case], ungrouped_indices: Sequence[int], base_dir: Path) -> list[Case]:
    """Set the roots and the label metadata of `cases`, and group those at `ungrouped_indices` by patient directory."""
    image_roots = (base_dir, *_find_external_roots((case.image.path for case in cases), base_dir))
    label_roots = _find_external_roots((label.path for case in cases for label in case.labels), base_dir)
    roots = (*image_roots, *label_roots)

    ungrouped_cases = [cases[index] for index in ungrouped_indices]
    relative_paths = [_make_relative(case.image.path, image_roots) for case in ungrouped_cases]
    grouped_cases = dict(
        zip(ungrouped_indices, group_by_patient_directory(ungrouped_cases, relative_paths), strict=True)
    )

    find_label_metadata = create_label_metadata_finder(base_dir)
    updated_cases = []
    for index, case in enumerate(cases):
        label_metadata = case.label_metadata or find_label_metadata(_make_absolute(case.labels[0].path).parent)
        updated_cases.append(replace(grouped_cases.get(index, case), roots=roots, label_metadata=label_metadata))
    return updated_cases


def _extract_entry_lists(content: Any) -> list[tuple[Subset | None, Sequence[Any]]]:
    """Return each list of entries with its subset, rejecting unknown keys whose cases would be dropped silently."""
    if isinstance(content, list | tuple):
        return [(None, content)]
    if not isinstance(content, Mapping):
        raise UserError(f"Expected a list of cases, got {content!r}.")
    entry_lists: list[tuple[Subset | None, Sequence[Any]]] = []
    unknown_keys = []
    for key, value in content.items():
        entries = [value] if "image" in _normalize_fields(value) else value
        key_info = get_directory_info(key)
        if key_info.subset and key_info.role is None:
            if not isinstance(entries, list | tuple | None):
                raise UserError(f'"{key}" must be a list of cases, got {value!r:.80}.')
            entry_lists.append((key_info.subset, list(entries or [])))
        elif isinstance(entries, list | tuple) and any("image" in _normalize_fields(entry) for entry in entries):
            unknown_keys.append(key)
    if not entry_lists and len(unknown_keys) == 1:
        return [(None, content[unknown_keys[0]])]
    if unknown_keys or not entry_lists:
        actual_keys = ", ".join(f'"{key}"' for key in unknown_keys or content)
        raise UserError(f'The keys of a list of cases must be "training", "validation" or "test", got {actual_keys}.')
    return sorted(entry_lists, key=lambda pair: ("train", "val", "test").index(pair[0]))


def _normalize_fields(entry: Any) -> dict[str, Any]:
    """Return the fields of `entry` with lowercase keys, accepting "mask" and "labels" as aliases of "label"."""
    if not isinstance(entry, Mapping):
        return {}
    fields = {str(key).strip().lower(): value for key, value in entry.items()}
    if aliased_label := fields.get("mask") or fields.get("labels"):
        fields.setdefault("label", aliased_label)
    return fields


def _parse_subset(fields: Mapping[str, Any]) -> Subset | None:
    """Return the subset that one of `_SUBSET_KEYS` specifies, or None."""
    for key in _SUBSET_KEYS:
        name = _normalize_value(fields.get(key))
        if not name:
            continue
        if subset := get_directory_info(name).subset:
            return subset
        if key == "split":
            raise UserError(f'The "split" of {fields.get("image")} must be train, val or test, got {name!r}.')
    return None


def _normalize_value(value: Any) -> str:
    """Convert a field to text, so that a spreadsheet export's 7, 7.0 and "7 " are equal, and null and NaN are ""."""
    if isinstance(value, float):
        return "" if math.isnan(value) else repr(value).removesuffix(".0")
    return "" if value is None else str(value).strip()


def _parse_paths(value: Any) -> list[str]:
    """Convert a path or a list of paths to strings with forward slashes."""
    paths = value if isinstance(value, list | tuple) else [value]
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise UserError(f'"image" and "label" must be paths, got {path!r}.')
        if os.name != "nt" and ":" in PureWindowsPath(path).drive:
            raise UserError(f"{path} has a Windows drive letter. Use paths relative to the directory of the list.")
    return [os.fspath(path).strip().replace("\\", "/") for path in paths]


def _resolve_label_sources(path: Path, is_2d: bool) -> list[ImageSource]:
    """Return the label file at `path`, or all labels below it if it is a directory."""
    if not is_dir(path):
        return [ImageSource(path)]
    sources = find_label_sources(list(walk_files(path)), is_2d)
    if not sources:
        raise InputError(path, 'is a directory without label files. Correct the "label" of its case.')
    return sources


def _find_external_roots(paths: Iterable[Path], base_dir: Path) -> list[Path]:
    """Return the common parent directories of the `paths` outside `base_dir`, one for each top-level location."""
    directories_by_prefix = defaultdict(list)
    for path in map(_make_absolute, paths):
        if not path.is_relative_to(base_dir) or not base_dir.name:
            directories_by_prefix[path.parent.parts[:3]].append(path.parent)
    return [Path(os.path.commonpath(directories)) for directories in directories_by_prefix.values()]


def _make_relative(path: Path, roots: Sequence[Path]) -> Path:
    """Return `path` relative to the first of `roots` that contains it, or only its name if none does."""
    path = _make_absolute(path)
    return next((path.relative_to(root) for root in roots if path.is_relative_to(root)), Path(path.name))


def _make_absolute(path: Path) -> Path:
    """Return the normalized absolute path, without resolving symbolic links."""
    return Path(os.path.abspath(path))
