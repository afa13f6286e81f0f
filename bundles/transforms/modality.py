"""Modality checks, validation of Hounsfield units (HU) for CT, and the intensity range of MRI, which has no unit."""

import numpy as np
from scipy import ndimage

from bundles.io.image import MedicalImage
from bundles.utils.errors import InputError

_LOWER_PERCENTILE = 0.5
_UPPER_PERCENTILES = np.linspace(95, 99.5, 10)  # the last one is the upper end of the range
# Either of two ratios identifies a high-intensity artifact. In ACDC and Sunnybrook, tissue reaches 3.5 for the first
# and 1.9 for the second. All three ratios are between intensities measured from the lower percentile.
_MAX_PEAK_RATIO = 4.0  # 99.5th percentile to 95th percentile
_MAX_STEP_RATIO = 1.95  # an upper percentile to the preceding one
_ARTIFACT_EXTENT_RATIO = 1.5  # to the 95th percentile; brighter voxels that are connected to an artifact belong to it
_MAX_FAT_HU = -30  # every CT of a body contains fat or air, and both are below this value


def check_modality(image: MedicalImage, expected_modality: str) -> None:
    """Check the modality in the header of an image. A header without a modality passes.

    Args:
        image: image to check.
        expected_modality: `"ct"` or `"mri"`.

    Raises:
        InputError: if the header's modality differs from `expected_modality`.
    """
    if image.modality and image.modality != expected_modality:
        raise InputError(
            image.path,
            f"has modality {image.modality!r}, as its header says; expected {expected_modality!r} "
            f"(recipe key preprocessing.modality). Use a bundle for {image.modality!r}.",
        )


def check_hounsfield_units(image: MedicalImage) -> None:
    """Check that the first channel of a CT image is in Hounsfield units.

    Raises:
        InputError: if no value is as low as fat, or soft tissue is near 1000 because the rescale intercept is missing.
    """
    array = image.first_channel
    minimum = array.min()
    if minimum > _MAX_FAT_HU:
        raise InputError(
            image.path,
            f"is not CT in Hounsfield units: its values range from {minimum:g} to {array.max():g}, but air is -1000 "
            "and fat about -100. Use the image from before windowing or normalization.",
        )
    sample = _subsample_array(array)
    sample = sample[(sample > minimum) & (sample > -1100)]  # excludes the padding around the circular field of view
    fat_or_air_count = np.count_nonzero(sample < -60)
    offset_tissue_count = np.count_nonzero((sample > 920) & (sample < 1200))  # soft tissue plus 1024
    if offset_tissue_count > max(0.05 * sample.size, 10 * fat_or_air_count):
        raise InputError(
            image.path,
            "is not CT in Hounsfield units: only its padding is negative, and soft tissue is near 1000, expected near "
            "0. Apply its rescale intercept, which is usually -1024.",
        )


def has_hounsfield_values(image: MedicalImage) -> bool:
    """Return whether a volume contains air and tissue at their Hounsfield units. MRI magnitudes are never negative."""
    sample = _subsample_array(image.first_channel).astype(np.float32)
    tissue = sample[sample > -500]
    if tissue.size == 0:
        return False
    air_fraction = (np.abs(sample + 1000) < 100).mean()
    return bool(air_fraction > 0.1 and np.median(tissue) < 200)


def compute_mri_range(slices: np.ndarray) -> tuple[float, float]:
    """Compute the intensity range to normalize an MRI by.

    High-intensity artifacts that are far brighter than all tissue, such as those from metal, are excluded.

    Args:
        slices: intensities of shape (H, W) or (slice, H, W).

    Returns:
        The 0.5th and the 99.5th percentile.
    """
    lower_value, *upper_values = np.percentile(slices, [_LOWER_PERCENTILE, *_UPPER_PERCENTILES]).tolist()
    upper_offsets = np.array(upper_values) - lower_value
    max_tissue_offset = _MAX_PEAK_RATIO * upper_offsets[0]
    step_indices = np.flatnonzero(upper_offsets[1:] > _MAX_STEP_RATIO * upper_offsets[:-1])
    if step_indices.size:
        max_tissue_offset = min(max_tissue_offset, _MAX_STEP_RATIO * upper_offsets[step_indices[0]])
    artifact_threshold = lower_value + max_tissue_offset
    # If the darker 95% is constant or noise, the bright region is the anatomy and not an artifact.
    if upper_values[-1] <= artifact_threshold or not _has_spatial_structure(np.minimum(slices, upper_values[0])):
        return lower_value, upper_values[-1]
    component_map, _ = ndimage.label(slices > lower_value + _ARTIFACT_EXTENT_RATIO * upper_offsets[0])
    artifact_ids = np.unique(component_map[slices > artifact_threshold])
    tissue = slices[~np.isin(component_map, artifact_ids)]
    return float(np.percentile(tissue, _LOWER_PERCENTILE)), float(np.percentile(tissue, _UPPER_PERCENTILES[-1]))


def _has_spatial_structure(array: np.ndarray) -> bool:
    """Return whether `array` has more than 16 distinct values, and adjacent pixels are correlated."""
    if len(np.unique(array)) <= 16:
        return False
    return bool(np.diff(array.astype(np.float32), axis=-1).var() < array.var())


def _subsample_array(array: np.ndarray) -> np.ndarray:
    """Return a strided view with fewer than 96 elements along each axis."""
    return array[tuple(slice(None, None, max(size // 48, 1)) for size in array.shape)]
