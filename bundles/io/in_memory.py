"""Converting the image objects of other libraries to `MedicalImage`."""

from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch
from monai.data import MetaTensor
from PIL import Image, ImageOps

from bundles.io.image import MedicalImage, create_volume
from bundles.io.nifti import convert_nibabel_image
from bundles.io.raster import create_2d_image
from bundles.utils.errors import UserError

# The name of an image without a file, in messages and tables.
ARRAY_PATH = Path("array")


def convert_to_medical_image(image: Any, is_2d: bool, affine: np.ndarray | None = None) -> MedicalImage:
    """Convert an image in memory.

    Args:
        image: a nibabel, SimpleITK or PIL image, a `MetaTensor`, or an array. An array is (H, W) or (H, W, 3) for a 2D
            image, and (X, Y, Z) or (X, Y, Z, T) for a volume.
        is_2d: whether a 2D image is expected rather than a volume.
        affine: for the array of a volume, the 4x4 matrix from voxel indices to RAS coordinates in mm.

    Raises:
        UserError: if `image` has another type or dimension, or if `affine` is missing or redundant.
    """
    is_sitk_image = type(image).__module__.startswith("SimpleITK")  # importing SimpleITK takes 0.2 s
    if affine is not None and (is_sitk_image or isinstance(image, nib.Nifti1Pair | MetaTensor)):
        raise UserError(f"A {type(image).__name__} has an affine already. Leave out `affine`.")
    if is_sitk_image:
        from bundles.io.itk import convert_sitk_image

        converted = convert_sitk_image(ARRAY_PATH, image, is_2d)
    elif isinstance(image, nib.Nifti1Pair):
        converted = convert_nibabel_image(image)
    elif isinstance(image, MetaTensor):
        converted = _convert_meta_tensor(image, is_2d)
    elif isinstance(image, Image.Image):
        converted = _convert_pil_image(image)
    else:
        converted = _convert_array(image, is_2d, affine)
    if converted.is_2d != is_2d:
        actual, expected = ("volume", "2D images") if is_2d else ("2D image", "volumes")
        raise UserError(f"This {type(image).__name__} is a {actual}, but this bundle segments {expected}.")
    return converted


def _convert_array(values: Any, is_2d: bool, affine: np.ndarray | None) -> MedicalImage:
    array = values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise UserError(f"Expected a path or an image, got {type(values).__name__}. For several, use `predict_all`.")
    if is_2d:
        return create_2d_image(ARRAY_PATH, array)
    if np.shape(affine) != (4, 4):
        raise UserError("The array of a volume needs its 4x4 `affine`, which gives its spacing and orientation.")
    return create_volume(ARRAY_PATH, array, np.asarray(affine, float))


def _convert_pil_image(image: Image.Image) -> MedicalImage:
    upright = ImageOps.exif_transpose(image)
    has_high_bit_depth = upright.mode.startswith(("I", "F"))  # `convert` would clip these modes at 255
    return create_2d_image(ARRAY_PATH, np.array(upright if has_high_bit_depth else upright.convert("RGB")))


def _convert_meta_tensor(image: MetaTensor, is_2d: bool) -> MedicalImage:
    """Convert a tensor in MONAI's axis order, in which a 2D image is (width, height)."""
    array = image.as_tensor().numpy(force=True)
    spatial_dims = 2 if is_2d else 3
    file_shape = tuple(int(length) for length in image.meta.get("spatial_shape", ()))
    if len(file_shape) == 2 and not is_2d:
        raise UserError("This MetaTensor is a 2D image, but this bundle segments volumes.")
    if array.ndim > spatial_dims:
        # `LoadImage` leaves the channels last, unless it is given `ensure_channel_first`.
        is_channel_last = array.shape[:-1] == file_shape and array.shape[1:] != file_shape
        array = array if is_channel_last else np.moveaxis(array, 0, -1)
    if is_2d:
        pixels = array.swapaxes(0, 1)
        has_uint8_values = pixels.max() > 1 and np.array_equal(pixels, pixels.clip(0, 255).round())
        return create_2d_image(ARRAY_PATH, pixels.astype(np.uint8) if has_uint8_values else pixels)
    affine = image.affine.numpy(force=True)
    if image.meta.get("space") == "LPS":
        affine = np.diag([-1.0, -1.0, 1.0, 1.0]) @ affine
    return create_volume(ARRAY_PATH, array, affine)
