"""The transforms that process a mask on the original grid."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from monai.config import KeysCollection
from monai.transforms import MapTransform

from bundles.transforms.abdomen import restrict_to_abdomen
from bundles.transforms.io import find_source_image
from bundles.transforms.restore import convert_mask_to_tensor, convert_tensor_to_mask
from bundles.utils.masks import remove_small_components


class _MaskTransform(MapTransform):
    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        for key in self.key_iterator(data):
            mask = self.transform_mask(convert_tensor_to_mask(data[key]), data)
            result[key] = convert_mask_to_tensor(mask, getattr(data[key], "meta", {}))
        return result

    def transform_mask(self, mask: np.ndarray, data: Mapping[Hashable, Any]) -> np.ndarray:
        raise NotImplementedError


class RemoveSmallComponentsd(_MaskTransform):
    """Remove the small connected components of each class, frame by frame and in place.

    MONAI's `KeepLargestConnectedComponentd` would remove the second of two lesions, and is slower.

    Args:
        keys: the keys of masks on the original grid.
        min_size_ratio: the minimum size of a component, relative to the largest of its class. 0 keeps all.
    """

    def __init__(self, keys: KeysCollection, min_size_ratio: float) -> None:
        super().__init__(keys)
        self.min_size_ratio = min_size_ratio

    def transform_mask(self, mask: np.ndarray, data: Mapping[Hashable, Any]) -> np.ndarray:
        if self.min_size_ratio:
            in_memory_order = mask if mask.ndim == 2 else mask.T
            for frame in in_memory_order if mask.ndim == 4 else [in_memory_order]:
                remove_small_components(frame, self.min_size_ratio)
        return mask


class RestrictToAbdomend(_MaskTransform):
    """Remove abdominal organs where a CT cannot contain them, such as inside the skull.

    This needs the Hounsfield units of the source image, so it does nothing for an item of `CompressedCacheDataset`.

    Args:
        keys: the keys of masks on the original grid.
        classes: the class names by label value. Only the names of abdominal organs are affected.
    """

    def __init__(self, keys: KeysCollection, classes: Sequence[str]) -> None:
        super().__init__(keys)
        self.classes = classes

    def transform_mask(self, mask: np.ndarray, data: Mapping[Hashable, Any]) -> np.ndarray:
        source = find_source_image(data)
        return mask if source is None else restrict_to_abdomen(mask, source, self.classes)


class FormatForMonaiLabeld(MapTransform):
    """Remove a mask's channel axis, and request PNG for a 2D mask, as MONAI Label needs.

    MONAI Label would otherwise answer a JPEG with a lossy JPEG. Only its requests have the key "image_path", and any
    other item passes unchanged.

    Args:
        keys: the keys of masks on the original grid.
    """

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        if "image_path" in data:
            result |= {key: data[key].as_tensor()[0] for key in self.key_iterator(data)}
            if data["image"].ndim == 3 and not data.get("result_extension"):
                result["result_extension"] = ".png"
        return result
