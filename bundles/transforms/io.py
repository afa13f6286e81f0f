"""Loading an image as a `MetaTensor`."""

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import InvertibleTransform, LoadImaged

from bundles.io.discovery import resolve_source
from bundles.io.image import ImageSource, MedicalImage, create_volume
from bundles.io.orientation import assume_default_orientation
from bundles.io.raster import create_2d_image
from bundles.io.reader import read_image
from bundles.transforms.geometry import compute_resize_mapping, replace_values, resize_slices
from bundles.transforms.modality import check_hounsfield_units, check_modality
from bundles.utils.errors import InputError
from bundles.utils.reference import Reference


class LoadMedicalImaged(LoadImaged, InvertibleTransform):
    """Load a volume as (frame or channel, X, Y, Z), or a 2D image as (3, width, height), in the file's data type.

    The image as it was read is stored under the key `f"{key}_source"`, for `get_source_image`. MONAI's `LoadImaged`
    would try its other readers on a file that this one rejects, and would cast to float32.

    Args:
        keys: the keys of the paths, `ImageSource` objects or images to load.
        modality: "ct", "mri", or "picture" for any 2D image. A file of another modality is rejected.
        channel_count: the number of co-registered volumes in a case.
        require_spacing: reject a volume whose header has no voxel size.
        min_decode_size: decode a large JPEG at a fraction of its size, if both edges keep this many pixels.
    """

    def __init__(
        self,
        keys: KeysCollection,
        modality: str,
        *,
        channel_count: int = 1,
        require_spacing: bool = False,
        min_decode_size: int | None = None,
    ) -> None:
        super().__init__(keys, reader="NumpyReader")
        self.modality = modality
        self.channel_count = channel_count
        self.require_spacing = require_spacing
        self.min_decode_size = min_decode_size

    def __call__(self, data: Mapping[Hashable, Any], reader: None = None) -> dict[Hashable, Any]:  # type: ignore[override]
        result = dict(data)
        for key in self.key_iterator(data):
            source = self._read_image(data[key])
            result = store_source_image(result, key, source)
            result[key] = _convert_to_tensor(source)
        return result

    def inverse(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        """Return `data` with each 2D image at the size of its file, which a reduced JPEG does not have."""
        result = dict(data)
        for key in self.key_iterator(data) if self.modality == "picture" else ():
            image = data[key]
            file_size = tuple(int(length) for length in image.meta["spatial_shape"])
            if image.shape[1:] != file_size:
                # Interpolation would mix the values of a label map.
                mode = "nearest" if image.eq(image.round()).all() else "bilinear"
                result[key] = replace_values(image, resize_slices(image, file_size, mode), np.eye(4))
        return result

    def _read_image(self, image: str | Path | ImageSource | MedicalImage) -> MedicalImage:
        is_2d = self.modality == "picture"
        if isinstance(image, str | Path):
            image = resolve_source(Path(image), is_2d, self.channel_count)
        if isinstance(image, ImageSource):
            image = read_image(image, is_2d, self.min_decode_size, self.channel_count)
        check_modality(image, self.modality)
        if self.require_spacing and not image.has_spacing and not image.has_default_spacing:
            raise InputError(image.path, "has no voxel size in its header, or none in a known unit. Set one, in mm.")
        if self.modality == "ct":
            check_hounsfield_units(image)
            image = assume_default_orientation(image)
        return image


def store_source_image(data: Mapping[Any, Any], key: Hashable, source: MedicalImage) -> dict[Any, Any]:
    """Return a copy of `data` that has `source` as the source image of `key`."""
    return {**data, f"{key}_source": Reference(str(source.path), source)}


def find_source_image(data: Mapping[Any, Any], key: Hashable = "image") -> MedicalImage | None:
    """Return the image that `LoadMedicalImaged` read for `key`, or None if the item does not have it."""
    reference = data.get(f"{key}_source")
    return None if reference is None else reference.target


def get_source_image(data: Mapping[Any, Any], key: Hashable = "image") -> MedicalImage:
    """Return the image that `LoadMedicalImaged` read for `key`. After another loader, convert the tensor at `key`."""
    if (source := find_source_image(data, key)) is not None:
        return source
    image = data[key]
    path = Path(str(image.meta.get("filename_or_obj", "array")))
    values = image.as_tensor().cpu().numpy()
    if image.ndim == 3:
        return create_2d_image(path, values.T)
    return create_volume(path, np.moveaxis(values, 0, -1), image.affine.numpy())


def _convert_to_tensor(source: MedicalImage) -> MetaTensor:
    """Return the values of `source`, without a copy where PyTorch can share their memory."""
    array = source.array
    if array.dtype.kind == "u" and array.itemsize > 1:  # PyTorch has few operators for these types
        array = array.astype(np.int16 if array.max() < 2**15 else np.float32)
    elif min(array.strides) < 0 or not array.flags.writeable or not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if source.affine is None:
        values = torch.from_numpy(array.T)
        file_shape = source.shape[::-1]
        affine = compute_resize_mapping(file_shape, tuple(values.shape[1:]))
    else:
        values = torch.from_numpy(np.moveaxis(array, 3, 0) if array.ndim == 4 else array[None])
        file_shape = source.shape
        affine = source.affine
    meta = {
        "affine": torch.tensor(affine),
        "original_affine": np.eye(4) if source.affine is None else source.affine,
        "spatial_shape": np.array(file_shape),
        "filename_or_obj": str(source.path),
    }
    return MetaTensor(values, meta=meta)
