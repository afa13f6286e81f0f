"""Naming conventions for images and labels, shared by `segment` and the dataset readers."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

Subset = Literal["train", "val", "test"]

ROLE_IMAGE = -1
# If an image has labels with several roles, the lowest value takes precedence. Datasets often hold field-of-view masks
# or model predictions next to their ground truth.
(
    ROLE_FIRST_OBSERVER,
    ROLE_LABEL,
    ROLE_MASK,
    ROLE_OTHER_LABEL,
    ROLE_SIBLING_LABEL,
    ROLE_SEGMENTATION,
    ROLE_SECOND_OBSERVER,
) = range(7)

# nnU-Net's channel suffix. The groups are the case name and the channel index.
CHANNEL_SUFFIX = re.compile(r"(.+)_(\d{4})")
LABEL_SUFFIX = re.compile(r"([_-](mask(_\d+)?|seg|segmentation|gt|label|manual\d)|\.(seg|ah|vk))$", re.IGNORECASE)
LABEL_PREFIX = re.compile(r"^(mask|label|seg|segmentation|gt)([_ -]|(?=\d)|$)", re.IGNORECASE)
OBSERVER_SUFFIX = re.compile(r"[_.-](?:(manual1|1stHO|ah)|manual2|2ndHO|vk)$", re.IGNORECASE)

# The suffixes of BraTS and similar datasets for each channel, in the order in which the channels are stacked.
_SEQUENCE_PATTERNS = {
    "t1": "t1[nw]?",
    "t1ce": "t1(ce?|gd)",
    "t2": "t2w?",
    "flair": "(t2[_-]?)?flair|t2f",
    "pd": "pdw?",
    "dwi": "dwi|hbv",
    "adc": "adc",
}
SEQUENCE_NAMES = tuple(_SEQUENCE_PATTERNS)
_SEQUENCE_GROUPS = "|".join(f"(?P<{name}>{pattern})" for name, pattern in _SEQUENCE_PATTERNS.items())
_SEQUENCE_SUFFIX = re.compile(f"(?P<case_name>.*?[^/])[_-]({_SEQUENCE_GROUPS})", re.IGNORECASE)

# Directory names are matched in lower case and without separators.
_ROLE_PATTERNS = {
    ROLE_IMAGE: "(jpeg|png)?images?|imgs?|scans?|volumes?|pictures|photos|frames|inputs?|dicoms?",
    ROLE_FIRST_OBSERVER: "1stmanual|manual1?|1stho",
    ROLE_LABEL: "labels?|segmentationclass",
    ROLE_MASK: "masks?",
    ROLE_OTHER_LABEL: (
        "gts?|groundtruths?|annotations?|annot|ann|labelmaps?|targets?|segmentation(classpng|object)|segmaps?"
    ),
    ROLE_SEGMENTATION: "segmentations?|segs?",
    ROLE_SECOND_OBSERVER: "2ndmanual|manual2|2ndho",
}
# The label directories of STARE and ISIC, which have dedicated dataset readers.
_PUBLIC_LABEL_DIRECTORY = re.compile(r"labels-(ah|vk)|.*ground_?truth.*", re.IGNORECASE)
_SPLIT_PATTERNS = {
    "train": "train|training|tr",
    "val": "val|valid|validation|validate|validating|vals|dev|eval|tuning",
    "test": "test|testing|tests|ts|holdout|heldout",
}
_GENERIC_WORDS = "(data)?(set)?|cases|split|dir|folder|list|files"


@lru_cache(4096)
def parse_directory_name(name: str) -> tuple[int | None, str | None]:
    """Parse a directory name such as `images`, `Valid`, `test_set`, `labelsTs` or `train_masks`.

    Returns:
        The role (`ROLE_IMAGE` or a label role) and the split ("train", "val" or "test"). Each may be None.
    """
    normalized_name = re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())
    for role, role_pattern in [(None, ""), *_ROLE_PATTERNS.items()]:
        if role is not None and re.fullmatch(f"({role_pattern})({_GENERIC_WORDS})", normalized_name):
            return role, None
        for split, split_pattern in _SPLIT_PATTERNS.items():
            either_order = f"({split_pattern})({role_pattern})|({role_pattern})({split_pattern})"
            if re.fullmatch(f"({either_order})({_GENERIC_WORDS})|({_GENERIC_WORDS})({split_pattern})", normalized_name):
                return role, split
    # Names such as val2017 and testA.
    numbered_match = re.fullmatch(r"(train|val|test)(?:ing|id|idation)?(?:set)?(?:\d+|[a-d])", normalized_name)
    return None, numbered_match[1] if numbered_match else None


def find_role_index(roles: Sequence[int | None]) -> int:
    """Return the index of the directory that sets a file's role, or `len(roles)` if none does.

    That is `labels` in labels/frames, but `masks` in images/masks.

    Args:
        roles: role of each parent directory, outermost first.
    """
    defined_roles = [role for role in roles if role is not None]
    if not defined_roles:
        return len(roles)
    label_roles = [role for role in defined_roles if role in (ROLE_LABEL, ROLE_MASK)]
    return roles.index(label_roles[0] if label_roles else defined_roles[-1])


@lru_cache(4096)
def is_label_directory(directory_names: tuple[str, ...]) -> bool:
    """Return whether a directory holds labels, given the components of its path relative to the dataset root."""
    roles = [
        ROLE_OTHER_LABEL if _PUBLIC_LABEL_DIRECTORY.fullmatch(name) else parse_directory_name(name)[0]
        for name in directory_names
    ]
    index = find_role_index(roles)
    return index < len(roles) and roles[index] != ROLE_IMAGE


def parse_label_role(stem: str) -> int | None:
    """Return the label role that a file name without extension indicates, or None."""
    if observer := OBSERVER_SUFFIX.search(stem):
        return ROLE_FIRST_OBSERVER if observer[1] else ROLE_SECOND_OBSERVER
    if LABEL_SUFFIX.search(stem) or LABEL_PREFIX.match(stem):
        return ROLE_SEGMENTATION if stem.endswith("_seg") else ROLE_SIBLING_LABEL
    return None


def parse_sequence_suffix(stem: str) -> tuple[str, int] | None:
    """Split a stem such as `case1_t2` or `case1-t1c` into the case name and an index into `SEQUENCE_NAMES`.

    Returns:
        The two values, or None if `stem` does not end in the name of an MRI sequence.
    """
    match = _SEQUENCE_SUFFIX.fullmatch(stem)
    if match is None:
        return None
    return match["case_name"], next(index for index, name in enumerate(SEQUENCE_NAMES) if match[name])
