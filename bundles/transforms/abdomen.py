"""Anatomical constraints on the mask of a CT, independent of the model that predicted it.

A model trained only on abdomens predicts liver in the brain. However, no abdominal organ lies inside the skull, and
all of them lie in one contiguous range of slices.
"""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from bundles.io.image import MedicalImage
from bundles.models.recipe import Preprocessing
from bundles.transforms.slice_orientation import SliceOrientation

ABDOMINAL_ORGANS = ("liver", "spleen", "pancreas", "stomach", "gallbladder", "left kidney", "right kidney")
BONE_HU = 200  # lower threshold of bone
BODY_HU = -110  # lower threshold of any tissue

_LABEL_VALUE_COUNT = 256
_MAX_ORGAN_GAP_MM = 40  # a longer gap without organs separates two slice ranges
_MIN_TRUNK_AREA_MM2 = 20_000
_MIDLINE_HALF_WIDTH_MM = 25
_MIN_HEAD_AREA_CM2 = 60
_MAX_HEAD_AREA_CM2 = 450
_MIN_SKULL_LENGTH_MM = 10
_HEAD_MARGIN_MM = 80  # from the slices with a closed skull to the vertex, and to the jaw
_SKULL_RADII_MM = np.arange(25, 125, 1.5)
_RAY_DIRECTIONS = np.exp(2j * np.pi * np.arange(48) / 48)  # unit vectors as complex numbers
_MIN_BONE_RAY_FRACTION = 0.9  # in the thorax, half of the rays pass between the ribs


def is_abdominal(classes: Sequence[str], settings: Preprocessing) -> bool:
    """Return whether a model with these class names and this preprocessing segments abdominal organs in CT."""
    return settings.modality == "ct" and not set(classes).isdisjoint(ABDOMINAL_ORGANS)


def restrict_to_abdomen(mask: np.ndarray, image: MedicalImage, classes: Sequence[str]) -> np.ndarray:
    """Remove abdominal organs from the head and from outlying slices, and the aorta from the head.

    Args:
        mask: uint8 class indices on the grid of `image`. It is not modified.
        image: a CT in Hounsfield units.
        classes: class names by index, starting with the background.

    Returns:
        A filtered copy, or `mask` itself if there is nothing to remove.
    """
    if set(classes).isdisjoint(ABDOMINAL_ORGANS):
        return mask
    orientation = SliceOrientation.from_image(image, "ct")
    is_organ = _build_class_lookup(classes, ABDOMINAL_ORGANS)
    is_excluded_from_head = _build_class_lookup(classes, (*ABDOMINAL_ORGANS, "aorta"))
    frames = zip(orientation.view_slices(image.first_channel), orientation.view_slices(mask), strict=False)
    filtered_mask = mask
    for frame_index, (intensities, labels) in enumerate(frames):
        voxel_counts = np.array([_count_foreground_pixels(label_slice) for label_slice in labels])
        has_excluded_class = voxel_counts[:, is_excluded_from_head].any(1)
        is_head = _find_head_slices(intensities, labels, has_excluded_class, orientation.spacing)
        organ_counts = voxel_counts[:, is_organ] * ~is_head[:, None]
        is_outlier = _find_outlier_slices(organ_counts, is_head, orientation.spacing[0])
        for slice_index in np.flatnonzero((is_head & has_excluded_class) | is_outlier):
            if filtered_mask is mask:
                filtered_mask = mask.copy("K")
            label_slice = orientation.view_slices(filtered_mask)[frame_index, slice_index]
            is_removed = is_excluded_from_head if is_head[slice_index] else is_organ
            label_slice[is_removed[label_slice]] = 0
    return filtered_mask


