"""Assigning cases to the folds of a cross-validation."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from os import fsencode
from pathlib import Path
from typing import Any

from bundles.data.case import Case
from bundles.data.pairing import strip_first_channel_suffix
from bundles.io.image import get_stem
from bundles.utils.errors import InputError, UserError, wrap_read_errors
from bundles.utils.files import exists, read_json

log = logging.getLogger(__name__)

NNUNET_SPLITS_FILE = "splits_final.json"


def check_fold(fold_count: Any, fold_index: Any) -> None:
    """Raise `UserError` unless `fold_count` is an integer of at least 2 and `fold_index` is in its range."""
    if type(fold_count) is not int or fold_count < 2:
        raise UserError(f"`--folds` is the number of folds and must be an integer of at least 2, got {fold_count}.")
    if type(fold_index) is not int or not 0 <= fold_index < fold_count:
        raise UserError(
            f"With `--folds {fold_count}`, `--fold` must be an integer from 0 to {fold_count - 1}, got {fold_index}."
        )


def compute_group_hash(group: str) -> bytes:
    """Return a key that sorts groups in a pseudo-random order, which does not depend on their directories."""
    return sha256(fsencode(Path(group).name)).digest()


def assign_folds(cases: Sequence[Case], fold_count: int) -> list[Case]:
    """Assign a fold to each case, stratified by site and diagnosis.

    An explicit fold is preserved, and applies to the cases of the same group that have none.

    Args:
        cases: the training and validation cases.
        fold_count: number of folds.

    Returns:
        The cases in the same order, each with a fold.

    Raises:
        UserError: if an explicit fold is out of range, or a fold would be empty.
    """
    for case in cases:
        if case.fold not in (None, *range(fold_count)):
            raise UserError(
                f"{case.name} has fold {case.fold}, but `--folds {fold_count}` allows 0 to {fold_count - 1}."
            )
    explicit_folds = {case.group: case.fold for case in cases if case.fold is not None}
    divided_groups = sorted({case.group for case in cases if case.fold not in (None, explicit_folds.get(case.group))})
    if divided_groups:
        log.warning("Preserving the explicit folds, although they divide the cases of %s.", ", ".join(divided_groups))

    fold_by_group = _balance_groups(cases, explicit_folds, fold_count)
    assigned_cases = [replace(case, fold=fold_by_group[case.group]) if case.fold is None else case for case in cases]
    used_fold_count = len({case.fold for case in assigned_cases})
    if used_fold_count < fold_count:
        raise UserError(f"The cases fill only {used_fold_count} of the {fold_count} folds. Lower `--folds`.")
    return assigned_cases


def _balance_groups(cases: Sequence[Case], explicit_folds: Mapping[str, Any], fold_count: int) -> dict[str, Any]:
    """Assign each remaining group, largest first, to the fold with the fewest cases of its site and diagnosis."""
    strata_by_group: dict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
    for case in cases:
        strata_by_group[case.group][case.site, case.diagnosis] += 1

    def get_sort_key(group: str) -> tuple[bool, int, bytes, str]:
        return group not in explicit_folds, -strata_by_group[group].total(), compute_group_hash(group), group

    fold_by_group = dict(explicit_folds)
    stratum_counts = [Counter[tuple[str, str]]() for _ in range(fold_count)]
    site_counts = [Counter[str]() for _ in range(fold_count)]
    case_counts = [0] * fold_count
    for group in sorted(strata_by_group, key=get_sort_key):
        strata = strata_by_group[group]
        main_site, main_diagnosis = max(strata, key=strata.__getitem__)
        loads = [
            (stratum_counts[fold][main_site, main_diagnosis], site_counts[fold][main_site], case_counts[fold])
            for fold in range(fold_count)
        ]
        fold = fold_by_group.setdefault(group, loads.index(min(loads)))
        for (site, diagnosis), count in strata.items():
            stratum_counts[fold][site, diagnosis] += count
            site_counts[fold][site] += count
            case_counts[fold] += count
    return fold_by_group


def apply_nnunet_folds(cases: Sequence[Case], dataset_dir: Path, fold_count: int) -> list[Case]:
    """Return `cases` with the folds from nnU-Net's `splits_final.json`, if `dataset_dir` has that file.

    Args:
        cases: the cases of the dataset.
        dataset_dir: the dataset directory.
        fold_count: the expected number of folds.

    Raises:
        InputError: if the file has another number of folds, has overlapping folds, or lists unknown cases.
    """
    path = dataset_dir / NNUNET_SPLITS_FILE
    if not exists(path):
        return list(cases)
    fold_by_name = _read_nnunet_folds(path, fold_count)
    missing_names = set(fold_by_name)
    assigned_cases = []
    for case in cases:
        stem = get_stem(case.image.path)
        names = {stem, strip_first_channel_suffix(stem)} & fold_by_name.keys()
        missing_names -= names
        assigned_cases.append(replace(case, fold=fold_by_name[min(names)]) if names else case)
    if missing_names:
        raise InputError(
            path,
            f"lists {len(missing_names)} cases that are not in the dataset, such as {min(missing_names)}. "
            "Add them, or move the file.",
        )
    return assigned_cases


def _read_nnunet_folds(path: Path, fold_count: int) -> dict[str, int]:
    """Return the validation fold of each case name in the `splits_final.json` at `path`."""
    with wrap_read_errors(path, "nnU-Net's splits"):
        splits = read_json(path)
        assignments = [(str(name), fold) for fold, split in enumerate(splits) for name in split["val"]]
    if len(splits) != fold_count:
        raise InputError(
            path, f"has {len(splits)} folds, expected {fold_count}. Pass `--folds {len(splits)}`, or move the file."
        )
    fold_by_name = dict(assignments)
    if len(fold_by_name) < len(assignments):
        raise InputError(path, 'lists a case under "val" more than once. Expected disjoint validation folds.')
    return fold_by_name
