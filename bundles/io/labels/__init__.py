"""Read label files of any supported format as class indices on the grid of their image."""

from bundles.io.labels.class_mapping import ClassMapping
from bundles.io.labels.label_map import IGNORE_INDEX
from bundles.io.labels.reader import read_label

__all__ = ["IGNORE_INDEX", "ClassMapping", "read_label"]
