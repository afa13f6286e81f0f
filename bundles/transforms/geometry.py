"""The mapping between a preprocessed image and the grid of its file.

Each spatial transform of this package appends an entry to the image's `applied_operations`, as MONAI's do.
`get_geometry` combines these entries, so that a mask can be restored in one step.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import InvertibleTransform, MapTransform, SpatialResample
from monai.utils import TraceKeys
from PIL import Image
from torch import Tensor

from bundles.transforms.slice_orientation import SliceOrientation
from bundles.utils.errors import UserError

# The key of an operation's `extra_info` that holds the fields of `SliceGeometry` which the operation sets.
_GEOMETRY_KEY = "slice_geometry"
_AFFINE_TOLERANCE = 1e-3


@dataclass(frozen=True, eq=False)
class SliceGeometry:
    """Where the slices of a preprocessed image lie in its file.

    Attributes:
        mask_shape: the shape of the image's mask.
        original_affine: the file's voxel-to-RAS matrix. None for a 2D image.
        voxel_ml: the volume of a voxel in the file. None for a 2D image, and if the header has no spacing.
        orientation: how the file's axes map to slices, rows and columns.
        slice_count: the number of slices in a frame. The frames of a cine follow one another along the slice axis.
        affine: the affine after the last spatial transform of this package.
        size: the spatial shape after that transform.
        rows: the rows of each slice that cropping kept.
        columns: the columns of each slice that cropping kept.
        outside_fov: for a fundus photograph, a coarse mask of the pixels outside its field of view.
        is_fundus: whether an image that was cropped as a fundus photograph has the appearance of one.
    """

    mask_shape: tuple[int, ...]
    original_affine: np.ndarray | None
    voxel_ml: float | None
    orientation: SliceOrientation
    slice_count: int
    affine: np.ndarray
    size: tuple[int, ...]
    rows: slice = field(default_factory=lambda: slice(None))
    columns: slice = field(default_factory=lambda: slice(None))
    outside_fov: np.ndarray | None = None
    is_fundus: bool = False

    def create_mask(self, fill_value: int = 0) -> np.ndarray:
        """Return a uint8 array of `mask_shape`, in the memory order of a mask file."""
        mask = np.zeros(self.mask_shape, np.uint8, order="C" if self.original_affine is None else "F")
        if fill_value:
            mask.fill(fill_value)
        return mask

    def get_slice_views(self, mask: np.ndarray) -> list[np.ndarray]:
        """Return the (row, column) view of `mask` that each preprocessed slice covers, frame by frame."""
        frames = self.orientation.view_slices(mask)[:, :, self.rows, self.columns]
        return [view for frame in frames for view in frame]

    def clear_outside_fov(self, mask: np.ndarray, fill_value: int = 0) -> np.ndarray:
        """Fill `mask` outside a fundus's field of view, in place. Illumination correction amplifies noise there."""
        if self.outside_fov is not None:
            mask[resize_binary_mask(self.outside_fov, mask.shape)] = fill_value
        return mask

    def matches_grid(self, image: MetaTensor) -> bool:
        """Return False if another transform has moved, cropped or resampled `image`, which may be a batch."""
        return _is_same_grid(self.affine, self.size, image.affine.cpu().numpy(), tuple(image.shape[-len(self.size) :]))


