"""Checks of an abdominal CT's orientation against its anatomy.

Offsets are in standard deviations of the trunk's coordinates, so they depend on neither body size nor spacing.
The ranges in the comments are those of the well-segmented Synapse training volumes.
"""

import numpy as np
from scipy import ndimage

from bundles.metrics.trunk import TrunkSample, compute_moments
from bundles.transforms.abdomen import BODY_HU, BONE_HU

SPINE_ANTERIOR_NOTE = "The spine lies in front, so the header most likely swaps front and back."
_SPINE_LATERAL_NOTE = "The spine lies at the side, so the header most likely swaps the left-right and front-back axes."
_NOT_AXIAL_NOTE = (
    "The trunk runs across the axial slices, so the header most likely swaps the head-foot axis with another."
)
_MIRRORED_NOTE = "The liver lies on the left, so the header most likely swaps left and right."
_INVERTED_NOTE = "The kidneys lie above the liver and spleen, so the header most likely swaps head and foot."

_MIN_END_TISSUE_FRACTION = 0.12  # 0.19 to 0.52 in the end slices, and at most 0.04 on both of two opposite sides
_MIN_SPINE_PERSISTENCE = 0.15  # 0.31 to 0.56
_SPINE_OFFSET = 0.3  # 0.42 to 1.08 posteriorly, and at most 0.12 laterally
_MIRROR_SCORE = 0.25  # about -1.5
_INVERSION_SCORE = -0.5  # 0.6 to 2.3
_PARENCHYMA_WINDOWS_HU = ((20, 200), (-20, 200))  # the second includes a fatty liver, but also fluid
_MIN_PARENCHYMA_FRACTION = 0.002  # of the trunk
_LATERAL_OFFSET = 0.4


def find_axis_error(sample: TrunkSample) -> str | None:
    """Return a sentence that names the axis on which the anatomy contradicts the header, or None."""
    if _is_trunk_across_slices(sample):
        return _NOT_AXIAL_NOTE
    posterior_offset, left_offset = _locate_spine(sample)
    is_centered = abs(left_offset) < _SPINE_OFFSET
    if posterior_offset < -_SPINE_OFFSET and is_centered:
        return SPINE_ANTERIOR_NOTE
    is_deeper_than_wide = sample.deviation[1] > sample.deviation[2]
    if not is_centered and abs(left_offset) > 2 * abs(posterior_offset) and is_deeper_than_wide:
        return _SPINE_LATERAL_NOTE
    # A spine off the center means that one side is cropped, and then the sides cannot be compared.
    if is_centered and _compute_mirror_score(sample) > _MIRROR_SCORE:
        return _MIRRORED_NOTE
    if _compute_kidney_offset(sample) < _INVERSION_SCORE:
        return _INVERTED_NOTE
    return None


def _is_trunk_across_slices(sample: TrunkSample) -> bool:
    """Detect tissue at both ends of an in-plane axis. Only the head-foot axis should end inside the body."""
    fractions = []  # of tissue in the first and the last plane along each axis
    for axis in range(3):
        end_planes = np.moveaxis(sample.image, axis, 0)[[0, -1]]
        fractions.append((end_planes > BODY_HU).mean((1, 2)))
    in_plane_fraction = max(fractions[1].min(), fractions[2].min())
    return bool(in_plane_fraction > max(_MIN_END_TISSUE_FRACTION, 1.5 * fractions[0].max()))


def _locate_spine(sample: TrunkSample) -> np.ndarray:
    """Return the posterior and left offsets of the position that is bone in most slices, or zeros without one."""
    is_bone = (sample.image > BONE_HU) & sample.trunk
    sigma = 0.15 * np.sqrt(sample.deviation[1:].prod())
    persistence = ndimage.gaussian_filter(is_bone[sample.slice_indices].mean(0), sigma)
    if persistence.max() < _MIN_SPINE_PERSISTENCE:
        return np.zeros(2)
    position = np.unravel_index(persistence.argmax(), persistence.shape)
    return (position - sample.centroid[1:]) / sample.deviation[1:]


def _compute_mirror_score(sample: TrunkSample) -> float:
    """Add the image's and the mask's score for a liver on the left. Each is about -1 in a valid image.

    The mask alone is not enough: in a mirrored image, a network confuses regions of the liver and the spleen.
    """
    score = _compute_parenchyma_asymmetry(sample)
    if "liver" in sample.organs:
        centroid, _ = compute_moments(sample.organs["liver"])
        score += (centroid[2] - sample.centroid[2]) / sample.deviation[2]
    return float(score)


def _compute_parenchyma_asymmetry(sample: TrunkSample) -> float:
    """Return (left - right) / (left + right) of the soft tissue in wide, uniform regions, of which most is liver."""
    image = sample.image[sample.slice_indices].clip(-125, 275).astype(np.float32)
    denoised_image = ndimage.uniform_filter(image, (1, 3, 3))
    width = int(0.8 * np.sqrt(sample.deviation[1:].prod())) | 1
    column_indices = []
    for lower, upper in _PARENCHYMA_WINDOWS_HU:
        is_soft_tissue = (denoised_image > lower) & (denoised_image < upper) & sample.trunk[sample.slice_indices]
        is_parenchyma = ndimage.uniform_filter(is_soft_tissue.astype(np.float32), (1, width, width)) > 0.97
        column_indices.append(np.nonzero(is_parenchyma)[2])
    offsets = (np.concatenate(column_indices) - sample.centroid[2]) / sample.deviation[2]
    lateral_signs = np.sign(offsets[np.abs(offsets) > _LATERAL_OFFSET])
    if len(lateral_signs) < _MIN_PARENCHYMA_FRACTION * np.count_nonzero(sample.trunk):
        return 0.0
    return float(lateral_signs.mean())


def _compute_kidney_offset(sample: TrunkSample) -> float:
    """Return how far the kidneys lie below the liver, spleen and stomach, in their combined standard deviation."""
    upper_organs = [sample.organs[name] for name in ("liver", "spleen", "stomach") if name in sample.organs]
    kidneys = [sample.organs[name] for name in ("left kidney", "right kidney") if name in sample.organs]
    if not upper_organs or not kidneys:
        return 0.0
    upper_region = np.any(upper_organs, axis=0)
    kidney_region = np.any(kidneys, axis=0)
    if upper_region[-1].any() and kidney_region[-1].any():  # a lower abdomen, where the liver's tip can lie lowest
        return 0.0
    upper_centroid, upper_deviation = compute_moments(upper_region)
    kidney_centroid, kidney_deviation = compute_moments(kidney_region)
    return float((upper_centroid[0] - kidney_centroid[0]) / np.hypot(upper_deviation[0], kidney_deviation[0]))
