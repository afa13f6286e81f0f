"""Orientation of volumes whose header has none.

The orientation is stored separately from the affine, so that masks, labels and digests keep the header's
geometry.
"""

import logging
from dataclasses import replace

import nibabel as nib
import numpy as np

from bundles.io.image import LPS_TO_RAS, MedicalImage, QualityFlag
from bundles.utils.errors import UserError

log = logging.getLogger(__name__)

DEFAULT_ORIENTATION = "LAS"
_AXIS_OF_CODE = {"L": 0, "R": 0, "A": 1, "P": 1, "S": 2, "I": 2}

# The flag is empty: the anatomy checks decide whether the case is measured.
ORIENTATION_ASSUMED = QualityFlag(
    "", f"The header has no orientation, so {DEFAULT_ORIENTATION} was assumed. Set another with `--orientation`."
)


def parse_orientation(orientation: object) -> str | None:
    """Validate three axis codes, and return them in upper case. None is returned unchanged.

    Args:
        orientation: the direction in which each array index increases, such as "LAS" for left, anterior, superior.

    Raises:
        UserError: if there is not exactly one code for each anatomical axis.
    """
    if orientation is None:
        return None
    codes = str(orientation).upper()
    if sorted(_AXIS_OF_CODE.get(code, -1) for code in codes) != [0, 1, 2]:
        raise UserError(
            f"`--orientation` is {orientation!r}, expected three axis codes such as LAS or LPS: one of L and R, one "
            "of A and P, and one of S and I. Each names the direction in which an array index increases."
        )
    return codes


def set_orientation(image: MedicalImage, orientation: str | None) -> MedicalImage:
    """Return `image` with the axis codes `orientation`, unless these are None or its header has an orientation."""
    if image.has_orientation or orientation is None:
        return image
    return replace(image, orientation=orientation)


def assume_default_orientation(image: MedicalImage) -> MedicalImage:
    """Return `image` with the default orientation and a note, if neither its header nor the caller specifies one."""
    if image.has_orientation or image.orientation:
        return image
    log.warning("%s: %s", image.path, ORIENTATION_ASSUMED.note)
    return replace(image, orientation=DEFAULT_ORIENTATION, quality_flags=(*image.quality_flags, ORIENTATION_ASSUMED))


def get_axis_directions(image: MedicalImage, modality: str | None) -> np.ndarray:
    """Return the RAS axis and the sign of each array axis, with shape (3, 2), as `nibabel.io_orientation` does."""
    if image.has_orientation or not (image.orientation or modality == "ct"):
        return nib.io_orientation(image.affine)
    return nib.orientations.axcodes2ornt(tuple(image.orientation or DEFAULT_ORIENTATION))


def get_itk_affine(image: MedicalImage) -> np.ndarray:
    """Return the affine, from voxel indices to RAS in mm, at which ITK and 3D Slicer display a volume.

    For a NIfTI file without an orientation, ITK assumes LPS and the origin 0, whereas nibabel centers an LAS grid.
    """
    assert image.affine is not None
    if image.has_orientation or image.header is None:
        return image.affine
    return LPS_TO_RAS @ np.diag([*image.spacing, 1])
