"""Align a label map to the grid of its image by permuting, flipping and padding axes.

Labels are never resampled, because the user has to decide whether interpolation is acceptable.
"""

from itertools import product
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.affines import voxel_sizes
from numpy.typing import ArrayLike
from PIL import ExifTags, Image, ImageOps

from bundles.io.gantry_tilt import restore_label_shear
from bundles.io.image import RASTER_SUFFIXES, MedicalImage, get_suffix
from bundles.io.orientation import get_axis_directions, get_itk_affine
from bundles.utils.errors import InputError, wrap_read_errors

_POSITION_TOLERANCE = 0.25  # in voxels, at the corners of the label
_SPACING_TOLERANCE = 1e-3  # relative
_IDENTITY_ORIENTATION = 1
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # EXIF orientations that swap width and height
_INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # every other EXIF orientation is its own inverse


def align_to_image_grid(
    path: Path, values: np.ndarray, affine: np.ndarray, image: MedicalImage, allow_any_crop: bool = False
) -> np.ndarray:
    """Reorient a label volume to the axes of `image`, and pad it if it is cropped.

    Args:
        path: label file, for error messages.
        values: label volume of shape (X, Y, Z) or (X, Y, Z, T).
        affine: voxel-to-RAS matrix of `values`, in mm.
        image: image that the label belongs to.
        allow_any_crop: whether the file format permits cropping. Otherwise a smaller label must be cropped to its
            foreground, because any other one could belong to a different image.

    Returns:
        The label in the shape of `image`.

    Raises:
        InputError: if the label is on a different grid.
    """
    values, affine = restore_label_shear(values, affine, image)
    reoriented, offset = locate_in_image(path, values, affine, image)
    has_image_shape = reoriented.shape == image.shape
    if has_image_shape and not offset.any():
        return reoriented
    has_image_rank = reoriented.ndim == len(image.shape)
    if has_image_rank and (allow_any_crop or _is_cropped_to_foreground(reoriented, offset, image.shape)):
        padded = np.zeros(image.shape, values.dtype, order="F")
        paste_label(path, reoriented, offset, padded, image)
        return padded
    if has_image_shape:
        raise _create_misalignment_error(path, image, np.abs(offset).max())
    raise create_shape_mismatch_error(path, reoriented.shape, image)


def locate_in_image(
    path: Path, values: np.ndarray, affine: np.ndarray, image: MedicalImage
) -> tuple[np.ndarray, np.ndarray]:
    """Reorient a label volume to the axes of `image`, and compute its offset.

    Args:
        path: label file, for error messages.
        values: label volume of shape (X, Y, Z) or (X, Y, Z, T).
        affine: voxel-to-RAS matrix of `values`, in mm.
        image: volume that the label belongs to.

    Returns:
        The reoriented label, and the index of its first voxel in `image`, of shape (3,).

    Raises:
        InputError: if the voxel centers of the label and the image do not coincide.
    """
    assert image.affine is not None
    if image.has_orientation:
        return _locate_on_grid(path, values, affine, image, image.affine)
    # The label has either the geometry that its tool assumed for the image, or the orientation that the image lacks.
    label_axes = nib.io_orientation(affine)
    has_header_axes = np.array_equal(label_axes, nib.io_orientation(image.affine))
    image_affine = image.affine if has_header_axes else get_itk_affine(image)
    has_image_axes = np.array_equal(label_axes, get_axis_directions(image, image.modality))
    if has_image_axes and values.shape == image.shape and has_same_spacing(voxel_sizes(affine), image):
        return values, np.zeros(3, int)
    return _locate_on_grid(path, values, affine, image, image_affine)


def has_same_spacing(spacing: ArrayLike, image: MedicalImage) -> bool:
    """Return whether the voxel size `spacing`, in mm for each of three axes, is that of `image`."""
    return bool(np.allclose(spacing, image.spacing, rtol=_SPACING_TOLERANCE))


def paste_label(path: Path, values: np.ndarray, offset: np.ndarray, target: np.ndarray, image: MedicalImage) -> None:
    """Merge `values` into `target` in place, keeping the larger value of each voxel.

    Args:
        path: label file, for error messages.
        values: label with the axes of `target`. Its background may extend beyond `target`.
        offset: index in `target` of the first voxel of `values`, for each spatial axis.
        target: array to modify.
        image: image that the label belongs to, for error messages.

    Raises:
        InputError: if `values` has foreground outside `target`.
    """
    spatial_dims = len(offset)
    label_shape = np.array(values.shape[:spatial_dims])
    target_shape = np.array(target.shape[:spatial_dims])
    start = offset.clip(0, target_shape)
    stop = (offset + label_shape).clip(0, target_shape)
    # If the arrays are disjoint along an axis, start equals stop there and both regions are empty.
    source_region = values[tuple(map(slice, start - offset, stop - offset, strict=True))]
    target_region = target[tuple(map(slice, start, stop, strict=True))]
    outside_count = np.count_nonzero(values) - np.count_nonzero(source_region)
    if outside_count:
        raise InputError(
            path,
            f"is on a different grid than {image.path}: {outside_count} labeled voxels are outside that image. "
            "Check that the label belongs to the image.",
        )
    np.maximum(target_region, source_region, out=target_region)


