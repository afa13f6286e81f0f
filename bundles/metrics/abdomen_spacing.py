"""Checks of an abdominal CT's spacing against its anatomy.

They compare proportions and not sizes, because a child is small in every direction.
"""

import numpy as np

from bundles.io.image import MedicalImage
from bundles.metrics.trunk import TrunkSample, compute_moments
from bundles.transforms.slice_orientation import SliceOrientation

# Typical values of the Synapse training volumes. An elongation is a head-foot extent over an in-plane extent.
_ORGAN_ELONGATIONS = {"left kidney": 1.68, "right kidney": 1.68, "liver": 0.9, "spleen": 0.98}
_ABDOMEN_ELONGATION = 0.67
# The largest accepted factor between the median elongation and the typical one, for 1, 2, 3 and more estimates.
_ELONGATION_TOLERANCES = (2.2, 1.7, 1.55, 1.4)
_MIN_ORGAN_FRACTION = 0.002  # of the trunk; a smaller region is a fragment, whose shape is uninformative
_END_MARGIN = 2  # slices; a network often misses an organ in the last one
_TRUNK_DIAMETER_MM = (85, 550)  # from a newborn to the widest field of view
_TRUNK_WIDTH_TO_DEPTH = (0.8, 2.1)  # 1.14 to 1.48 in the training volumes
_SCANNER_MATRICES = (512, 768, 1024)


def find_placeholder_spacing(image: MedicalImage) -> str | None:
    """Return a sentence if the geometry is a file writer's default, or else None.

    An image that was resampled to 1 mm no longer has a scanner's matrix, and it keeps its origin.
    """
    assert image.affine is not None
    orientation = SliceOrientation.from_image(image, "ct")
    row_count, column_count = (image.shape[axis] for axis in orientation.axes[1:])
    has_scanner_matrix = row_count == column_count and row_count in _SCANNER_MATRICES
    has_origin = image.has_orientation and image.affine[:3, 3].any()
    if has_scanner_matrix and not has_origin and np.allclose(orientation.spacing[1:], 1, rtol=0, atol=1e-6):
        return "The header has pixels of exactly 1 mm and no origin, which is a placeholder. Set the image's spacing."
    return None


def find_spacing_error(sample: TrunkSample) -> str | None:
    """Return a sentence that says which proportion of the anatomy contradicts the spacing, or None."""
    depth_mm, width_mm = 4 * sample.deviation[1:] * sample.spacing[1:]  # the axes of an ellipse with these moments
    diameter_mm = float(np.sqrt(depth_mm * width_mm))
    is_trunk_complete = not _touches_slice_edge(sample.trunk, min_fraction=0.3)
    is_too_small = diameter_mm < _TRUNK_DIAMETER_MM[0]
    is_distorted = not _TRUNK_WIDTH_TO_DEPTH[0] < width_mm / depth_mm < _TRUNK_WIDTH_TO_DEPTH[1]
    if diameter_mm > _TRUNK_DIAMETER_MM[1] or (is_trunk_complete and (is_too_small or is_distorted)):
        return f"The trunk measures {width_mm:.0f} x {depth_mm:.0f} mm, so the in-plane spacing is most likely wrong."

    estimates = _estimate_organ_elongations(sample)
    if is_trunk_complete and len(sample.organs) > len(_ORGAN_ELONGATIONS):
        elongation = len(sample.slice_indices) * sample.spacing[0] / diameter_mm
        estimates.append((elongation / _ABDOMEN_ELONGATION, _is_within_slices(sample.slice_indices, sample)))
    complete_ratios = [ratio for ratio, is_complete in estimates if is_complete]
    if _exceeds_tolerance([1 / ratio for ratio in complete_ratios]):
        return _describe_elongation(complete_ratios, "small", "large")
    # A structure that the field of view truncates gives a lower bound, which can still be too large.
    for ratios in (complete_ratios, [ratio for ratio, _ in estimates]):
        if _exceeds_tolerance(ratios):
            return _describe_elongation(ratios, "large", "small")
    return None


def _estimate_organ_elongations(sample: TrunkSample) -> list[tuple[float, bool]]:
    """Return each organ's elongation relative to the typical one, and whether the slices cover the organ."""
    estimates = []
    min_voxel_count = _MIN_ORGAN_FRACTION * np.count_nonzero(sample.trunk)
    for name, typical_elongation in _ORGAN_ELONGATIONS.items():
        region = sample.organs.get(name)
        if region is None or np.count_nonzero(region) < min_voxel_count or _touches_slice_edge(region):
            continue
        length_mm, depth_mm, width_mm = compute_moments(region)[1] * sample.spacing
        is_complete = _is_within_slices(np.flatnonzero(region.any((1, 2))), sample)
        estimates.append((float(length_mm / np.sqrt(depth_mm * width_mm) / typical_elongation), is_complete))
    return estimates


def _is_within_slices(slice_indices: np.ndarray, sample: TrunkSample) -> bool:
    """Return whether the sorted `slice_indices` keep `_END_MARGIN` from both ends of the volume."""
    return bool(slice_indices[0] >= _END_MARGIN and slice_indices[-1] < len(sample.image) - _END_MARGIN)


def _touches_slice_edge(region: np.ndarray, min_fraction: float = 0.0) -> bool:
    """Return whether `region` has, at an in-plane edge, more than `min_fraction` of its largest parallel section."""
    sections = (np.count_nonzero(region, axis=axes) for axes in ((0, 1), (0, 2)))
    return any(max(counts[0], counts[-1]) > min_fraction * counts.max() for counts in sections)


def _exceeds_tolerance(ratios: list[float]) -> bool:
    """Return whether the median of `ratios` exceeds the tolerance for that number of estimates."""
    if not ratios:
        return False
    tolerance = _ELONGATION_TOLERANCES[min(len(ratios), len(_ELONGATION_TOLERANCES)) - 1]
    return bool(np.median(np.log(ratios)) > np.log(tolerance))


def _describe_elongation(ratios: list[float], slice_error: str, in_plane_error: str) -> str:
    """Return the note for an implausible elongation. Each error is "small" or "large"."""
    return (
        f"For their width, the organs are {np.median(ratios):.1f} times as long as usual, so the header's slice "
        f"distance is most likely too {slice_error}, or its in-plane spacing too {in_plane_error}."
    )
