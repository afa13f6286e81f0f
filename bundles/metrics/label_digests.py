"""Digests that identify whether two evaluations used the same labels."""

import nibabel as nib
import numpy as np

from bundles.io.image import compute_digest
from bundles.io.labels import IGNORE_INDEX
from bundles.utils.masks import compute_class_bounding_boxes


def compute_label_digests(label: np.ndarray, affine: np.ndarray | None, class_count: int) -> list[str]:
    """Return a digest of the voxels of each class from 1 on, together with the ignored voxels.

    A digest is independent of the file format, the memory layout, the order and direction of the axes, and the index
    of the class.

    Args:
        label: class indices, of shape (H, W) or (X, Y, Z).
        affine: maps voxel indices to RAS. None for a 2D image.
        class_count: number of classes, including the background.
    """
    if affine is not None:
        label = nib.apply_orientation(label, nib.io_orientation(affine))
    ignored_digest = compute_digest(label == IGNORE_INDEX) if label.max() == IGNORE_INDEX else ""
    digests = []
    for class_index, box in enumerate(compute_class_bounding_boxes(label, class_count - 1), start=1):
        voxels = label[box] == class_index if box else np.zeros((0, 0), bool)
        origin = [int(interval.start) for interval in box or ()]
        # The prefix keeps a spreadsheet from converting the digest to a number.
        digests.append("sha256:" + compute_digest(voxels, label.shape, origin, ignored_digest))
    return digests
