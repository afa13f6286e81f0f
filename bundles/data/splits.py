"""Splitting labeled cases into training, validation and test subsets."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from bundles.data.case import Case
from bundles.data.case_discovery import find_cases, resolve_sites
from bundles.data.duplicates import find_copies, group_duplicates, read_thumbnails
from bundles.data.folds import apply_nnunet_folds, assign_folds, check_fold, compute_group_hash
from bundles.data.orientation import orient_source
from bundles.io.naming import Subset
from bundles.io.orientation import parse_orientation
from bundles.utils.errors import InputError, UserError, create_unknown_name_error, wrap_read_errors
from bundles.utils.files import read_json

log = logging.getLogger(__name__)

VALIDATION_FRACTION = 0.2
ALL_FOLDS = "all"  # as the value of `fold`: train on every fold, as in nnU-Net
# A group whose cases are in several subsets resolves to the last of them in this order.
_SUBSET_PRECEDENCE: tuple[Subset | None, ...] = (None, "train", "val", "test")


@dataclass(frozen=True)
class Split:
    """The training, validation and test cases of a dataset.

    Attributes:
        is_validation_explicit: whether the dataset or a fold defines the validation cases, rather than a hash.
    """

    train: list[Case]
    val: list[Case]
    test: list[Case]
    is_validation_explicit: bool = False

    def select_cases(self, subset: str) -> list[Case]:
        """Return the cases of `subset`, which is "train", "val", "test" or "all".

        Raises:
            UserError: if `subset` is unknown, or is empty while another subset has cases.
        """
        subsets = {"val": self.val, "test": self.test, "train": self.train, "all": self.train + self.val + self.test}
        if subset not in subsets:
            raise create_unknown_name_error("split", subset, subsets)
        if subsets["all"] and not subsets[subset]:
            raise UserError(f"The dataset has no {subset} cases. Use `--split all` to score all of its cases.")
        return subsets[subset]


@dataclass(frozen=True)
class StoredSplit:
    """A dataset with the split that a training run stored.

    Attributes:
        dataset: any dataset that `load_split` accepts.
        path: the run's `split.json`, which lists the names of the training and validation cases.
    """

    dataset: Any
    path: Path


def load_split(
    dataset: Any,
    is_2d: bool,
    layout: str | None = None,
    duplicates: float | None = None,
    folds: int | None = None,
    fold: int | str | None = None,
    orientation: str | None = None,
) -> Split:
    """Find the cases of a dataset and split them into training, validation and test subsets.

    Args:
        dataset: a directory, a JSON datalist file, a datalist or a `StoredSplit`. A list of directories or files is a
            list of sites, each of which is split independently. None gives no cases: MONAI Label supplies them.
        is_2d: whether the cases are 2D images rather than volumes.
        layout: the public dataset to look for, if `dataset` has no images/ and labels/ directories.
        duplicates: the correlation above which two 2D images are near-duplicates, which stay in one subset.
        folds: number of cross-validation folds into which all cases except the test cases are divided.
        fold: index of the validation fold, from 0, or `ALL_FOLDS` for no validation cases.
        orientation: three axis codes, such as "LAS", for volumes whose header has no orientation.

    Returns:
        The cases of each subset.

    Raises:
        UserError: if the dataset cannot be read, or `folds` and `fold` are invalid.
    """
    if isinstance(dataset, StoredSplit):
        split = load_split(dataset.dataset, is_2d, layout, duplicates, orientation=orientation)
        return _restore_split(split, dataset.path)
    if (folds, fold) != (None, None):
        check_fold(folds, 0 if fold == ALL_FOLDS else fold)
    cases: list[Case] = []
    explicit_subsets: list[Subset | None] = []
    site_indices: list[int] = []
    thumbnails = []
    for site_index, (site, site_dataset) in enumerate(resolve_sites(dataset).items()):
        site_cases = find_cases(site_dataset, is_2d, layout)
        if site_cases and is_2d and duplicates:
            thumbnails.append(read_thumbnails(site_cases))
            site_cases = group_duplicates(site_cases, thumbnails[-1], duplicates)
        if folds:
            site_cases = [
                case if case.subset == "test" else replace(case, subset=None, is_validation_candidate=False)
                for case in site_cases
            ]
            if isinstance(site_dataset, str | Path):
                site_cases = apply_nnunet_folds(site_cases, Path(site_dataset), folds)
        cases += [_add_site_prefix(case, site) for case in _assign_subsets(site_cases)]
        explicit_subsets += [case.subset for case in site_cases]
        site_indices += [site_index] * len(site_cases)
    if any(site_indices):
        copy_pairs = find_copies(cases, site_indices, np.concatenate(thumbnails) if thumbnails else None)
        cases = _merge_cross_site_groups(cases, explicit_subsets, copy_pairs)
        cases = _remove_leaked_validation_cases(cases, copy_pairs)
    axis_codes = parse_orientation(orientation)
    cases = [replace(case, image=orient_source(case.image, axis_codes)) for case in cases]
    if folds and cases:
        fold_cases = assign_folds([case for case in cases if case.subset != "test"], folds)
        test_cases = [case for case in cases if case.subset == "test"]
        cases = [replace(case, subset="val" if case.fold == fold else "train") for case in fold_cases] + test_cases
    train, val, test = ([case for case in cases if case.subset == subset] for subset in ("train", "val", "test"))
    return Split(train, val, test, is_validation_explicit=bool(folds) or "val" in explicit_subsets)


def _add_site_prefix(case: Case, site: str) -> Case:
    """Prefix the name and the group of `case` with `site`, so that they are unique across sites."""
    if not site:
        return case
    return replace(case, name=f"{site}/{case.name}", group=f"{site}/{case.group}", site=case.site or site)


def _assign_subsets(cases: Sequence[Case]) -> list[Case]:
    """Preserve explicit subsets, give other cases their group's subset, and select validation groups if none exist."""
    subset_by_group: dict[str, Subset | None] = {}
    for case in cases:
        subset_by_group[case.group] = max(subset_by_group.get(case.group), case.subset, key=_SUBSET_PRECEDENCE.index)
    divided_groups = dict.fromkeys(
        case.group for case in cases if case.subset not in (None, subset_by_group[case.group])
    )
    if divided_groups:
        log.warning("Preserving the explicit split, although it divides the cases of %s.", ", ".join(divided_groups))

    validation_groups: set[str] = set()
    if "val" not in subset_by_group.values() and all(case.is_validation_candidate for case in cases):
        candidate_groups = [group for group, subset in subset_by_group.items() if subset != "test"]
        validation_groups = _select_validation_groups(candidate_groups)
    moved_count = sum(case.subset == "train" and case.group in validation_groups for case in cases)
    if moved_count:
        log.warning("The dataset has no validation cases. Using %d of the training cases for validation.", moved_count)

    assigned_cases = []
    for case in cases:
        subset = "val" if case.group in validation_groups else case.subset or subset_by_group[case.group] or "train"
        assigned_cases.append(replace(case, subset=subset))
    return assigned_cases


