"""Data types for grouping DICOM images: single planes, and stacks of planes on one grid."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from bundles.io.dicom.headers import DicomHeader, Tags, read_frame_tags
from bundles.io.image import ImageSource

GEOMETRY_KEYWORDS = ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")
SkippedFiles = dict[str, list[Path]]  # files by the reason for skipping them

_DIRECTION_TOLERANCE = 0.02  # difference of direction cosines, about one degree
_SPACING_TOLERANCE_MM = 1e-3


@dataclass(frozen=True, slots=True, eq=False)
class Plane:
    """One DICOM image: a single-frame file, or one frame of a multi-frame file.

    Attributes:
        header: header of the file.
        frame_index: 0-based index of the frame in the file.
        tags: tags of the frame, by classic keyword.
    """

    header: DicomHeader
    frame_index: int
    tags: Tags

    @property
    def position(self) -> tuple[float, ...]:
        """ImagePositionPatient rounded to 0.01 mm, or () if it is missing."""
        return tuple(round(value, 2) for value in self.tags.get("ImagePositionPatient", ()))


@dataclass(frozen=True, eq=False)
class Stack:
    """Planes with the same shape, orientation and pixel spacing.

    Attributes:
        planes: the planes, in no particular order.
        echo: 1-based index in a series with several contrasts, or 0.
        acquisition: 1-based index in a series with several acquisitions of the same range, or 0.
        superseded_files: files that were dropped because a later series repeats their slices.
    """

    planes: list[Plane]
    echo: int = 0
    acquisition: int = 0
    superseded_files: tuple[Path, ...] = ()

    @property
    def tags(self) -> Tags:
        """Tags of the first plane."""
        return self.planes[0].tags

    @cached_property
    def directory(self) -> Path:
        """Directory of the first plane."""
        return self.planes[0].header.directory

    @cached_property
    def has_geometry(self) -> bool:
        """Whether every plane has all `GEOMETRY_KEYWORDS`."""
        return all(keyword in plane.tags for plane in self.planes for keyword in GEOMETRY_KEYWORDS)

    @cached_property
    def slice_locations(self) -> set[float]:
        """Distinct `positions`, rounded to 0.1 mm. Empty without `has_geometry`."""
        return set(self.positions.round(1).tolist()) if self.has_geometry else set()

    @cached_property
    def positions(self) -> np.ndarray:
        """Position of each plane along the normal, in mm. Requires `has_geometry`."""
        normal = np.cross(*np.reshape(self.tags["ImageOrientationPatient"], (2, 3)))
        return compute_normal_positions(self.planes, normal)

    @cached_property
    def study_key(self) -> tuple[Any, ...]:
        """Identifier of the study. Without a StudyInstanceUID, sibling directories form one study."""
        return self.tags.get("PatientID"), self.tags.get("StudyInstanceUID") or self.directory.parent


@dataclass(frozen=True)
class RepeatedSliceSource(ImageSource):
    """A volume from which the search dropped `superseded_files`, so that the reader can report them."""

    superseded_files: tuple[Path, ...] = ()


def read_planes(header: DicomHeader) -> list[Plane]:
    """Return one plane for each frame of a file."""
    return [Plane(header, frame_index, tags) for frame_index, tags in enumerate(read_frame_tags(header))]


def compute_normal_positions(planes: Sequence[Plane], normal: np.ndarray) -> np.ndarray:
    """Return the position of each plane along the unit vector `normal` (LPS), in mm."""
    return np.array([plane.tags["ImagePositionPatient"] for plane in planes]) @ normal


def group_items[T](items: Iterable[T], get_key: Callable[[T], Hashable]) -> list[list[T]]:
    """Group `items` with equal keys, in order of first occurrence."""
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return list(groups.values())


def is_parallel(first: Stack, second: Stack) -> bool:
    """Return whether two stacks have the same ImageOrientationPatient, within about one degree."""
    return _compute_tag_difference(first, second, "ImageOrientationPatient") <= _DIRECTION_TOLERANCE


def cluster_by_grid(stacks: Iterable[Stack]) -> list[list[Stack]]:
    """Group the stacks that have the same shape, and the same orientation and pixel spacing within tolerance."""
    clusters: list[list[Stack]] = []
    for stack in stacks:
        for cluster in clusters:
            if _has_same_grid(cluster[0], stack):
                cluster.append(stack)
                break
        else:
            clusters.append([stack])
    return clusters


def merge_stacks(stacks: list[Stack]) -> Stack:
    """Concatenate the planes and superseded files of `stacks`. The other attributes are those of the first."""
    planes = [plane for stack in stacks for plane in stack.planes]
    superseded_files = tuple(path for stack in stacks for path in stack.superseded_files)
    return replace(stacks[0], planes=planes, superseded_files=superseded_files)


def _has_same_grid(first: Stack, second: Stack) -> bool:
    """Return whether two stacks match in shape, orientation and pixel spacing."""
    return (
        all(first.tags.get(keyword) == second.tags.get(keyword) for keyword in ("Rows", "Columns"))
        and is_parallel(first, second)
        and _compute_tag_difference(first, second, "PixelSpacing") <= _SPACING_TOLERANCE_MM
    )


def _compute_tag_difference(first: Stack, second: Stack, keyword: str) -> float:
    """Return the maximum absolute difference of a numeric tag. A missing tag is treated as 0."""
    return float(np.abs(np.subtract(first.tags.get(keyword, 0), second.tags.get(keyword, 0))).max())
