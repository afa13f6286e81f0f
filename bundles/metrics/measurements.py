"""Measure the structures of a mask, and list the measures that a bundle reports."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from bundles.io.gantry_tilt import restore_shear
from bundles.io.image import MedicalImage
from bundles.metrics.areas import FUNDUS_MEASURES, LESION_MEASURES, measure_areas
from bundles.metrics.cardiac import list_function_measures
from bundles.metrics.cardiac_structures import LEFT_VENTRICLE
from bundles.metrics.hounsfield import HOUNSFIELD_MEASURES
from bundles.metrics.measurement_rows import VOLUME, VOLUME_IN_VIEW, VOXEL_SIZE_COLUMNS, Measure, MeasurementRow
from bundles.metrics.volumes import measure_volumes
from bundles.models.recipe import Preprocessing

type ImageType = Literal["ct", "mri", "picture", "fundus"]


def measure_structures(
    mask: np.ndarray, image: MedicalImage, classes: Sequence[str], settings: Preprocessing
) -> list[MeasurementRow]:
    """Compute the rows of `measurements.csv` for one mask.

    Args:
        mask: class indices on the grid of `image`, or on the shear-corrected grid of a tilted series.
        image: the image, with its original intensities.
        classes: class names by index, starting with the background.
        settings: the model's preprocessing, which gives the modality.

    Returns:
        Dictionaries with the keys structure, frame, measure, value, unit, flag, note and `VOXEL_SIZE_COLUMNS`. Frames
        count from 1, and values are not rounded. An invalid value is None, and its flag and note give the reason.
    """
    if image.is_2d:
        rows = measure_areas(mask, image, classes, is_fundus=get_image_type(settings) == "fundus")
    else:
        rows = measure_volumes(restore_shear(mask, image), image, classes, settings)
    voxel_size = dict(zip(VOXEL_SIZE_COLUMNS, _get_voxel_size(image), strict=True))
    return [row | voxel_size for row in rows]


def get_image_type(settings: Preprocessing) -> ImageType:
    """Return the type of image that a model segments. With its class names, this determines its measures."""
    return "fundus" if settings.fundus_diameter else settings.modality


def list_measures(structures: Sequence[str], image_type: ImageType) -> list[tuple[str, Measure]]:
    """List each structure and measure that has a column in `cases.csv`, in the order of the columns.

    Args:
        structures: names of the foreground classes.
        image_type: the result of `get_image_type`.
    """
    volume_measures = (Measure(VOLUME, "ml"), Measure(VOLUME_IN_VIEW, "ml"))
    measures_by_type: dict[ImageType, Sequence[Measure]] = {
        "ct": (*volume_measures, *HOUNSFIELD_MEASURES),
        "mri": volume_measures,
        "picture": LESION_MEASURES,
        "fundus": FUNDUS_MEASURES,
    }
    measures = [(structure, measure) for structure in structures for measure in measures_by_type[image_type]]
    if image_type in ("ct", "mri") and LEFT_VENTRICLE in structures:
        measures += list_function_measures(structures)
    return measures


def _get_voxel_size(image: MedicalImage) -> Sequence[float | None]:
    """Return the spacing in mm along the file's axes, or a pixel's width and height. Unknown values are None."""
    if image.pixel_mm:
        height, width = image.pixel_mm
        return width, height, None
    if image.is_2d or not image.has_spacing:
        return None, None, None
    return image.spacing