def _select_validation_groups(groups: Sequence[str]) -> set[str]:
    """Select `VALIDATION_FRACTION` of `groups` by the hash of their names, or none if there are fewer than three."""
    if len(groups) < 3:
        return set()
    ordered_groups = sorted(groups, key=compute_group_hash)
    group_count = max(round(VALIDATION_FRACTION * len(groups)), 1)
    return set(ordered_groups[:group_count])


def _merge_cross_site_groups(
    cases: Sequence[Case], explicit_subsets: Sequence[Subset | None], copy_pairs: Sequence[tuple[int, int]]
) -> list[Case]:
    """Merge the groups that contain the same image and move them to one subset, preserving explicit subsets."""
    linked_groups = DisjointSet(case.group for case in cases)
    for first, second in copy_pairs:
        linked_groups.merge(cases[first].group, cases[second].group)
    indices_by_group = defaultdict(list)
    for index, case in enumerate(cases):
        if linked_groups.subset_size(case.group) > 1:
            indices_by_group[min(linked_groups.subset(case.group))].append(index)

    is_explicit = [case.subset == subset for case, subset in zip(cases, explicit_subsets, strict=True)]
    merged_cases = list(cases)
    for group, indices in indices_by_group.items():
        deciding_indices = [index for index in indices if is_explicit[index]] or indices
        group_subset = max((cases[index].subset for index in deciding_indices), key=_SUBSET_PRECEDENCE.index)
        for index in indices:
            subset = cases[index].subset if is_explicit[index] else group_subset
            merged_cases[index] = replace(cases[index], group=group, subset=subset)
    if copy_pairs:
        log.warning("Some images occur at two sites, such as %s and %s.", *(cases[i].name for i in copy_pairs[0]))
    return merged_cases


def _remove_leaked_validation_cases(cases: Sequence[Case], copy_pairs: Sequence[tuple[int, int]]) -> list[Case]:
    """Remove the validation cases that have a copy among the training cases."""
    leaked_indices = set()
    for pair in copy_pairs:
        for index, copy_index in (pair, pair[::-1]):
            if cases[index].subset == "val" and cases[copy_index].subset == "train":
                leaked_indices.add(index)
    if leaked_indices:
        names = ", ".join(cases[index].name for index in sorted(leaked_indices))
        log.warning("Not validating on %s: another site lists the same image for training.", names)
    return [case for index, case in enumerate(cases) if index not in leaked_indices]


def _restore_split(split: Split, path: Path) -> Split:
    """Reassign the cases of `split` to the training and validation subsets that the `split.json` at `path` lists."""
    unassigned_cases = defaultdict(list)
    for case in split.select_cases("all"):
        unassigned_cases[case.name].append(case)
    with wrap_read_errors(path, "a run's split"):
        names_by_subset = read_json(path)
        stored_names = names_by_subset["train"] + names_by_subset["val"]
        missing_names = [name for name in stored_names if name not in unassigned_cases]
    if missing_names:
        raise InputError(
            path,
            f"lists {len(missing_names)} cases that the dataset no longer has, such as {missing_names[0]}. "
            "Restore them, or start a new run.",
        )

    def pop_cases(subset: Subset) -> list[Case]:
        names = names_by_subset[subset]
        return [replace(unassigned_cases[name].pop(0), subset=subset) for name in names if unassigned_cases[name]]

    train_cases = pop_cases("train")
    validation_cases = pop_cases("val")
    test_cases = [case for case in split.test if case in unassigned_cases[case.name]]
    return Split(train_cases, validation_cases, test_cases)
