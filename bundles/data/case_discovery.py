"""Finding the labeled cases of a dataset: a directory, a JSON or CSV datalist file, or a datalist."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bundles.data import datalist, directory_layout, public_datasets
from bundles.data.case import Case
from bundles.data.dataset_files import get_path_subset
from bundles.data.layout_diagnosis import create_no_cases_error
from bundles.data.monai_label import find_datastore_cases
from bundles.io.discovery import walk_files
from bundles.io.image import RASTER_SUFFIXES, VOLUME_SUFFIXES, ImageSource, get_suffix
from bundles.utils.errors import InputError, UserError, create_unknown_name_error
from bundles.utils.files import exists, is_file


def resolve_sites(dataset: Any) -> dict[str, Any]:
    """Return the dataset of each site by site name.

    Args:
        dataset: a list of paths, one for each site; any other dataset, whose site name is ""; or None for no sites.

    Raises:
        UserError: if two paths have the same base name.
    """
    if dataset is None:
        return {}
    if not isinstance(dataset, list | tuple) or not all(isinstance(entry, str | Path) for entry in dataset):
        return {"": dataset}
    sites: dict[str, Any] = {}
    for path in dataset:
        name = Path(os.path.abspath(path)).name.removesuffix(".json").removesuffix(".csv")
        if name in sites:
            raise UserError(f"The sites {sites[name]} and {path} have the same name, {name!r}. Rename one.")
        sites[name] = path
    return sites


def find_cases(dataset: Any, is_2d: bool, layout: str | None = None) -> list[Case]:
    """Return the labeled cases of one site.

    Args:
        dataset: a directory, a JSON or CSV datalist file, or a datalist.
        is_2d: whether the cases are 2D images rather than volumes.
        layout: the public dataset to look for, if the directory has no images/ and labels/ subdirectories.

    Raises:
        UserError: if the path does not exist or has no labeled cases, or images and labels cannot be paired.
    """
    if not isinstance(dataset, str | Path):
        return datalist.parse_datalist(dataset, is_2d)
    path = Path(os.path.abspath(dataset))
    if not exists(path):
        raise InputError(path, "does not exist.")
    if is_file(path):
        cases = datalist.read_datalist(path, is_2d)
        if not cases:
            raise InputError(path, 'lists no labeled cases. Expected entries with an "image" and a "label".')
        return cases

    files = list(walk_files(path))
    cases = find_datastore_cases(path, files, is_2d)
    if layout and not cases and not directory_layout.has_paired_directories(path, files):
        cases = _find_public_cases(path, files, is_2d, layout)
    cases = cases or directory_layout.find_directory_cases(path, files, is_2d)
    if not cases:
        raise create_no_cases_error(path, files, is_2d, layout)
    return [replace(case, roots=(path,)) for case in cases]


def _find_public_cases(root: Path, files: Sequence[Path], is_2d: bool, layout: str) -> list[Case]:
    """Return the cases of the public dataset `layout` among `files`, which are below `root`."""
    if layout not in public_datasets.LAYOUTS:
        raise create_unknown_name_error("layout", layout, public_datasets.LAYOUTS)
    suffixes = RASTER_SUFFIXES if is_2d else VOLUME_SUFFIXES
    sources = [ImageSource(file) for file in files if get_suffix(file) in suffixes]
    return _apply_directory_subsets(public_datasets.LAYOUTS[layout](sources), root)


def _apply_directory_subsets(cases: Sequence[Case], root: Path) -> list[Case]:
    """Override the standard split of a public dataset if its files were moved into subset directories."""
    subsets = [get_path_subset(case.image.path.relative_to(root)) for case in cases]
    has_download_layout = all(
        subset in (None, "train") or subset == case.subset == "test"
        for case, subset in zip(cases, subsets, strict=True)
    )
    if has_download_layout:
        return list(cases)
    return [replace(case, subset=subset) for case, subset in zip(cases, subsets, strict=True)]
