"""Computing the digests by which model metadata identifies its training cases."""

from hashlib import sha256

import numpy as np

from bundles.data.case import Case
from bundles.io.image import MedicalImage
from bundles.transforms.slice_orientation import SliceOrientation

_DIGEST_LENGTH = 12  # hexadecimal digits


def compute_fingerprints(case: Case, image: MedicalImage, modality: str) -> frozenset[str]:
    """Compute digests that identify a case regardless of its file name and format.

    Released models store these digests, so the computation must not change.

    Args:
        case: the case, whose `public_ids` are hashed.
        image: its loaded image, whose pixel values are hashed.
        modality: the recipe's `preprocessing.modality`, which determines the slice orientation.

    Returns:
        One digest of the pixel values, and one for each public ID.
    """
    orientation = SliceOrientation.from_image(image, modality, header_only=True)
    dtype = np.uint8 if image.is_2d else np.float32
    pixel_hash = sha256()
    for frame in orientation.view_slices(image.digest_array):
        for image_slice in frame:
            pixel_hash.update(np.ascontiguousarray(image_slice, dtype).data)
    hashes = [pixel_hash, *(sha256(public_id.encode()) for public_id in case.public_ids)]
    return frozenset(hash_object.hexdigest()[:_DIGEST_LENGTH] for hash_object in hashes)
