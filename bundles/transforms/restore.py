"""From logits at the network's scale to a mask on the original grid."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import Activationsd, Compose, Invertd, MapTransform
from torch import Tensor

from bundles.transforms.geometry import SliceGeometry, get_geometry, resample_to_grid, to_slice_batch
from bundles.transforms.probabilities import CompressedProbabilities
from bundles.transforms.upsampling import compute_upsampled_argmax
from bundles.utils.errors import UserError, create_unknown_name_error, parse_flag
from bundles.utils.reference import Reference

# Keys in a mask's metadata.
_RESTORED_KEY = "restored"
_PROBABILITIES_KEY = "probabilities"

_INPUT_TYPES = ("auto", "logits", "probabilities", "labels")
_EPSILON = 1e-6  # the least distance of a probability from 0 and 1
_CHUNK_PIXELS = 2**21


class Restored(MapTransform):
    """Convert a prediction to a uint8 mask on the grid of the file from which the image was read.

    This is a faster `Invertd`, which either holds all probabilities at full size or resamples by nearest neighbor.
    A mask that the inferer has already restored passes unchanged.

    Args:
        keys: the keys of channel-first predictions on the grid of the preprocessed image.
        image: the key of the preprocessed image.
        probabilities: also store `CompressedProbabilities` under the key "probabilities".
        input_type: "logits", "probabilities", "labels", or "auto" to infer that from the range of the values.
    """

    def __init__(
        self, keys: KeysCollection, image: str = "image", probabilities: bool = False, input_type: str = "auto"
    ) -> None:
        super().__init__(keys)
        if input_type not in _INPUT_TYPES:
            raise create_unknown_name_error("input_type", input_type, _INPUT_TYPES)
        self.image = image
        self.probabilities = parse_flag("probabilities", probabilities)
        self.input_type = input_type

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        for key in self.key_iterator(data):
            mask = data[key]
            if not (isinstance(mask, MetaTensor) and mask.meta.get(_RESTORED_KEY)):
                mask = self._restore_prediction(mask.as_subclass(Tensor), data[self.image])
            if _PROBABILITIES_KEY in mask.meta:
                result["probabilities"] = mask.meta.pop(_PROBABILITIES_KEY).target
            result[key] = mask
        return result

    def _restore_prediction(self, prediction: Tensor, image: MetaTensor) -> MetaTensor:
        geometry = get_geometry(image)
        logits = _convert_to_logits(prediction, self.input_type)
        if not geometry.matches_grid(image):
            logits = resample_to_grid(logits, image.affine, geometry.affine, geometry.size, "bilinear")
        slices = to_slice_batch(logits)
        chunk_size = max(_CHUNK_PIXELS * len(slices) // math.prod(geometry.mask_shape), 1)
        builder = MaskBuilder(geometry, self.probabilities)
        for chunk in slices.split(chunk_size):
            builder.add_logits(chunk)
        return builder.build_mask(image)


class MaskBuilder:
    """Builds a mask on the original grid from the logits of consecutive slices.

    Args:
        geometry: where the slices lie in the image's file.
        keep_probabilities: also store the probabilities, in the mask's metadata.
    """

    def __init__(self, geometry: SliceGeometry, keep_probabilities: bool = False) -> None:
        self.geometry = geometry
        self._mask = geometry.create_mask()
        self._views = geometry.get_slice_views(self._mask)
        self._next_index = 0
        self._probabilities = CompressedProbabilities(geometry) if keep_probabilities else None

    def add_logits(self, logits: Tensor) -> None:
        """Add the next slices, whose `logits` are (slice, class, row, column)."""
        size = self._views[0].shape
        for slice_logits, labels in zip(logits, compute_upsampled_argmax(logits, size).cpu().numpy(), strict=True):
            self._views[self._next_index][:] = labels
            if self._probabilities is not None:
                self._probabilities.add_slice(self._next_index, slice_logits, size)
            self._next_index += 1

    def build_mask(self, image: MetaTensor) -> MetaTensor:
        """Return the mask of `image`, as `convert_mask_to_tensor` gives it."""
        mask = self.geometry.clear_outside_fov(self._mask)
        tensor = convert_mask_to_tensor(mask, create_mask_meta(self.geometry.original_affine, image))
        if self._probabilities is not None:
            tensor.meta[_PROBABILITIES_KEY] = Reference(_PROBABILITIES_KEY, self._probabilities)
        return tensor


def starts_with_restored(postprocessing: Any) -> bool:
    """Return whether `Restored` is the first transform, so that nothing else needs the logits."""
    transforms = Compose(postprocessing).flatten().transforms
    return bool(transforms) and isinstance(transforms[0], Restored)


def ensure_restored(postprocessing: Any) -> Compose:
    """Return `postprocessing` as a `Compose`, with `Restored` appended unless it has that or `Invertd`.

    Raises:
        UserError: if `Activationsd` comes after `Restored`.
    """
    transforms = list(Compose(postprocessing).flatten().transforms)
    if not any(isinstance(transform, Restored | Invertd) for transform in transforms):
        transforms.append(Restored("pred"))
    is_restored = False
    for transform in transforms:
        is_restored = is_restored or isinstance(transform, Restored)
        if is_restored and isinstance(transform, Activationsd):
            raise UserError("Activationsd needs logits, so it must come before bundles.Restored in `postprocessing`.")
    return Compose(transforms)


def create_mask_meta(original_affine: np.ndarray | None, image: MetaTensor) -> dict[str, Any]:
    """Return the metadata of a mask on the original grid of `image`. A 2D image has no `original_affine`."""
    meta = {"affine": torch.tensor(np.eye(4) if original_affine is None else original_affine), _RESTORED_KEY: True}
    if isinstance(filename := image.meta.get("filename_or_obj"), str):
        meta["filename_or_obj"] = filename
    return meta


def convert_mask_to_tensor(mask: np.ndarray, meta: Mapping[str, Any]) -> MetaTensor:
    """Return a channel-first view of `mask` in MONAI's axis order, with the metadata `meta`.

    A volume's mask keeps its axes. A 2D mask of shape (height, width) becomes (1, width, height).
    """
    return MetaTensor(torch.from_numpy(mask.T if mask.ndim == 2 else mask)[None], meta=dict(meta))


def convert_tensor_to_mask(prediction: Tensor) -> np.ndarray:
    """Return the uint8 label map of a channel-first prediction. This is the inverse of `convert_mask_to_tensor`.

    The prediction may also be one-hot, probabilities or logits, as `Invertd` leaves them.
    """
    values = prediction.as_subclass(Tensor)
    if len(values) > 1:
        labels = values.argmax(0)
    elif values.is_floating_point() and (input_type := _infer_input_type(values)) != "labels":
        labels = values[0] > (0.5 if input_type == "probabilities" else 0)
    else:
        labels = values[0]
    mask = labels.to("cpu", torch.uint8).numpy()
    return mask.T if mask.ndim == 2 else mask


def _infer_input_type(prediction: Tensor) -> str:
    low, high = prediction.aminmax()
    if low >= 0 and high <= 1:
        return "probabilities"
    is_label_map = low >= 0 and len(prediction) == 1 and prediction.float().frac().eq(0).all()
    return "labels" if is_label_map else "logits"


def _convert_to_logits(prediction: Tensor, input_type: str) -> Tensor:
    if input_type == "auto":
        input_type = _infer_input_type(prediction)
    if input_type == "logits":
        return prediction
    if input_type == "labels":
        class_count = max(int(prediction.max()) + 1, 2)
        prediction = F.one_hot(prediction[0].long(), class_count).movedim(-1, 0)
    probabilities = prediction.float()
    return probabilities.logit(_EPSILON) if len(probabilities) == 1 else probabilities.clamp(min=_EPSILON).log_()
