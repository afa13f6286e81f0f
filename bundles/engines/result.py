"""The result of segmenting one image through the Python API."""

import io
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from bundles.io.image import MedicalImage, get_stem
from bundles.io.label_values import encode_label_values
from bundles.io.mask_writer import select_label_values, write_mask
from bundles.models.metadata import ModelMetadata
from bundles.quality.assessment import assess_quality
from bundles.reports.quality_flags import measure_with_flags
from bundles.transforms.io import get_source_image
from bundles.transforms.restore import convert_tensor_to_mask
from bundles.utils.errors import InputError
from bundles.utils.files import exists
from bundles.visualize.overlay import render_panels, stack_horizontally


class SegmentationResult:
    """The mask of one image, with its confidence and measurements. In Jupyter, it displays as a preview.

    Args:
        output: the postprocessed item, with "pred" and optionally "statistics" and "probabilities".
        metadata: the metadata of the model that made it.
        bundle_name: the value of the column `bundle` in `measurements`.
        name: the case's name. The default is the name of the image's file.

    Attributes:
        name: the case's name.
        mask: the label value of each voxel on the input's grid: (X, Y, Z), (X, Y, Z, T), or (H, W) for a 2D image.
            It is uint8, unless a label value exceeds 255.
        affine: the 4x4 matrix from the indices of `mask` to RAS coordinates in mm, or None for a 2D image.
        confidence: the estimated Dice of the mask, or None if the model has no calibration.
        class_confidence: the estimated Dice of each foreground class, by name.
    """

    def __init__(
        self, output: Mapping[str, Any], metadata: ModelMetadata, bundle_name: str, name: str | None = None
    ) -> None:
        self._image: MedicalImage = get_source_image(output)
        self._metadata = metadata
        self._bundle_name = bundle_name
        self._class_indices = convert_tensor_to_mask(output["pred"])
        self._compressed_probabilities = output.get("probabilities")
        self._assessment = assess_quality(metadata.calibration, output.get("statistics"))
        self.name = name or get_stem(self._image.path)
        label_values = select_label_values(metadata.label_values, len(metadata.classes), self._image.is_2d)
        self.mask = encode_label_values(self._class_indices, label_values)
        self.affine = self._image.affine
        self.confidence = self._assessment.confidence
        self.class_confidence = dict(zip(metadata.classes[1:], self._assessment.class_confidence, strict=False))

    @cached_property
    def probabilities(self) -> np.ndarray | None:
        """The float32 probabilities in steps of 1/255, with the classes on the last axis. None unless requested."""
        if self._compressed_probabilities is None:
            return None
        return np.stack(list(self._compressed_probabilities), -1) / np.float32(255)

    @cached_property
    def measurements(self) -> list[dict[str, Any]]:
        """One dictionary for each structure and measure, with the columns of `measurements.csv`."""
        classes = self._metadata.classes
        settings = self._metadata.recipe.preprocessing
        rows = measure_with_flags(self._class_indices, self._image, classes, settings, self._assessment)
        origin = {"bundle": self._bundle_name, "mask": "", "corrected": False, "model": self._metadata.sha256[:12]}
        return [{"case": self.name, **row, **origin} for row in rows]

    @property
    def flags(self) -> tuple[str, ...]:
        """The names of all quality flags of the image, the mask and its measurements."""
        names = [
            *self._assessment.flags,
            *(quality_flag.flag for quality_flag in self._image.quality_flags),
            *(row["flag"] for row in self.measurements),
        ]
        return tuple(dict.fromkeys(filter(None, names)))

    def save(self, path: str | Path) -> Path:
        """Write the mask as `medseg segment` does, so that it overlays the input, and return the path.

        Args:
            path: a ".nii.gz" file for a volume, or a ".png" file for a 2D image.

        Raises:
            InputError: if `path` has another suffix, or is the input image.
        """
        path = Path(path).expanduser()
        expected_suffix = ".png" if self._image.is_2d else ".nii.gz"
        if not path.name.lower().endswith(expected_suffix):
            raise InputError(path, f"must end with {expected_suffix}, the format of this mask.")
        if exists(path) and exists(self._image.path) and os.path.samefile(path, self._image.path):
            raise InputError(path, "is the input image. Save the mask under another name.")
        metadata = self._metadata
        write_mask(
            path, self._class_indices, self._image, len(metadata.classes), metadata.sha256[:12], metadata.label_values
        )
        return path

    def __repr__(self) -> str:
        return f"SegmentationResult(name={self.name!r}, shape={self.mask.shape}, confidence={self.confidence})"

    def _repr_jpeg_(self) -> bytes:
        (panels,) = render_panels(self._image, [self._class_indices], self._metadata.recipe.preprocessing)
        buffer = io.BytesIO()
        stack_horizontally(panels).save(buffer, "JPEG", quality=90, subsampling=0)
        return buffer.getvalue()
