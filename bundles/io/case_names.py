"""Parsing of file and directory names into roles, subsets, patient IDs and cine IDs."""

import re
from typing import NamedTuple, cast

from bundles.io.naming import (
    CHANNEL_SUFFIX,
    LABEL_PREFIX,
    LABEL_SUFFIX,
    OBSERVER_SUFFIX,
    Subset,
    parse_directory_name,
)

_IMAGE_AFFIX = re.compile(
    r"^(image|img|imaging|volume|scan)([_ -]|(?=\d)|$)|[_-](image|img|training|test)$", re.IGNORECASE
)
_WITHIN_PATIENT_SUFFIX = re.compile(
    r"(_(frame\d+|slice_?\d+|ED|ES|[Ll]eft|[Rr]ight|OD|OS)|(?<=\d)[_-]?[LR]|(?<=\d)[_-][lr])$"
)
_EXTENSIONS = re.compile(r"(\.[a-z]+){1,2}$", re.IGNORECASE)
_CARDIAC_PHASE_STEM = re.compile(r"(?P<cine_id>.*?)(^|[_/-])(frame_?\d+|ED|ES)", re.IGNORECASE)


class DirectoryInfo(NamedTuple):
    """Information that a directory name gives about its files.

    Attributes:
        role: `ROLE_IMAGE`, one of the label roles of `bundles.io.naming`, or None.
        subset: "train", "val", "test" or None.
    """

    role: int | None = None
    subset: Subset | None = None


def get_directory_info(name: str) -> DirectoryInfo:
    """Parse a directory name such as `images`, `Valid`, `test_set`, `labelsTs` or `train_masks`."""
    role, subset = parse_directory_name(name)
    return DirectoryInfo(role, cast(Subset | None, subset))


def strip_label_suffix(stem: str) -> str:
    """Remove label and observer suffixes from a file stem, including the `.seg` that 3D Slicer appends."""
    return LABEL_SUFFIX.sub("", OBSERVER_SUFFIX.sub("", stem.removesuffix(".seg")))


def normalize_stem(stem: str) -> str:
    """Return the key that pairs images with labels: "01" for `image_01`, `mask_01`, `01_training` and `01_manual1`."""
    return _IMAGE_AFFIX.sub("", LABEL_PREFIX.sub("", strip_label_suffix(stem))).casefold()


def get_patient_id(name: str) -> str:
    """Return a case name without its cardiac phase, slice index or laterality suffix."""
    return _WITHIN_PATIENT_SUFFIX.sub("", name)


def get_cine_id(name: str) -> str | None:
    """Return the prefix common to the end-diastolic and end-systolic files of a cine.

    Args:
        name: case name or relative path. It may have a file extension and the suffix of channel 0.

    Returns:
        The text before the cardiac phase (`frame01`, `ED` or `ES`), or None if `name` has no phase.
    """
    stem = _EXTENSIONS.sub("", name)
    phase_match = _CARDIAC_PHASE_STEM.fullmatch(stem)  # first, because `frame_0000` also matches CHANNEL_SUFFIX
    channel_match = CHANNEL_SUFFIX.fullmatch(stem)
    if not phase_match and channel_match and int(channel_match[2]) == 0:
        phase_match = _CARDIAC_PHASE_STEM.fullmatch(channel_match[1])
    return phase_match["cine_id"] if phase_match else None
