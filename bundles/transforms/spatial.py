"""The transforms that bring an image to the network's orientation and scale."""

from collections.abc import Hashable, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import torch.nn.functional as F
from monai.config import KeysCollection
from monai.data import MetaTensor
from torch import Tensor

from bundles.transforms.geometry import (
    SpatialTransform,
    compute_resize_mapping,
    from_slice_batch,
    resize_slices,
    to_slice_batch,
)
from bundles.transforms.io import get_source_image, store_source_image
from bundles.transforms.slice_orientation import SliceOrientation
from bundles.utils.errors import InputError, UserError

MIN_SLICE_SIZE = 8  # pixels, in the file
MAX_SLICE_SIZE = 2048  # pixels, at the network's scale


class OrientSlicesd(SpatialTransform):
    """Reorder a volume to (channel, row, column, slice), with anterior at the top and the patient's left on the right.

    A 2D image becomes (channel, row, column), and the frames of a cine follow one another along the slice axis.
    MONAI's `Orientationd` would cut an oblique MRI across its acquired slices.

    Args:
        keys: the keys of images as `LoadMedicalImaged` or `LoadImaged(ensure_channel_first=True)` gives them.
        modality: "ct" gives axial slices, "mri" keeps the acquired slices, and "picture" is for 2D images.
        allow_missing_keys: skip the keys that an item lacks.
    """

    def __init__(self, keys: KeysCollection, modality: str, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, allow_missing_keys)
        self.modality = modality

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        # After another loader, later transforms could no longer recover the source image from the tensor.
        for key in self.key_iterator(data):
            data = store_source_image(data, key, get_source_image(data, key))
        return super().__call__(data)

    def transform_image(self, data: Mapping[Hashable, Any], key: Hashable) -> MetaTensor:
        image = data[key]
        source = get_source_image(data, key)
        orientation = SliceOrientation.from_image(source, self.modality)
        axes = (1, 0, 2) if source.is_2d else (*orientation.axes[1:], orientation.axes[0])

        values = image.as_tensor()
        index_mapping = np.eye(4)
        for axis in orientation.flips:
            index_mapping[axis, axis] = -1
            index_mapping[axis, 3] = values.shape[axis + 1] - 1
        flipped_dims = [axis + 1 for axis in orientation.flips]
        permutation = [0, *(axis + 1 for axis in axes[: values.ndim - 1])]
        values = (values.flip(flipped_dims) if flipped_dims else values).permute(permutation)

        row_count, column_count = values.shape[1:3]
        if min(row_count, column_count) < MIN_SLICE_SIZE:
            raise InputError(
                source.path,
                f"has slices of {row_count}x{column_count} pixels, but the minimum edge length is {MIN_SLICE_SIZE}.",
            )
        slice_count = 1 if source.is_2d else values.shape[3]
        frame_count = source.shape[3] if len(source.shape) == 4 else 1
        if frame_count > 1:
            values = values.movedim(3, 1).flatten(0, 1).movedim(0, 2)[None]
        geometry_fields = {
            "mask_shape": source.shape,
            "original_affine": source.affine,
            "voxel_ml": source.voxel_ml if source.has_spacing and not source.is_2d else None,
            "orientation": asdict(orientation),
            "slice_count": slice_count,
        }
        details = {"flipped_dims": flipped_dims, "permutation": permutation, "frame_count": frame_count}
        return self.trace_result(image, values, index_mapping[:, [*axes, 3]], geometry_fields, **details)

    def invert_values(self, values: Tensor, input_size: tuple[int, ...], details: Mapping[str, Any]) -> Tensor:
        """A cine's result is (channel, X, Y, Z, frame), like its mask."""
        permutation = np.argsort(details["permutation"]).tolist()
        if details["frame_count"] > 1:
            values = values.unflatten(3, (details["frame_count"], -1)).movedim(3, 4)
            permutation.append(4)
        return values.permute(permutation).flip(details["flipped_dims"])


class Resampled(SpatialTransform):
    """Resize each slice to the network's scale, which one of `spacing`, `size` and `longest_edge` gives.

    MONAI's `Spacingd` samples a grid in three dimensions, which does not antialias and is many times slower.

    Args:
        keys: the keys of the images, each (channel, row, column) or (channel, row, column, slice).
        spacing: the in-plane pixel spacing, in mm.
        size: the edge length of a square, in pixels.
        longest_edge: the length of the longer edge, in pixels. The aspect ratio is preserved.
        interpolation: "antialiased" for bilinear interpolation with antialiasing, or "cubic".
        allow_missing_keys: skip the keys that an item lacks.
    """

    def __init__(
        self,
        keys: KeysCollection,
        *,
        spacing: float | None = None,
        size: int | None = None,
        longest_edge: int | None = None,
        interpolation: str = "antialiased",
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        scales = {"spacing": spacing, "size": size, "longest_edge": longest_edge}
        given_scales = [scale for scale in scales.values() if scale is not None]
        if len(given_scales) != 1 or given_scales[0] <= 0:
            raise UserError(f"Resampled needs a positive value for exactly one of its scales, got {scales}.")
        if interpolation not in ("antialiased", "cubic"):
            raise UserError(f"interpolation must be 'antialiased' or 'cubic', got {interpolation!r}.")
        self.spacing = spacing
        self.size = size
        self.longest_edge = longest_edge
        self.interpolation = interpolation

    def transform_image(self, data: Mapping[Hashable, Any], key: Hashable) -> MetaTensor:
        image = data[key]
        output_size = self._compute_output_size(image)
        is_cubic = self.interpolation == "cubic"
        slices = F.interpolate(
            to_slice_batch(image), output_size, mode="bicubic" if is_cubic else "bilinear", antialias=not is_cubic
        )
        index_mapping = compute_resize_mapping(tuple(image.shape[1:]), output_size)
        return self.trace_result(image, from_slice_batch(slices, image), index_mapping, mode="bilinear")

    def invert_values(self, values: Tensor, input_size: tuple[int, ...], details: Mapping[str, Any]) -> Tensor:
        return resize_slices(values, input_size[:2], details["mode"])

    def _compute_output_size(self, image: MetaTensor) -> tuple[int, ...]:
        shape = image.shape[1:3]
        if self.size:
            return self.size, self.size
        if self.longest_edge:
            return tuple(max(round(length * self.longest_edge / max(shape)), 1) for length in shape)
        assert self.spacing
        extent_mm = np.linalg.norm(image.affine.numpy()[:3, :2], axis=0) * shape
        # The offset keeps the rounding error of a header from changing the size.
        size = tuple(round(length_mm / self.spacing + 1e-3) for length_mm in extent_mm)
        if min(size) < 2 or max(size) > MAX_SLICE_SIZE:
            raise InputError(
                image.meta.get("filename_or_obj", "array"),
                f"has slices of {extent_mm[0]:g} x {extent_mm[1]:g} mm. Check the header's voxel size.",
            )
        return size
