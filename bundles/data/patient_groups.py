"""Distinguishing per-patient directories from directories for sites, years or diagnoses."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath

from bundles.data.case import Case
from bundles.io.case_names import DirectoryInfo, get_directory_info
from bundles.io.labels.structure_names import tokenize_name

log = logging.getLogger(__name__)

_PATIENT_PREFIX = re.compile(r"patient|pat|pt|subject|subj|sub|case|participant|person|mrn")
_COLLECTION_PREFIX = re.compile(
    r"(site|cent(re|er)|hospital|clinic|scanner|camera|vendor|cohort|batch|part|fold|set|dataset|task|class|grade"
    r"|type|export|benign|malignant|normal|healthy|abnormal|positive|negative|control|disease|raw|data)s?"
)
_YEAR = re.compile(r"(19|20)\d\d")
# A patient directory without a digit in its name has at most this many cases, or this fraction of all cases.
_MAX_PATIENT_CASE_COUNT = 20
_MAX_PATIENT_CASE_FRACTION = 0.1


def group_by_patient_directory(cases: Sequence[Case], paths: Sequence[PurePath]) -> list[Case]:
    """Assign one group to all cases in the same patient directory.

    Args:
        cases: the cases of a dataset.
        paths: the image path of each case, relative to the dataset root.

    Returns:
        The cases in the same order, with updated groups.
    """
    if all(len(path.parts) == 1 for path in paths):
        return list(cases)
    patient_directories = _find_patient_directories(paths)
    indices_by_patient = defaultdict(list)
    for index, path in enumerate(paths):
        candidates = [directory for directory in reversed(path.parents) if directory in patient_directories]
        if candidates:
            directory = next(filter(_has_patient_prefix, candidates), candidates[0])
            indices_by_patient[_get_group_name(directory)].append(index)

    grouped_cases = list(cases)
    merged_groups = []
    for group, indices in indices_by_patient.items():
        if len({cases[index].group for index in indices}) > 1:
            merged_groups.append(group)
            for index in indices:
                grouped_cases[index] = replace(cases[index], group=group)
    if merged_groups:
        log.info("Treating %d directories, such as %s, as one patient each.", len(merged_groups), min(merged_groups))
    return grouped_cases


def _find_patient_directories(paths: Sequence[PurePath]) -> set[PurePath]:
    """Return the parent directories of `paths` whose names, sizes and sibling counts indicate a single patient."""
    case_counts = Counter(directory for path in paths for directory in path.parents)
    subdirectory_counts = Counter(directory.parent for directory in case_counts if directory.name)
    max_case_count = max(_MAX_PATIENT_CASE_COUNT, _MAX_PATIENT_CASE_FRACTION * len(paths))

    def is_patient_directory(directory: PurePath) -> bool:
        name = directory.name
        if not name or get_directory_info(name) != DirectoryInfo():
            return False
        if _has_patient_prefix(directory):
            return True
        first_token, *_ = tokenize_name(name) or [""]
        if _COLLECTION_PREFIX.fullmatch(first_token) or _YEAR.fullmatch(name) or case_counts[directory] == len(paths):
            return False
        if re.search(r"\d", name):
            return subdirectory_counts[directory.parent] > 1
        return subdirectory_counts[directory.parent] > 2 and case_counts[directory] <= max_case_count

    return set(filter(is_patient_directory, case_counts))


def _get_group_name(directory: PurePath) -> str:
    """Return the group name for a patient directory."""
    # train/01 and val/01 may be two patients, but patient01 is the same patient in every subset.
    if _has_patient_prefix(directory):
        return "/".join(name for name in directory.parts if not get_directory_info(name).subset)
    return "/".join(directory.parts)


def _has_patient_prefix(directory: PurePath) -> bool:
    """Return whether the directory name is a patient prefix and an identifier, such as `subject_07`."""
    tokens = tokenize_name(directory.name)
    if len(tokens) < 2 or tokens[1] in ("data", "images", "files"):
        return False
    return bool(_PATIENT_PREFIX.fullmatch(tokens[0]))
