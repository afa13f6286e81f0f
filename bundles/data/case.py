"""The `Case` record: one image with its labels and its split metadata."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from bundles.io.image import ImageSource
from bundles.io.labels.class_mapping import LabelMetadata
from bundles.io.naming import Subset

# The directory components of an absolute POSIX or Windows path within a text.
_ABSOLUTE_DIRECTORY_PATTERN = re.compile(r"""(?<![^\s'"(])(/|[A-Za-z]:\\)([^/\\\s'"]+[/\\]+)+""")


@dataclass(frozen=True)
class Case:
    """An image and its labels.

    Attributes:
        name: the identifier of the case in reports and in `split.json`.
        image: the image file or files.
        labels: one or more files, whose union is the label.
        group: common to all cases that must stay in one subset, such as those of one patient.
        subset: "train", "val" or "test", or None before it is assigned.
        public_ids: the subject's identifier in a public dataset, and those of its near-duplicates. They identify
            the case in any copy of that dataset, regardless of format conversions.
        label_ids: the class index for each value in the label files, if the two differ.
        site: the hospital, camera or dataset of origin, if a run has several.
        label_metadata: the class names that the dataset declares.
        roots: the dataset's root directories, which reports strip from paths.
        is_validation_candidate: whether a training case may be used for validation if its dataset has no
            validation cases.
        fold: the cross-validation fold in which the case is used for validation, or None before it is assigned.
        diagnosis: the category by which folds are stratified, in addition to `site`.
    """

    name: str
    image: ImageSource
    labels: tuple[ImageSource, ...]
    group: str
    subset: Subset | None = None
    public_ids: tuple[str, ...] = ()
    label_ids: tuple[int, ...] | None = None
    site: str = ""
    label_metadata: LabelMetadata | None = None
    roots: tuple[Path, ...] = ()
    is_validation_candidate: bool = True
    fold: int | str | None = None
    diagnosis: str = ""


def strip_root_paths(text: str, roots: Iterable[Path]) -> str:
    """Remove machine-specific directories from the paths in a message.

    Args:
        text: a message that may contain absolute paths.
        roots: directories to which the paths below them are made relative.

    Returns:
        `text` with relative paths. Any other absolute path is reduced to its file name.
    """
    for root in sorted(roots, key=lambda root: len(root.parts), reverse=True):
        if root.name:
            text = text.replace(f"{root}{os.sep}", "")
            text = text.replace(f"{root.as_posix()}/", "")
            text = text.replace(str(root), root.name)
    return _ABSOLUTE_DIRECTORY_PATTERN.sub("", text)
