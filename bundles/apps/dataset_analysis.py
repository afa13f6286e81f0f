"""Computing the statistics of a dataset from which a new bundle is configured."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np

from bundles.apps.class_discovery import find_classes, rename_classes
from bundles.apps.label_analysis import CaseEncodings, LabelEncoding, VoxelSample, find_label_encodings
from bundles.data.case import Case
from bundles.data.label_checks import LabelStatistics, check_labels
from bundles.data.label_metadata import read_channel_names
from bundles.io.channel_files import find_sequence_names
from bundles.io.image import NIFTI_SUFFIXES, MedicalImage, get_stem, get_suffix
from bundles.io.labels import IGNORE_INDEX
from bundles.io.labels.structure_names import has_laterality
from bundles.io.reader import read_image
from bundles.models.recipe import Preprocessing
from bundles.transforms.modality import check_hounsfield_units
from bundles.transforms.slice_orientation import SliceOrientation
from bundles.utils.concurrency import prefetch_items
from bundles.utils.errors import InputError

# The limits within which two structures count as a left-right pair.
_MIN_SIZE_RATIO = 0.6
_MIN_EXTENT_RATIO = 0.7
_MIN_ORDER_CONSISTENCY = 0.6


@dataclass(frozen=True)
class DatasetStatistics:
    """The classes, geometry and intensities of a dataset.

    Attributes:
        classes: the class names, starting with the background.
        pixel_mm: the median in-plane spacing.
        slice_mm: the median spacing between slices.
        extent_mm: the median length of a slice's longer edge.
        intensity_range: the range that holds 99% of the foreground intensities.
        label_keys: the class index of each value, color and name in the label files.
        channel_names: the name of each channel of a volume.
        sequences: the MRI sequence of each channel, if the names of the files or of the channels give them.
        has_laterality: whether mirroring would turn one class into another.
    """

    classes: tuple[str, ...]
    pixel_mm: float
    slice_mm: float
    extent_mm: float
    intensity_range: tuple[float, float]
    label_keys: Mapping[str, int]
    channel_names: tuple[str, ...]
    sequences: tuple[str, ...] | None
    has_laterality: bool


@dataclass(frozen=True)
class _Structure:
    """Statistics of the voxels with one encoding. The first axis of `centroid` and `std` is the left-right axis."""

    voxel_count: int
    centroid: np.ndarray
    std: np.ndarray
    intensities: np.ndarray


@dataclass(frozen=True)
class _CaseAnalysis:
    """Statistics of one case. `geometry` holds its pixel spacing, slice spacing and extent in mm."""

    encodings: CaseEncodings
    structures: dict[LabelEncoding, _Structure]
    geometry: tuple[float, float, float]


def analyze_dataset(
    cases: Sequence[Case], dataset_dir: Path, settings: Preprocessing, class_names: Sequence[str] | None = None
) -> DatasetStatistics:
    """Read every case, and return the statistics of the dataset.

    Args:
        cases: the labeled cases.
        dataset_dir: their directory, for error messages.
        settings: gives the modality.
        class_names: names that replace those of the foreground classes.

    Raises:
        UserError: if a case cannot be read, all labels are empty or inverted, or `class_names` does not fit.
    """
    label_metadata = list(dict.fromkeys(case.label_metadata for case in cases if case.label_metadata))
    channel_count = _count_channels(cases[0], settings)
    futures = prefetch_items(lambda case: _analyze_case(case, settings, channel_count), cases, 2)
    analyses = [future.result() for future in futures]
    case_encodings = [analysis.encodings for analysis in analyses]
    mapping, class_indices = find_classes(case_encodings, label_metadata, dataset_dir, settings.is_2d)
    classes = mapping.classes if class_names is None else rename_classes(mapping, class_names)
    check_labels(
        [
            LabelStatistics(encodings.path, "", settings.is_2d and _has_white_border(encodings, class_indices))
            for encodings in case_encodings
        ]
    )

    structures_by_case = [_select_foreground(analysis.structures, class_indices) for analysis in analyses]
    intensities = [structure.intensities for structures in structures_by_case for structure in structures.values()]
    if not intensities:
        raise InputError(dataset_dir, "has only empty labels, expected at least one foreground voxel.")
    low, high = np.percentile(np.concatenate(intensities), [0.5, 99.5])
    pixel_mm, slice_mm, extent_mm = np.median([analysis.geometry for analysis in analyses], axis=0).tolist()
    channel_names = read_channel_names(label_metadata[0] if label_metadata else None)
    sequences = find_sequence_names(get_stem(channel.path) for channel in cases[0].image.channels)
    if len(channel_names) == channel_count:
        sequences = sequences or find_sequence_names(f"channel_{name}" for name in channel_names)
    else:
        channel_names = list(sequences or (f"channel {index}" for index in range(channel_count)))
    has_lateral_name = any(map(has_laterality, (*mapping.classes[1:], *classes[1:])))
    return DatasetStatistics(
        classes=classes,
        pixel_mm=pixel_mm,
        slice_mm=slice_mm,
        extent_mm=extent_mm,
        intensity_range=(float(low), float(high)),
        label_keys=mapping.label_keys,
        channel_names=tuple(channel_names),
        sequences=sequences,
        has_laterality=has_lateral_name or _has_mirrored_pair(structures_by_case),
    )


def _count_channels(case: Case, settings: Preprocessing) -> int:
    """Return the number of channel files, or the length of a fourth axis that the label lacks."""
    if settings.is_2d or case.image.channels:
        return len(case.image.channels) or 1
    shape = read_image(case.image, is_2d=False).shape
    if len(shape) < 4:
        return 1
    label = case.labels[0]
    label_has_frames = get_suffix(label.path) in NIFTI_SUFFIXES and len(read_image(label, is_2d=False).shape) > 3
    return 1 if label_has_frames else shape[3]


def _analyze_case(case: Case, settings: Preprocessing, channel_count: int) -> _CaseAnalysis:
    """Read the image and the labels of `case`, and return their statistics."""
    image = read_image(case.image, settings.is_2d, channels=channel_count)
    if settings.modality == "ct":
        check_hounsfield_units(image)
    encodings = find_label_encodings(case, image)
    structures = {
        encoding: _measure_structure(image, sample)
        for encoding, sample in encodings.samples.items()
        if sample.indices.size
    }
    # The samples of all cases of a large dataset would not fit in memory.
    encodings.samples = dict.fromkeys(encodings.samples, VoxelSample(np.empty(0), 0))
    orientation = SliceOrientation.from_image(image, settings.modality)
    slice_mm, *in_plane_mm = orientation.spacing
    slice_shape = [image.shape[axis] for axis in orientation.axes[1:]] or image.shape
    extent_mm = np.multiply(slice_shape, in_plane_mm).max()
    return _CaseAnalysis(encodings, structures, (max(in_plane_mm), slice_mm, extent_mm))


def _measure_structure(image: MedicalImage, sample: VoxelSample) -> _Structure:
    """Return the statistics of the voxels of `image` that `sample` lists."""
    indices = sample.indices
    positions = indices[::-1] if image.affine is None else image.affine[:3, :3] @ indices[:3]
    intensities = image.first_channel[tuple(indices)].ravel()
    return _Structure(sample.voxel_count, positions.mean(1), positions.std(1) + 1, intensities)


def _select_foreground(
    structures: Mapping[LabelEncoding, _Structure], class_indices: Mapping[LabelEncoding, int]
) -> dict[int, _Structure]:
    """Return the structures of the foreground classes, by class index."""
    return {
        class_indices[encoding]: structure
        for encoding, structure in structures.items()
        if 0 < class_indices[encoding] < IGNORE_INDEX
    }


def _has_white_border(encodings: CaseEncodings, class_indices: Mapping[LabelEncoding, int]) -> bool:
    """Return whether a white foreground covers most of the border, as it does in an inverted mask."""
    border = encodings.border_encoding
    return border is not None and border.label_key in ("255", "") and 0 < class_indices[border] < IGNORE_INDEX


def _has_mirrored_pair(structures_by_case: Sequence[Mapping[int, _Structure]]) -> bool:
    """Return whether two classes form a left-right pair, in the same order, in most cases."""
    orders_by_pair = defaultdict(list)
    for structures in structures_by_case:
        for first, second in combinations(sorted(structures), 2):
            orders_by_pair[first, second].append(_find_lateral_order(structures[first], structures[second]))
    return any(abs(np.mean(orders)) > _MIN_ORDER_CONSISTENCY for orders in orders_by_pair.values())


def _find_lateral_order(first: _Structure, second: _Structure) -> float:
    """Return the sign of the left-right offset of two similar structures that lie side by side, and otherwise 0."""
    lateral_offset, *other_offsets = first.centroid - second.centroid
    has_similar_size = _MIN_SIZE_RATIO < first.voxel_count / second.voxel_count < 1 / _MIN_SIZE_RATIO
    has_similar_shape = all(_MIN_EXTENT_RATIO < ratio < 1 / _MIN_EXTENT_RATIO for ratio in first.std / second.std)
    is_side_by_side = abs(lateral_offset) > 2 * max(first.std[0], np.linalg.norm(other_offsets))
    return np.sign(lateral_offset) if has_similar_size and has_similar_shape and is_side_by_side else 0
