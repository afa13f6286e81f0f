"""The transforms that turn a labelled case into a dictionary of tensors and plain values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from monai.data import MetaTensor
from monai.transforms import Transform
from torch import Tensor

from bundles.data.case import Case
from bundles.data.datalist import parse_case
from bundles.data.fingerprints import compute_fingerprints
from bundles.data.frames import ignore_unlabeled_frames
from bundles.data.monai_label import apply_monai_label_mapping
from bundles.io.labels import IGNORE_INDEX, ClassMapping, read_label
from bundles.io.labels.reader import is_label_inverted
from bundles.transforms.geometry import SliceGeometry, from_slice_batch, get_geometry, resample_to_grid
from bundles.transforms.io import get_source_image
from bundles.transforms.restore import convert_mask_to_tensor, convert_tensor_to_mask, create_mask_meta
from bundles.utils.errors import UserError
from bundles.utils.reference import Item, Reference


class ResolveCased(Transform):
    """Convert a `Case`, or an entry such as `{"image": path, "label": path}`, to an item with "image" and "case".

    Args:
        is_2d: whether the images are 2D images rather than volumes.
        classes: the class names by label value, by which MONAI Label's annotations are mapped.
    """

    def __init__(self, is_2d: bool, classes: Sequence[str]) -> None:
        self.is_2d = is_2d
        self.classes = classes

    def __call__(self, data: Case | Mapping[str, Any]) -> Item:
        case = (
            data
            if isinstance(data, Case)
            else apply_monai_label_mapping(parse_case(data, self.is_2d), self.classes, self.is_2d)
        )
        # Plain entries come from MONAI Label, whose labels hold class indices and not the data set's values.
        return {"image": case.image, "case": Reference(case.name, case), "has_class_indices": case is not data}


class LoadLabeld(Transform):
    """Load the label of the item's "case" as class indices on the grid of the image's file.

    This adds the uint8 tensor "label", and the values that `get_fingerprints` and `LabelStatistics.from_item` read.
    MONAI's `LoadImaged` would give the label file's values and grid, which often differ from these.

    Args:
        modality: "ct", "mri" or "picture". It determines the order in which slices are hashed.
        classes: the class names by label value.
        label_codes: the class index of each value, color and name in the label files, as `medseg new` writes them.
    """

    def __init__(self, modality: str, classes: Sequence[str], label_codes: Mapping[str, int] | None = None) -> None:
        self.modality = modality
        self.class_mapping = ClassMapping(tuple(classes), dict(label_codes or {}))
        for code, class_index in (label_codes or {}).items():
            if class_index not in (*range(len(classes)), IGNORE_INDEX):
                raise UserError(
                    f"`label_codes` maps {code} to {class_index!r}, expected 0 to {len(classes) - 1} or {IGNORE_INDEX}."
                )

    def __call__(self, data: Item) -> Item:
        case = get_case(data)
        source = get_source_image(data)
        mask = ignore_unlabeled_frames(read_label(case.labels, source, self.get_class_mapping(data), case.label_ids))
        max_value = mask.max(initial=0)
        has_ignored = bool(max_value == IGNORE_INDEX)
        return {
            **data,
            "label": convert_mask_to_tensor(mask, create_mask_meta(source.affine, data["image"])),
            "fingerprints": " ".join(sorted(compute_fingerprints(case, source, self.modality))),
            "label_is_inverted": is_label_inverted(case.labels, mask),
            "label_is_empty": not (mask[mask != IGNORE_INDEX].any() if has_ignored else max_value),
            "label_has_ignored": has_ignored,
        }

    def get_class_mapping(self, item: Item) -> ClassMapping:
        """Return the mapping from the values in the label files of `item` to class indices."""
        description = get_case(item).label_metadata
        mapping = replace(self.class_mapping, label_metadata=description) if description else self.class_mapping
        return (
            ClassMapping(mapping.classes) if item.get("has_class_indices") and mapping.has_remapped_indices else mapping
        )


class ResampleLabeld(Transform):
    """Resample "label" to the grid of the preprocessed "image", and keep the input as "original_label".

    Each pixel receives the class that covers most of it. Nearest-neighbor resampling would shift thin structures or
    remove them.
    """

    def __call__(self, data: Item) -> Item:
        image = data["image"]
        geometry = get_geometry(image)
        slices = _resample_label_slices(convert_tensor_to_mask(data["label"]), geometry)
        label = from_slice_batch(slices[:, None], image)
        if not geometry.matches_grid(image):
            label = resample_to_grid(label, geometry.affine, image.affine, tuple(image.shape[1:]), "nearest")
        resampled = MetaTensor(label.to(torch.uint8), affine=image.affine)
        return {**data, "label": resampled, "original_label": data["label"]}


def get_case(item: Item) -> Case:
    """Return the case that `ResolveCased` stored in `item`."""
    return item["case"].target


def get_fingerprints(item: Item) -> frozenset[str]:
    """Return the digests by which a model's metadata identifies the image of `item`."""
    return frozenset(item["fingerprints"].split())


def _resample_label_slices(mask: np.ndarray, geometry: SliceGeometry) -> Tensor:
    views = geometry.get_slice_views(mask)
    size = geometry.size[:2]
    resampled = torch.zeros(len(views), *size, dtype=torch.uint8)
    for output, view in zip(resampled, views, strict=True):
        if view.any():
            labels = torch.from_numpy(view.copy())
            present_classes = labels.flatten().bincount().nonzero()[:, 0].to(torch.uint8)
            one_hot = (labels == present_classes[:, None, None]).to(torch.uint8) * 255
            coverage = F.interpolate(one_hot[:, None], size, mode="bilinear", antialias=True)[:, 0]
            output[:] = present_classes[coverage.max(0).indices]
    return resampled
