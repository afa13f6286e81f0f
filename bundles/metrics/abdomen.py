"""Checks of an abdominal CT's header against its anatomy."""

from collections.abc import Sequence

import numpy as np

from bundles.io.image import MedicalImage, QualityFlag
from bundles.metrics.abdomen_axes import SPINE_ANTERIOR_NOTE, find_axis_error
from bundles.metrics.abdomen_spacing import find_placeholder_spacing, find_spacing_error
from bundles.metrics.trunk import sample_trunk
from bundles.transforms.abdomen import is_spine_anterior


def find_abdomen_errors(mask: np.ndarray, image: MedicalImage, classes: Sequence[str]) -> dict[str, QualityFlag]:
    """Return the reason why each structure cannot be measured, by class name. Measurable structures are omitted.

    Args:
        mask: class indices on the grid of `image`.
        image: a CT in Hounsfield units.
        classes: class names by index, starting with the background.
    """
    note = _find_header_error(mask, image, classes)
    return dict.fromkeys(classes[1:], QualityFlag("implausible", note)) if note else {}


def _find_header_error(mask: np.ndarray, image: MedicalImage, classes: Sequence[str]) -> str | None:
    """Return the note of the first check that fails, or None."""
    if image.has_spacing and (note := find_placeholder_spacing(image)):
        return note
    sample = sample_trunk(mask, image, classes)
    if sample and (note := find_axis_error(sample)):
        return note
    if is_spine_anterior(mask, image):  # this check needs no organ in the mask
        return SPINE_ANTERIOR_NOTE
    return find_spacing_error(sample) if sample and image.has_spacing else None
