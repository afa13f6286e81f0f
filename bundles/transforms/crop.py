"""The transforms that crop each slice to a region of interest."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from torch import Tensor

from bundles.transforms.fundus import compute_outside_fov_mask, find_fov_box, is_fundus_image, remove_background_border
from bundles.transforms.geometry import SpatialTransform, find_geometry, resize_binary_mask
from bundles.transforms.io import get_source_image
from bundles.transforms.spatial import MIN_SLICE_SIZE
from bundles.transforms.ultrasound import find_ultrasound_roi
from bundles.utils.masks import BoundingBox, compute_bounding_box


class _CropTransform(SpatialTransform):
    def invert_values(self, values: Tensor, input_size: tuple[int, ...], details: Mapping[str, Any]) -> Tensor:
        """Pad with background: 0 for labels and probabilities, and the lowest value for logits."""
        background = min(values.min().item(), 0)
        padded = values.new_full((len(values), *input_size), background)
        padded[:, slice(*details["rows"]), slice(*details["columns"])] = values
        if details["outside_fov"] is not None:
            padded[:, torch.from_numpy(resize_binary_mask(details["outside_fov"], input_size))] = background
        return padded

    def crop_image(self, image: MetaTensor, values: Tensor, region: BoundingBox | None, **fields: Any) -> MetaTensor:
        """Return `values`, which replace those of `image`, cropped to `region`. None keeps everything.

        `fields` are further fields of `SliceGeometry`.
        """
        rows, columns = region or (slice(0, values.shape[1]), slice(0, values.shape[2]))
        spans = {"rows": (rows.start, rows.stop), "columns": (columns.start, columns.stop)}
        file_spans = spans
        geometry = find_geometry(image)
        if geometry and geometry.original_affine is None:  # a large JPEG is decoded at a fraction of its size
            file_spans = {
                name: tuple(round(index * file_length / length) for index in spans[name])
                for name, length, file_length in zip(spans, values.shape[1:], geometry.mask_shape, strict=True)
            }
        index_mapping = np.eye(4)
        index_mapping[:2, 3] = rows.start, columns.start
        cropped = values[:, rows, columns]
        outside_fov = fields.get("outside_fov")
        return self.trace_result(image, cropped, index_mapping, file_spans | fields, outside_fov=outside_fov, **spans)


class CropToBodyd(_CropTransform):
    """Crop all slices of a CT to the bounding box of the body. `CropForegroundd` would drop slices too.

    Args:
        keys: the keys of volumes of shape (channel, row, column, slice).
        threshold: the Hounsfield units above which a voxel belongs to the body.
        allow_missing_keys: skip the keys that an item lacks.
    """

    def __init__(self, keys: KeysCollection, threshold: float, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, allow_missing_keys)
        self.threshold = threshold

    def transform_image(self, data: Mapping[Hashable, Any], key: Hashable) -> MetaTensor:
        values = data[key].as_tensor()
        body = values[0].numpy().max(2) > self.threshold
        has_body = min(np.count_nonzero(body.any(axis)) for axis in (0, 1)) >= MIN_SLICE_SIZE
        return self.crop_image(data[key], values, compute_bounding_box(body) if has_body else None)


class CropToImageRegiond(_CropTransform):
    """Crop a screenshot of an ultrasound scanner to the image. Any other 2D image stays whole.

    The region is that of the DICOM header, or else it is detected from the pixels.

    Args:
        keys: the keys of uint8 images of shape (3, row, column).
        allow_missing_keys: skip the keys that an item lacks.
    """

    def transform_image(self, data: Mapping[Hashable, Any], key: Hashable) -> MetaTensor:
        values = data[key].as_tensor()
        region = get_source_image(data, key).region or find_ultrasound_roi(values.movedim(0, 2).numpy())
        return self.crop_image(data[key], values, region)


class CropToFundusd(_CropTransform):
    """Crop a fundus photograph to its field of view, and blacken a light border around it.

    Args:
        keys: the keys of uint8 images of shape (3, row, column).
        allow_missing_keys: skip the keys that an item lacks.
    """

    def transform_image(self, data: Mapping[Hashable, Any], key: Hashable) -> MetaTensor:
        pixels = remove_background_border(data[key].as_tensor().movedim(0, 2).numpy())
        outside_fov = compute_outside_fov_mask(pixels)
        return self.crop_image(
            data[key],
            torch.from_numpy(pixels).movedim(2, 0),
            get_source_image(data, key).region or find_fov_box(pixels),
            outside_fov=outside_fov,
            is_fundus=is_fundus_image(pixels, outside_fov),
        )
