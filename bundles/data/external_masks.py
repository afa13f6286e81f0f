"""Finding and reading the masks that another tool or observer created for labeled cases."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from bundles.data.case import Case
from bundles.data.label_metadata import create_label_metadata_finder
from bundles.data.pairing import find_label_sources, strip_first_channel_suffix
from bundles.io.case_names import normalize_stem
from bundles.io.discovery import walk_files
from bundles.io.image import NIFTI_SUFFIXES, ImageSource, MedicalImage, get_stem, get_suffix
from bundles.io.labels import IGNORE_INDEX, ClassMapping, read_label
from bundles.io.labels.label_tables import read_attached_table
from bundles.io.mask_writer import has_provenance_tag, select_mask_class_mapping
from bundles.io.naming import parse_label_role
from bundles.io.nifti import read_nifti
from bundles.utils.errors import InputError
from bundles.utils.files import is_dir

# BUSI stores one mask in several files: a_mask.png, a_mask_1.png and so on.
_MASK_FILE_INDEX = re.compile(r"(?<=mask)_\d+(?=\.)")


class ExternalMasks:
    """The masks below a directory. Each is named after its image, optionally with a suffix such as `_seg`.

    Args:
        directory: the directory that `--masks` specifies.
        cases: the cases to score. Their images are never treated as masks.
        is_2d: whether the cases are 2D images rather than volumes.

    Raises:
        InputError: if `directory` is not a directory, or has no mask for any case.
    """

    def __init__(self, directory: Path, cases: Sequence[Case], is_2d: bool) -> None:
        self.directory = Path(os.path.abspath(directory))
        if not is_dir(self.directory):
            raise InputError(
                self.directory, "is not a directory. Set `--masks` to the directory of the masks to score."
            )
        self._cases = cases
        self._find_label_metadata = create_label_metadata_finder(self.directory)
        image_paths = {os.path.abspath(file) for case in cases for file in case.image.files}
        files = [file for file in walk_files(self.directory) if str(file) not in image_paths]
        self._paths_by_stem: dict[str, list[Path]] = defaultdict(list)
        for source in find_label_sources(files, is_2d):
            self._paths_by_stem[normalize_stem(get_stem(source.path))].append(source.path)
        if cases and not any(map(self._find_candidate_paths, cases)):
            raise InputError(
                self.directory, f"holds no mask that is named after a case, such as {cases[0].image.path.name}."
            )

    def read_mask(self, case: Case, image: MedicalImage, class_mapping: ClassMapping) -> np.ndarray | None:
        """Read the mask of a case.

        A mask that this package wrote contains class indices. For any other, a label table in or next to the mask
        defines the values, or else the dataset does.

        Args:
            case: one of the cases that were passed to the constructor.
            image: its loaded image.
            class_mapping: the mapping from the dataset's label values to class indices.

        Returns:
            Class indices on the grid of `image`, with `IGNORE_INDEX` replaced by 0, or None if the case has no mask.

        Raises:
            InputError: if the mask is invalid, or several files match the case equally well.
        """
        paths = self._select_mask_paths(case)
        if not paths:
            return None
        label_ids = None
        if not has_provenance_tag(paths[0]):
            label_metadata = read_attached_table(paths[0]) or self._find_label_metadata(paths[0].parent)
            if label_metadata:
                class_mapping = replace(class_mapping, label_metadata=label_metadata)
            elif case.label_ids and self._has_original_label_ids:
                label_ids = case.label_ids
        sources = [ImageSource(path) for path in paths]
        mask = read_label(sources, image, select_mask_class_mapping(paths[0], class_mapping), label_ids)
        if mask.max() == IGNORE_INDEX:
            return np.where(mask == IGNORE_INDEX, np.uint8(0), mask)
        return mask

    def _find_candidate_paths(self, case: Case) -> list[Path]:
        """Return the files whose normalized stem equals that of the image, with or without its channel suffix."""
        stem = case.image.path.name if case.image.members else get_stem(case.image.path)
        for name in (stem, strip_first_channel_suffix(stem)):
            if paths := self._paths_by_stem.get(normalize_stem(name)):
                return paths
        return []

    def _select_mask_paths(self, case: Case) -> list[Path]:
        """Return the candidate files whose directory names best match those of the image."""
        image_directory_names = {*case.image.path.parent.parts, *Path(case.name).parent.parts}

        def compute_rank(path: Path) -> tuple[int, int, bool, bool]:
            directory_names = set(path.relative_to(self.directory).parent.parts)
            return (
                len(directory_names & image_directory_names),
                -len(directory_names - image_directory_names),
                has_provenance_tag(path),
                parse_label_role(get_stem(path)) is not None,
            )

        paths = self._find_candidate_paths(case)
        if len(paths) > 1:
            ranks = {path: compute_rank(path) for path in paths}
            best_rank = max(ranks.values())
            paths = [path for path in paths if ranks[path] == best_rank]
        if len({_MASK_FILE_INDEX.sub("", str(path)) for path in paths}) > 1:
            raise InputError(paths[0], f"and {paths[1]} could both be the mask of {case.name}. Remove one.")
        return paths

    @cached_property
    def _has_original_label_ids(self) -> bool:
        """Whether a mask exceeds the highest class index, as with Synapse's 13 original labels for 8 classes."""
        return any(
            read_nifti(path).array.max() > max(case.label_ids)
            for case in self._cases
            for path in self._find_candidate_paths(case)
            if case.label_ids and get_suffix(path) in NIFTI_SUFFIXES and not read_attached_table(path)
        )
