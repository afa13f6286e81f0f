"""Write the preview image that accompanies a mask."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from bundles.io.image import MedicalImage
from bundles.io.png import write_png
from bundles.io.writers.colors import get_class_color
from bundles.metrics.measurement_rows import MeasurementRow
from bundles.models.recipe import Preprocessing
from bundles.utils.files import exists, open_atomic
from bundles.visualize.cardiac_cycle import render_cardiac_cycle
from bundles.visualize.overlay import render_panels
from bundles.visualize.raster import get_font, stack_horizontally

_LINE_HEIGHT = 22
_SOFTWARE_TAG = "medseg preview"
_HEADER_BYTES = 100  # `write_png` puts the tag within these


def render_preview(
    image: MedicalImage,
    mask: np.ndarray,
    classes: Sequence[str],
    settings: Preprocessing,
    rows: Sequence[MeasurementRow],
) -> Image.Image:
    """Render a mask on its image, beside a color key.

    Args:
        image: 2D image or volume.
        mask: class indices on the grid of `image`.
        classes: class names, starting with the background.
        settings: provides the modality and the CT window.
        rows: the measurements of `mask`, which give the phases and the volume curves of a cine.
    """
    cardiac_montage = render_cardiac_cycle(image, mask, classes, rows) if settings.modality == "mri" else None
    panels = [cardiac_montage] if cardiac_montage else render_panels(image, [mask], settings)[0]
    return stack_horizontally([*panels, render_color_key(tuple(classes))])


def write_preview(path: Path, preview: Image.Image) -> None:
    """Write `preview` as a PNG, unless `path` is an existing file that this function did not write."""
    if exists(path):
        with path.open("rb") as existing_file:
            if _SOFTWARE_TAG.encode() not in existing_file.read(_HEADER_BYTES):
                return
    with open_atomic(path) as file:
        write_png(file, np.asarray(preview), {"Software": _SOFTWARE_TAG})


@cache
def render_color_key(classes: tuple[str, ...]) -> Image.Image:
    """Render the color and the name of each foreground class. `classes` starts with the background."""
    font = get_font(14)
    names = [name.replace("\n", " ") for name in classes[1:]]
    text_width = round(max(font.getlength(name) for name in names))
    color_key = Image.new("RGB", (text_width + 2 * _LINE_HEIGHT, _LINE_HEIGHT * len(classes)))
    draw = ImageDraw.Draw(color_key)
    for class_index, name in enumerate(names, 1):
        center_y = class_index * _LINE_HEIGHT
        draw.rectangle((10, center_y - 6, 22, center_y + 6), get_class_color(class_index))
        draw.text((30, center_y), name, "white", font, "lm")
    return color_key
