"""Shear correction for the masks of series that were acquired with gantry tilt.

ITK, and therefore 3D Slicer, displays a NIfTI file with a sheared affine at the wrong position. Such a mask is stored
on a larger orthogonal grid, in which each slice is translated by an integer number of pixels. This is lossless.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bundles.io.image import MedicalImage


def is_tilted(image: MedicalImage) -> bool:
    """Return whether the mask of `image` needs shear correction.

    A NIfTI image never does: its mask inherits its header, so viewers position both identically.
    """
    return image.affine is not None and image.header is None and bool(_compute_slice_offsets(image).any())


def correct_shear(mask: np.ndarray, image: MedicalImage, fill_value: int = 0) -> np.ndarray:
    """Move `mask` to the orthogonal grid of `image`, or return it unchanged if `image` is not tilted.

    Args:
        mask: array with the shape `image.shape`.
        image: volume that defines the sheared grid.
        fill_value: value of the voxels that no slice covers.
    """
    if not is_tilted(image):
        return mask
    corrected_mask = np.full(_compute_orthogonal_shape(image), fill_value, mask.dtype, order="F")
    for slice_index, region in enumerate(_iterate_slice_regions(image)):
        corrected_mask[region] = mask[:, :, slice_index]
    return corrected_mask


def get_orthogonal_grid(image: MedicalImage) -> MedicalImage:
    """Return `image` with the `shape` and `affine` of its orthogonal grid. `array` is not resampled."""
    if not is_tilted(image):
        return image
    return replace(image, shape=_compute_orthogonal_shape(image), affine=_compute_orthogonal_affine(image))


def restore_shear(mask: np.ndarray, image: MedicalImage) -> np.ndarray:
    """Invert `correct_shear`. A mask without the shape of the orthogonal grid is returned unchanged."""
    if not is_tilted(image) or mask.shape != _compute_orthogonal_shape(image):
        return mask
    return np.stack([mask[region] for region in _iterate_slice_regions(image)], axis=2)


def restore_label_shear(label: np.ndarray, affine: np.ndarray, image: MedicalImage) -> tuple[np.ndarray, np.ndarray]:
    """Invert `correct_shear` for a label and its affine. A label on any other grid is returned unchanged."""
    assert image.affine is not None
    has_orthogonal_shape = is_tilted(image) and label.shape == _compute_orthogonal_shape(image)
    if has_orthogonal_shape and np.allclose(affine, _compute_orthogonal_affine(image), atol=0.01):
        return restore_shear(label, image), image.affine
    return label, affine


def _compute_shear(image: MedicalImage) -> np.ndarray:
    """Return the in-plane offset between consecutive slices in pixels, with shape (2,)."""
    assert image.affine is not None
    return np.linalg.lstsq(image.affine[:3, :2], image.affine[:3, 2])[0]


def _compute_slice_offsets(image: MedicalImage) -> np.ndarray:
    """Return the integer in-plane offset of each slice from the first, with shape (slices, 2)."""
    return np.rint(np.arange(image.shape[2])[:, None] * _compute_shear(image)).astype(int)


def _compute_orthogonal_affine(image: MedicalImage) -> np.ndarray:
    """Return the affine of the orthogonal grid."""
    assert image.affine is not None
    orthogonal_to_sheared = np.eye(4)
    orthogonal_to_sheared[:2, 2] = -_compute_shear(image)
    orthogonal_to_sheared[:2, 3] = _compute_slice_offsets(image).min(0)
    return image.affine @ orthogonal_to_sheared


def _compute_orthogonal_shape(image: MedicalImage) -> tuple[int, ...]:
    """Return the shape of the orthogonal grid."""
    in_plane_shape = np.ptp(_compute_slice_offsets(image), axis=0) + image.shape[:2]
    return (*in_plane_shape.tolist(), *image.shape[2:])


def _iterate_slice_regions(image: MedicalImage) -> Iterator[tuple[slice, slice, int]]:
    """Yield the index expression of each slice in the orthogonal grid."""
    offsets = _compute_slice_offsets(image)
    for slice_index, (x, y) in enumerate(offsets - offsets.min(0)):
        yield slice(x, x + image.shape[0]), slice(y, y + image.shape[1]), slice_index
