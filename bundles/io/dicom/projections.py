"""Detection of DICOM projections and renderings, in which structures do not have their true size."""

import re
from collections.abc import Collection

import numpy as np

from bundles.io.dicom.headers import Tags, get_image_types

_PROJECTION_TERMS = (
    r"(thin|thick|slab)?(mips?|m(in?|n|ax)[ _-]?ip)|vrt|(volume|surface)[ _-]?render(ing|ed)?|ray[ _-]?sum"
)
_IMAGE_TYPE_PATTERN = re.compile(
    rf"(?<![a-z])({_PROJECTION_TERMS}|vr|ssd|pjn|projection|maximum|minimum)(?![a-z])", re.IGNORECASE
)
_DESCRIPTION_PATTERN = re.compile(
    rf"(?<![a-z])({_PROJECTION_TERMS}|avg?[ _-]?ip|aip|intensity[ _-]projection|slab[ _-]?(average|avg|mean))(?![a-z])",
    re.IGNORECASE,
)
_DERIVED_DESCRIPTION = re.compile(r"(?<![a-z])(vr|ssd|thick[ _-]?slab)(?![a-z])", re.IGNORECASE)
# "Thins for MIP" and "MIP source" are the slices from which a projection is computed.
_SOURCE_DESCRIPTION = re.compile(r"(?<![a-z])((for|no|non)[ _-]+(mip|vr|3d)|(source|src)(?![a-z]))", re.IGNORECASE)


def is_projection(tags: Tags) -> bool:
    """Return whether ImageType, VolumeBasedCalculationTechnique or SeriesDescription names a projection."""
    image_types = get_image_types(tags)
    if _IMAGE_TYPE_PATTERN.search("\\".join([*image_types, str(tags.get("VolumeBasedCalculationTechnique", ""))])):
        return True
    description = str(tags.get("SeriesDescription", ""))
    if _SOURCE_DESCRIPTION.search(description):
        return False
    if "DERIVED" in image_types and _DERIVED_DESCRIPTION.search(description):
        return True
    return bool(_DESCRIPTION_PATTERN.search(description))


def is_thick_slab(tags: Tags, positions: Collection[float]) -> bool:
    """Return whether a derived series has slices much thicker than their distance.

    Ordinary reformations overlap too, such as 3 mm every 1 mm or 5 mm every 2 mm, and do not count.

    Args:
        tags: tags of one slice.
        positions: distinct slice positions along the normal, in mm.
    """
    if "DERIVED" not in get_image_types(tags) or len(positions) < 2:
        return False
    thickness = tags.get("SliceThickness", 0.0)
    overlap_ratio = thickness / float(np.median(np.diff(sorted(positions))))
    return bool((thickness > 3 and overlap_ratio > 2.7) or (thickness >= 10 and overlap_ratio > 1.9))