def apply_exif_orientation(
    path: Path, values: np.ndarray, image: MedicalImage, offset: np.ndarray | None = None
) -> np.ndarray:
    """Convert a 2D label from the stored pixel order of `image` to its displayed order.

    3D Slicer and other tools that are built on ITK ignore the EXIF orientation, so their labels have the stored order.

    Args:
        path: label file, for error messages.
        values: label of shape (H, W).
        image: 2D image that the label belongs to.
        offset: row and column of the first pixel of a cropped label, or None if the format cannot be cropped.

    Returns:
        The reoriented label. If `values` neither has the stored shape nor is cropped, it is returned unchanged.

    Raises:
        InputError: if a cropped label has foreground outside the image.
    """
    orientation = _read_exif_orientation(image.path)
    stored_shape = image.shape[::-1] if orientation in _TRANSPOSING_ORIENTATIONS else image.shape
    if values.shape != stored_shape:
        if offset is None or values.shape == image.shape:
            return values
        padded = np.zeros(stored_shape, values.dtype)
        paste_label(path, values, offset, padded, image)
        values = padded
    if orientation == _IDENTITY_ORIENTATION:
        return values
    return _transpose_array(values, orientation)


def undo_exif_orientation(mask: np.ndarray, image: MedicalImage) -> np.ndarray:
    """Convert a mask of shape (H, W) from the displayed pixel order of `image` to its stored order."""
    orientation = _read_exif_orientation(image.path)
    return _transpose_array(mask, _INVERSE_ORIENTATIONS.get(orientation, orientation))


def create_shape_mismatch_error(path: Path, shape: tuple[int, ...], image: MedicalImage) -> InputError:
    """Return the error for the label file `path`, whose `shape` differs from that of `image`."""
    return InputError(
        path,
        f"is on a different grid than {image.path}: its shape is {shape}, expected {image.shape}. "
        "Check that the label belongs to the image, or resample it to the image.",
    )


def _locate_on_grid(
    path: Path, values: np.ndarray, affine: np.ndarray, image: MedicalImage, image_affine: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the result of `locate_in_image` for an image with the voxel-to-RAS matrix `image_affine`."""
    label_to_image = np.linalg.solve(image_affine, affine)
    orientation = nib.io_orientation(label_to_image)
    reoriented = nib.apply_orientation(values, orientation)
    residual = label_to_image @ nib.orientations.inv_ornt_aff(orientation, values.shape[:3]) - np.eye(4)
    offset = np.rint(residual[:3, 3]).astype(int)
    index_ranges = [(0, size - 1) for size in reoriented.shape[:3]]
    corners = np.array([(*corner, 1) for corner in product(*index_ranges)])
    corner_shifts = corners @ residual[:3].T
    if np.abs(corner_shifts - offset).max() > _POSITION_TOLERANCE:
        # An integer offset is valid only for a cropped label.
        displacements = corner_shifts if reoriented.shape == image.shape else corner_shifts - offset
        raise _create_misalignment_error(path, image, np.abs(displacements).max())
    return reoriented, offset


def _read_exif_orientation(path: Path) -> int:
    """Return the EXIF orientation of an image file, from 1 to 8, or 1 if it has no valid one."""
    if get_suffix(path) not in RASTER_SUFFIXES or path.suffix.lower() == ".gz":
        return _IDENTITY_ORIENTATION
    with wrap_read_errors(path, "a raster image"), Image.open(path) as raster:
        orientation = raster.getexif().get(ExifTags.Base.Orientation, _IDENTITY_ORIENTATION)
    return orientation if orientation in range(1, 9) else _IDENTITY_ORIENTATION


def _transpose_array(values: np.ndarray, orientation: int) -> np.ndarray:
    """Apply an EXIF orientation to an array of shape (H, W) with Pillow."""
    raster = Image.fromarray(np.ascontiguousarray(values))
    raster.getexif()[ExifTags.Base.Orientation] = orientation
    return np.array(ImageOps.exif_transpose(raster))


def _is_cropped_to_foreground(values: np.ndarray, offset: np.ndarray, image_shape: tuple[int, ...]) -> bool:
    """Return whether several axes are cropped, and every cropped face is within one voxel of the foreground."""
    is_start_cropped = offset > 0
    is_end_cropped = offset + values.shape[:3] < image_shape[:3]
    faces = [np.moveaxis(values, axis, 0)[:2] for axis in np.flatnonzero(is_start_cropped).tolist()]
    faces += [np.moveaxis(values, axis, 0)[-2:] for axis in np.flatnonzero(is_end_cropped).tolist()]
    cropped_axis_count = int(np.sum(is_start_cropped | is_end_cropped))
    return cropped_axis_count > 1 and all(face.any() for face in faces)


def _create_misalignment_error(path: Path, image: MedicalImage, displacement: float) -> InputError:
    """Return the error for a label that is up to `displacement` voxels off the grid of `image`."""
    return InputError(
        path,
        f"is on a different grid than {image.path}: its spacing, direction or origin displaces it by up to "
        f"{displacement:.1f} voxels. Resample it to the image, or copy the image's header to it.",
    )
