"""Encode class probabilities as NIfTI or TIFF."""

import io
from collections.abc import Iterable

import numpy as np
from PIL import Image

from bundles.io.gantry_tilt import correct_shear, get_orthogonal_grid
from bundles.io.image import MedicalImage
from bundles.io.nifti import write_nifti_probabilities


def encode_probabilities(
    probabilities: Iterable[np.ndarray], class_count: int, image: MedicalImage
) -> tuple[str, bytes]:
    """Encode probabilities as NIfTI on the grid of the mask file or, for a 2D image, as a TIFF with one page per class.

    Args:
        probabilities: one uint8 array for each class, in the shape of `image`. 255 means a probability of 1.
        class_count: number of classes, including the background.
        image: image that was segmented.

    Returns:
        The file name suffix and the file content.
    """
    buffer = io.BytesIO()
    if image.is_2d:
        pages = [Image.fromarray(channel / np.float32(255)) for channel in probabilities]
        pages[0].save(buffer, "TIFF", save_all=True, append_images=pages[1:], compression="tiff_adobe_deflate")
        return "_prob.tif", buffer.getvalue()
    # The voxels that shear correction adds are background with a probability of 1.
    volumes = (
        correct_shear(channel, image, 255 if class_index == 0 else 0)
        for class_index, channel in enumerate(probabilities)
    )
    write_nifti_probabilities(buffer, volumes, class_count, get_orthogonal_grid(image), "medseg probabilities")
    return "_prob.nii.gz", buffer.getvalue()
