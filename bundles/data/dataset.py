"""A dataset that caches preprocessed cases in little memory."""

import logging
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from monai.data import Dataset, MetaTensor
from monai.transforms import Compose, Randomizable, apply_transform
from tqdm import tqdm

from bundles.data.case_transforms import get_case, get_fingerprints
from bundles.data.compression import CompressedMask, CompressedSliceLabels, QuantizedImage
from bundles.data.label_checks import LabelStatistics, check_labels
from bundles.data.monai_label import OtherTaskError
from bundles.transforms.geometry import from_slice_batch, to_slice_batch
from bundles.transforms.restore import convert_mask_to_tensor, convert_tensor_to_mask
from bundles.utils import distributed
from bundles.utils.concurrency import prefetch_items
from bundles.utils.errors import UserError, create_aggregate_error, unwrap_config_errors
from bundles.utils.process import release_freed_memory
from bundles.utils.reference import Item

log = logging.getLogger(__name__)

_PREFETCH_COUNT = 4


class CachedCase:
    """The compressed form of a preprocessed item, without its source image.

    Args:
        item: the result of `ResolveCased`, the preprocessing, `LoadLabeld` and optionally `ResampleLabeld`.
        mean: the recipe's `mean`.
        std: the recipe's `std`.

    Attributes:
        original_label: the label on the grid of the image's file.
        slice_labels: the label on the grid of the preprocessed image, if `ResampleLabeld` was applied.
    """

    def __init__(self, item: Item, mean: Sequence[float], std: Sequence[float]) -> None:
        self.case = get_case(item)
        self.fingerprints = get_fingerprints(item)
        self.label_statistics = LabelStatistics.from_item(item)
        self.image = QuantizedImage(item["image"], mean, std)
        original_label = item["original_label" if "original_label" in item else "label"]
        self.original_label = CompressedMask(convert_tensor_to_mask(original_label))
        self._original_label_meta = dict(original_label.meta)
        self.slice_labels = _compress_resampled_label(item) if "original_label" in item else None
        compressed_keys = ("image", "image_source", "label", "original_label")
        self._other_values = {key: value for key, value in item.items() if key not in compressed_keys}

    def create_validation_item(self) -> Item:
        """Return the item with its label on the grid of the image's file."""
        label = convert_mask_to_tensor(self.original_label.decompress(), self._original_label_meta)
        return {**self._other_values, "image": self.image.decompress(), "label": label}

    def create_item(self) -> Item:
        """Return the item as it was cached."""
        item = self.create_validation_item()
        if self.slice_labels is not None:
            label = from_slice_batch(self.slice_labels.decompress()[:, None], item["image"])
            item |= {"label": MetaTensor(label, affine=item["image"].affine), "original_label": item["label"]}
        return item


class CompressedCacheDataset(Dataset):
    """Validate and preprocess all cases at construction, and cache them in compressed form.

    MONAI's `CacheDataset` needs over four times the memory, and stops at the first invalid file. Here one error names
    all invalid files.

    Args:
        data: the cases, each a `Case` or an entry such as `{"image": path, "label": path}`.
        transform: deterministic preprocessing, from `ResolveCased` to `LoadLabeld` or `ResampleLabeld`.
        mean: the recipe's `mean`, by which normalized intensities are converted back to uint8.
        std: the recipe's `std`.
        skip_empty_labels: leave out the cases without a labelled structure.
        excluded_fingerprints: leave out the cases that have any of these digests, such as copies of training cases.

    Attributes:
        cases: the cases that were not left out.
    """

    def __init__(
        self,
        data: Sequence[Any],
        transform: Callable[[Any], Item],
        mean: Sequence[float],
        std: Sequence[float],
        skip_empty_labels: bool = False,
        excluded_fingerprints: Collection[str] = (),
    ) -> None:
        super().__init__(data, transform)
        check_deterministic(transform)
        cases = _cache_cases(data, partial(self._cache_case, mean, std))
        cases = [case for case in cases if not (skip_empty_labels and case.label_statistics.is_empty)]
        check_labels([case.label_statistics for case in cases])
        self.cases = [case for case in cases if case.fingerprints.isdisjoint(excluded_fingerprints)]
        if excluded_names := [
            case.case.name for case in cases if not case.fingerprints.isdisjoint(excluded_fingerprints)
        ]:
            log.warning("Not validating on %s: the model's training data has the same.", ", ".join(excluded_names))
        release_freed_memory()

    def __len__(self) -> int:
        return len(self.cases)

    def _transform(self, index: int) -> Item:
        return self.cases[index].create_item()

    def _cache_case(self, mean: Sequence[float], std: Sequence[float], entry: Any) -> CachedCase:
        item: Any = apply_transform(self.transform, entry)
        return CachedCase(item, mean, std)


def get_cached_cases(
    dataset: Any, mean: Sequence[float], std: Sequence[float], skip_empty_labels: bool = False
) -> list[CachedCase]:
    """Return the cases of any dataset in compressed form. The arguments are those of `CompressedCacheDataset`."""
    if not isinstance(dataset, CompressedCacheDataset):
        check_deterministic(getattr(dataset, "transform", None))
        dataset = CompressedCacheDataset(range(len(dataset)), dataset.__getitem__, mean, std, skip_empty_labels)
    return dataset.cases


def select_unseen_cases(
    cases: Sequence[CachedCase], trained_on: Collection[str], related_cases: Sequence[CachedCase] = ()
) -> list[CachedCase]:
    """Return the `cases` whose group has no digest in `trained_on`, neither in `cases` nor in `related_cases`."""
    digests = frozenset(trained_on)
    seen_groups = {cached.case.group for cached in (*cases, *related_cases) if cached.fingerprints & digests}
    return [cached for cached in cases if cached.case.group not in seen_groups]


def check_deterministic(transform: Any) -> None:
    """Raise `UserError` if `transform` has a random step, whose first result a cache would keep."""
    for step in Compose(transform).flatten().transforms:
        if isinstance(step, Randomizable):
            raise UserError(
                f"{type(step).__name__} is random, but preprocessing runs once for each case. "
                "Put it into `train#random_transforms`, which runs for each sample."
            )


def _cache_cases(data: Sequence[Any], cache_case: Callable[[Any], CachedCase]) -> list[CachedCase]:
    cases = []
    errors = []
    futures = prefetch_items(cache_case, data, _PREFETCH_COUNT)
    for future in tqdm(
        futures, "Reading", len(data), leave=False, disable=None if distributed.is_main_process() else True
    ):
        try:
            with unwrap_config_errors():
                cases.append(future.result())
        except OtherTaskError as error:
            log.warning("Leaving out %s", error)
        except UserError as error:
            errors.append(error)
    if errors:
        raise create_aggregate_error(f"{len(errors)} of {len(data)} cases cannot be used:", errors)
    return cases


def _compress_resampled_label(item: Item) -> CompressedSliceLabels:
    image_shape = tuple(item["image"].shape[1:])
    label_shape = tuple(item["label"].shape[1:])
    if label_shape != image_shape:
        raise UserError(
            f'"image" has the size {image_shape} and "label" {label_shape}. Give each spatial transform both keys.'
        )
    return CompressedSliceLabels(to_slice_batch(item["label"])[:, 0].float().round().to(torch.uint8))
