"""Reader for 2D images that are stored in a volume format: NIfTI, NRRD or MetaImage.

The first axis of the file runs along the image's width and the second along its height, as in ITK.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from bundles.io.image import ITK_SUFFIXES, MAX_PIXELS, NIFTI_SUFFIXES, MedicalImage, check_size, get_suffix
from bundles.io.nifti import compute_affine, read_nifti, read_nifti_header
from bundles.io.raster import create_2d_image
from bundles.utils.errors import wrap_read_errors

_COLOR_CHANNEL_COUNTS = (3, 4)


def is_single_slice(path: Path) -> bool:
    """Return whether a file is in a volume format, and its header describes one grayscale or color 2D image.

    Raises:
        InputError: if the header is unreadable.
    """
    if get_suffix(path) not in NIFTI_SUFFIXES + ITK_SUFFIXES:
        return False
    shape, channel_count = _read_shape(path)
    has_two_axes = sum(size > 1 for size in shape[:3]) == 2 and max(shape[3:], default=1) == 1
    return has_two_axes and channel_count in (1, *_COLOR_CHANNEL_COUNTS)


def read_single_slice(path: Path) -> MedicalImage:
    """Read a file for which `is_single_slice` is true as 8-bit RGB, with the pixel spacing of its header.

    Raises:
        InputError: if the file is too large or cannot be decoded.
    """
    shape, channel_count = _read_shape(path)
    check_size(path, shape, MAX_PIXELS)
    read_voxels = _read_nifti_voxels if get_suffix(path) in NIFTI_SUFFIXES else _read_itk_voxels
    voxels, spacing = read_voxels(path, channel_count > 1)
    x_axis, y_axis = (axis for axis, size in enumerate(shape) if size > 1)
    pixels = voxels.reshape(shape[x_axis], shape[y_axis], channel_count).swapaxes(0, 1)
    image = create_2d_image(path, pixels)
    if spacing is None:
        return image
    pixel_mm = (round(spacing[y_axis], 7), round(spacing[x_axis], 7))
    is_calibrated = min(pixel_mm) > 0 and pixel_mm != (1, 1)  # converters write 1 if the spacing is unknown
    return replace(image, pixel_mm=pixel_mm if is_calibrated else None)


def _read_shape(path: Path) -> tuple[tuple[int, ...], int]:
    """Return the sizes of the spatial and time axes in the header, and the number of values for each voxel."""
    if get_suffix(path) in ITK_SUFFIXES:
        from bundles.io.itk import read_itk_header

        itk_header = read_itk_header(path)
        return itk_header.GetSize(), itk_header.GetNumberOfComponents()
    header = read_nifti_header(path)
    with wrap_read_errors(path, "NIfTI"):
        shape = header.get_data_shape()
        # Color is stored either in an RGB data type or along the fifth axis.
        return shape[:4], max(len(header.get_data_dtype()), 1) * int(np.prod(shape[4:]))


def _read_nifti_voxels(path: Path, is_color: bool) -> tuple[np.ndarray, tuple[float, ...] | None]:
    """Return the voxels in the file's axis order with any color axis last, and the spacing in mm if it is defined."""
    if not is_color:
        volume = read_nifti(path)
        return volume.array, volume.spacing if volume.has_spacing else None
    with wrap_read_errors(path, "NIfTI"):
        nibabel_image: Any = nib.load(path, mmap=False)
        voxels = np.asanyarray(nibabel_image.dataobj)
        spacing = tuple(nib.affines.voxel_sizes(compute_affine(nibabel_image.header)).tolist())
    return structured_to_unstructured(voxels) if voxels.dtype.names else voxels, spacing


def _read_itk_voxels(path: Path, is_color: bool) -> tuple[np.ndarray, tuple[float, ...] | None]:
    """Return the same as `_read_nifti_voxels` for a NRRD or MetaImage file. A color file counts as uncalibrated."""
    from bundles.io.itk import read_itk, read_pixels

    if not is_color:
        volume = read_itk(path)
        return volume.array, volume.spacing if volume.has_spacing else None
    voxels = read_pixels(path, "an image", image_io="")
    return np.moveaxis(voxels.T, 0, -1), None
