"""The orientation of volumes whose header has none."""

from dataclasses import replace

from bundles.data.public_datasets import get_layout_orientation
from bundles.io.image import ImageSource


def orient_source(source: ImageSource, orientation: str | None) -> ImageSource:
    """Return `source` with the axis codes of its data set's layout, or else with `orientation`.

    Args:
        source: an image. The codes apply only if its header has no orientation.
        orientation: three axis codes as `parse_orientation` returns them, or None.
    """
    return replace(source, orientation=source.orientation or get_layout_orientation(source.path) or orientation)