class SpatialTransform(MapTransform, InvertibleTransform):
    """The base of the invertible transforms that change an image's grid.

    Args:
        keys: the keys of the images, each (channel, row, column) or (channel, row, column, slice).
        allow_missing_keys: skip the keys that an item lacks.
    """

    def __init__(self, keys: KeysCollection, allow_missing_keys: bool = False) -> None:
        MapTransform.__init__(self, keys, allow_missing_keys)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        return {**data, **{key: self.transform_image(data, key) for key in self.key_iterator(data)}}

    def inverse(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        """Return `data` with each image on the grid that this transform received."""
        result = dict(data)
        for key in self.key_iterator(result):
            image = result[key]
            operation = self.pop_transform(image)
            details = operation[TraceKeys.EXTRA_INFO]
            values = self.invert_values(image.as_tensor(), tuple(operation[TraceKeys.ORIG_SIZE]), details)
            result[key] = replace_values(image, values, details["input_affine"])
        return result

    def transform_image(self, data: Mapping[Hashable, Any], key: Hashable) -> MetaTensor:
        """Return the transformed image of `data[key]`, as `trace_result` gives it."""
        raise NotImplementedError

    def invert_values(self, values: Tensor, input_size: tuple[int, ...], details: Mapping[str, Any]) -> Tensor:
        """Return `values` on the input's grid, whose spatial shape is `input_size`."""
        raise NotImplementedError

    def trace_result(
        self,
        image: MetaTensor,
        values: Tensor,
        index_mapping: np.ndarray,
        geometry_fields: Mapping[str, Any] | None = None,
        **details: Any,
    ) -> MetaTensor:
        """Return `values` with the metadata of `image`, its new affine, and an entry for this operation.

        Args:
            image: the transform's input.
            values: the transformed values.
            index_mapping: the 4x4 matrix from the indices of `values` to those of `image`.
            geometry_fields: the fields of `SliceGeometry` that this operation sets.
            details: what `invert_values` needs.
        """
        input_affine = image.affine.numpy()
        affine = input_affine @ index_mapping
        result = replace_values(image, values, affine)
        fields = {**(geometry_fields or {}), "affine": affine, "size": tuple(values.shape[1:])}
        operation = {
            **self.get_transform_info(),
            TraceKeys.ORIG_SIZE: tuple(image.shape[1:]),
            TraceKeys.EXTRA_INFO: {"input_affine": input_affine, _GEOMETRY_KEY: fields, **details},
        }
        result.push_applied_operation(operation)
        return result


def find_geometry(image: Tensor) -> SliceGeometry | None:
    """Return the geometry of an image, or of the first image in a batch.

    Returns:
        None if `OrientSlicesd` was not applied, or if a spatial transform of another package came between those of
        this package. Only `Invertd` can restore such an image.
    """
    operations = getattr(image, "applied_operations", [])
    if operations and isinstance(operations[0], list):
        operations = operations[0]
    fields: dict[str, Any] = {}
    for operation in operations:
        details = operation.get(TraceKeys.EXTRA_INFO)
        if not isinstance(details, Mapping) or _GEOMETRY_KEY not in details:
            continue
        input_grid = details["input_affine"], tuple(operation[TraceKeys.ORIG_SIZE])
        if fields and not _is_same_grid(fields["affine"], fields["size"], *input_grid):
            return None
        fields |= details[_GEOMETRY_KEY]
    if "orientation" not in fields:
        return None
    fields["orientation"] = SliceOrientation(**fields["orientation"])
    fields |= {name: slice(*fields[name]) for name in ("rows", "columns") if name in fields}
    return SliceGeometry(**fields)


def get_geometry(image: Tensor) -> SliceGeometry:
    """Return the result of `find_geometry`, or raise a `UserError` if there is none."""
    geometry = find_geometry(image)
    if geometry is None:
        raise UserError(
            "The image cannot be mapped to its file's grid. `preprocessing` must contain bundles.OrientSlicesd, and "
            "any other spatial transform must come after bundles.Resampled."
        )
    return geometry


def replace_values(image: MetaTensor, values: Tensor, affine: np.ndarray | None = None) -> MetaTensor:
    """Return `values` with the metadata and the applied operations of `image`, and with `affine` if it is given."""
    meta = dict(image.meta) if affine is None else {**image.meta, "affine": torch.from_numpy(affine)}
    return MetaTensor(values, meta=meta, applied_operations=list(image.applied_operations))


def compute_resize_mapping(input_size: tuple[int, ...], output_size: tuple[int, ...]) -> np.ndarray:
    """Return the 4x4 matrix from the pixel indices of a resized slice to those of the input slice."""
    factors = np.divide(input_size[:2], output_size[:2])
    mapping = np.diag([*factors, 1, 1])
    mapping[:2, 3] = (factors - 1) / 2
    return mapping


def resample_to_grid(
    values: Tensor, affine: Any, output_affine: Any, output_size: tuple[int, ...], mode: str
) -> Tensor:
    """Resample channel-first `values` from the grid `affine` to another grid. Voxels outside the input become 0."""
    resample = SpatialResample(mode=mode, padding_mode="zeros", dtype=torch.float32)
    with_coverage = MetaTensor(torch.cat([values.float(), torch.ones_like(values[:1])]), affine=torch.as_tensor(affine))
    resampled = resample(with_coverage, torch.as_tensor(output_affine), output_size).as_subclass(Tensor)
    return resampled[:-1] * (resampled[-1:] > 0.5)


def resize_slices(values: Tensor, size: tuple[int, ...], mode: str) -> Tensor:
    """Return channel-first `values` as float32 with slices of `size`. `mode` is "bilinear" or "nearest"."""
    # PyTorch's plain "nearest" shifts the image by up to one pixel.
    slices = F.interpolate(to_slice_batch(values).float(), size, mode="nearest-exact" if mode == "nearest" else mode)
    return from_slice_batch(slices, values)


def resize_binary_mask(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the 2D boolean `mask` at `shape`, by nearest-neighbor interpolation."""
    return np.array(Image.fromarray(mask).resize((shape[1], shape[0]), Image.Resampling.NEAREST))


def to_slice_batch(image: Tensor) -> Tensor:
    """Return a view of (channel, row, column) or (channel, row, column, slice) as (slice, channel, row, column)."""
    values = image.as_subclass(Tensor)
    return values[None] if values.ndim == 3 else values.movedim(3, 0)


def from_slice_batch(slices: Tensor, image: Tensor) -> Tensor:
    """Return a view of `slices` with the axes of `image`. This is the inverse of `to_slice_batch`."""
    return slices[0] if image.ndim == 3 else slices.movedim(0, 3)


def _is_same_grid(
    affine: np.ndarray, size: tuple[int, ...], other_affine: np.ndarray, other_size: tuple[int, ...]
) -> bool:
    difference = np.abs(other_affine.reshape(-1, 4, 4)[0] - affine).max()
    return size == other_size and bool(difference < _AFFINE_TOLERANCE)
