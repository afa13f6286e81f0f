"""Digests that identify the input and the mask of a case across runs."""

import os
from hashlib import sha256
from pathlib import Path

import numpy as np

from bundles.io.image import ITK_SUFFIXES, ImageSource, MedicalImage, compute_digest, get_suffix
from bundles.reports.manifest import compute_file_digest, read_file_status
from bundles.utils.files import is_file
from bundles.utils.masks import compute_bounding_box


def compute_image_digests(image: MedicalImage) -> list[str]:
    """Return the digest of the pixels and, for a 2D image, that of its file.

    A large JPEG is decoded at a size that depends on the model, so its pixels alone do not identify it.
    """
    if image.is_2d and is_file(image.path):
        return [image.digest, compute_file_digest(image.path)]
    return [image.digest]


def compute_directory_digest(image: MedicalImage) -> str:
    """Return a digest of the directory that contains the image's file, or its DICOM directory."""
    directory = Path(os.path.abspath(image.path)).parent.resolve()
    return sha256(os.fsencode(directory)).hexdigest()[:12]


def compute_content_digest(mask: np.ndarray, image: MedicalImage) -> str:
    """Return a digest of `image` and of the class indices in `mask`, independent of the mask file's header."""
    bounding_box = compute_bounding_box(mask)  # hashing the background would take several times as long
    if bounding_box is None:
        return image.digest
    return compute_digest(mask[bounding_box], bounding_box, image.digest)


def compute_input_signature(source: ImageSource, config_hash: str) -> str:
    """Return a digest that changes when a file of `source` or the configuration does, without reading the files.

    Args:
        source: the files of an image.
        config_hash: a digest of everything but the image that determines a mask.

    Returns:
        The digest, or "" if the file status cannot show that the image is unchanged.
    """
    # The header of an ITK format can refer to a separate data file.
    if source.error_message or any(get_suffix(path) in ITK_SUFFIXES for path in source.files):
        return ""
    try:
        file_statuses = [(os.path.abspath(path), read_file_status(path)) for path in source.files]
    except OSError:
        return ""
    return sha256(repr((file_statuses, source.frames, source.orientation, config_hash)).encode()).hexdigest()[:20]