def is_spine_anterior(mask: np.ndarray, image: MedicalImage) -> bool:
    """Return whether the bone along the midline is anterior according to the header.

    Args:
        mask: class indices on the grid of `image`. Only slices with foreground are examined, unless there are none.
        image: a CT in Hounsfield units.
    """
    orientation = SliceOrientation.from_image(image, "ct")
    intensities = orientation.view_slices(image.first_channel)[0]
    labels = orientation.view_slices(mask)[0]
    stride = max(round(2 / orientation.spacing[2]), 1)  # to about 2 mm
    slice_indices = np.flatnonzero(labels[:, ::4, ::4].any((1, 2)))
    if len(slice_indices) == 0:
        slice_indices = np.arange(len(intensities))
    posterior_offsets = []
    for slice_index in slice_indices[:: max(len(slice_indices) // 16, 1)]:
        image_slice = intensities[slice_index, ::stride, ::stride]
        rows, columns = np.nonzero(find_body(image_slice))
        if len(rows) * np.prod(orientation.spacing[1:]) * stride**2 < _MIN_TRUNK_AREA_MM2:
            continue
        midline_distances_mm = np.abs(columns - columns.mean()) * orientation.spacing[2] * stride
        is_spine = (image_slice[rows, columns] > BONE_HU) & (midline_distances_mm < _MIDLINE_HALF_WIDTH_MM)
        if is_spine.sum() >= 20:
            posterior_offsets.append((np.median(rows[is_spine]) - rows.mean()) / np.ptp(rows))
    is_anterior = np.array(posterior_offsets) < -0.05
    return len(is_anterior) >= 3 and bool(is_anterior.mean() > 0.75)


def find_body(image_slice: np.ndarray) -> np.ndarray:
    """Return the largest connected component of tissue in a slice in Hounsfield units. It excludes table and arms."""
    component_map, component_count = ndimage.label(image_slice > BODY_HU)
    if component_count == 0:
        return component_map > 0
    largest_component = np.bincount(component_map.ravel())[1:].argmax() + 1
    return component_map == largest_component


def _build_class_lookup(classes: Sequence[str], names: Sequence[str]) -> np.ndarray:
    """Return a Boolean lookup table that is true at the indices of the classes in `names`."""
    class_indices = [index for index, name in enumerate(classes) if name in names]
    return np.isin(np.arange(_LABEL_VALUE_COUNT), class_indices)


def _count_foreground_pixels(label_slice: np.ndarray) -> np.ndarray:
    """Return the pixel count of each nonzero value. Flipped axes are undone, to read the slice in memory order."""
    row_step, column_step = (-1 if stride < 0 else 1 for stride in label_slice.strides)
    values = label_slice[::row_step, ::column_step].ravel("K")
    return np.bincount(values[values > 0], minlength=_LABEL_VALUE_COUNT)


def _find_head_slices(
    intensities: np.ndarray, labels: np.ndarray, has_excluded_class: np.ndarray, spacing: tuple[float, ...]
) -> np.ndarray:
    """Return whether each slice shows the head: it has a closed skull, or is narrow and near a slice that has."""
    stride = max(round(4 / spacing[2]), 1)  # to about 4 mm
    is_tissue = intensities[:, ::stride, ::stride] > BODY_HU
    areas_cm2 = is_tissue.sum((1, 2)) * spacing[1] * spacing[2] * stride**2 / 100
    is_narrow = areas_cm2 < _MAX_HEAD_AREA_CM2
    has_skull = np.zeros(len(intensities), bool)
    if (is_narrow & has_excluded_class).any():
        for index in np.flatnonzero(is_narrow & (areas_cm2 > _MIN_HEAD_AREA_CM2)):
            center = np.argwhere(is_tissue[index]).mean(0) * stride
            has_skull[index] = _is_enclosed_by_bone(intensities[index], labels[index], center, spacing[1:])
    min_slice_count = max(min(round(_MIN_SKULL_LENGTH_MM / spacing[0]), len(has_skull)), 1)
    has_skull = ndimage.binary_opening(has_skull, np.ones(min_slice_count))
    if not has_skull.any():
        return has_skull
    margin_slice_count = max(round(_HEAD_MARGIN_MM / spacing[0]), 1)
    has_head_area = areas_cm2 < 1.25 * areas_cm2[has_skull].max()
    return ndimage.binary_dilation(has_skull, iterations=margin_slice_count, mask=has_head_area)


def _is_enclosed_by_bone(
    image_slice: np.ndarray, label_slice: np.ndarray, center: np.ndarray, spacing: tuple[float, ...]
) -> bool:
    """Return whether nearly every ray from `center`, in pixels, intersects bone outside the mask."""
    offsets_mm = _RAY_DIRECTIONS[:, None] * _SKULL_RADII_MM
    rows = np.rint(center[0] + offsets_mm.real / spacing[0]).astype(int).clip(0, image_slice.shape[0] - 1)
    columns = np.rint(center[1] + offsets_mm.imag / spacing[1]).astype(int).clip(0, image_slice.shape[1] - 1)
    is_bone = (image_slice[rows, columns] > BONE_HU) & (label_slice[rows, columns] == 0)
    return bool(is_bone.any(1).mean() >= _MIN_BONE_RAY_FRACTION)


def _find_outlier_slices(organ_counts: np.ndarray, is_head: np.ndarray, slice_spacing_mm: float) -> np.ndarray:
    """Return whether each slice has organs outside the main slice range. `organ_counts` has shape (slice, organ)."""
    is_outlier = organ_counts.any(1)
    slice_indices = np.flatnonzero(is_outlier)
    has_long_gap = (np.diff(slice_indices) - 1) * slice_spacing_mm > _MAX_ORGAN_GAP_MM
    crosses_head = np.diff(is_head.cumsum()[slice_indices]) > 0
    slice_ranges = np.split(slice_indices, np.flatnonzero(has_long_gap | crosses_head) + 1)
    # The cube root ranks a range with many organs above a range with one large organ.
    main_range = max(slice_ranges, key=lambda indices: np.cbrt(organ_counts[indices].sum(0)).sum())
    is_outlier[main_range] = False
    return is_outlier
