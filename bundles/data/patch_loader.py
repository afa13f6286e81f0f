"""Batches of training samples, cropped from cached slices."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from monai.data import MetaTensor
from monai.transforms import Compose
from torch import Tensor

from bundles.data.compression import CompressedSliceLabels, QuantizedImage
from bundles.data.dataset import CachedCase, get_cached_cases
from bundles.data.distillation import Teacher
from bundles.io.channel_files import check_sequences
from bundles.models.metadata import ModelMetadata
from bundles.models.recipe import Recipe
from bundles.transforms.augmentation import augment_batch, shift_organ_intensity
from bundles.transforms.intensity import get_adjacent_indices
from bundles.utils import distributed
from bundles.utils.concurrency import prefetch_items
from bundles.utils.errors import UserError

# A patch is cropped this much larger, so that rotating and shrinking it bring in real pixels.
_PADDED_PATCH_SCALE = 1.5
# The probability that a sample repeats its slice in all channels, as a single-slice file does.
_NO_CONTEXT_PROB = 0.1


class _Slice(NamedTuple):
    image: QuantizedImage
    labels: CompressedSliceLabels
    slice_index: int


class PatchDataLoader:
    """An endless stream of augmented batches, whose length is that of one epoch.

    A batch depends only on the seed, the rank and its index, so a run resumes by setting `next_batch_index`. MONAI's
    `DataLoader` cannot resume in the middle of an epoch.

    Args:
        dataset: any dataset whose transform ends with `ResampleLabeld`. Unless it is a `CompressedCacheDataset`, each
            item is read once and compressed.
        recipe: gives the batch size, the sampling and the augmentation.
        seed: the run's seed.
        device: the device on which batches are augmented and returned.
        random_transforms: dictionary transforms for the "image" and "label" of each sample. They receive normalized
            intensities, and a margin around the patch. The recipe's augmentation follows, on the whole batch.
        teacher: changes each batch for distillation.

    Attributes:
        cases: the cases of `dataset`.
    """

    def __init__(
        self,
        dataset: Any,
        recipe: Recipe,
        seed: int,
        device: torch.device | str,
        random_transforms: Any = (),
        teacher: Teacher | None = None,
    ) -> None:
        self.dataset = dataset
        self.recipe = recipe
        self.seed = seed
        self.device = torch.device(device)
        self.random_transforms = Compose(random_transforms).flatten()
        self.teacher = teacher
        self.next_batch_index = 0
        settings = recipe.preprocessing
        self.cases = get_cached_cases(dataset, settings.mean, settings.std, recipe.skip_empty_labels)
        for case in self.cases:
            check_sequences(case.case.image, settings.sequences)
        self._slices = _list_balanced_slices(self.cases)
        slices_by_class = defaultdict(list)
        for training_slice in self._slices:
            for class_index in training_slice.labels.slice_classes[training_slice.slice_index]:
                slices_by_class[class_index].append(training_slice)
        self._slices_by_class = sorted(slices_by_class.items())

    def __len__(self) -> int:
        sample_count = len(self._slices) * self.recipe.samples_per_slice
        return max(math.ceil(sample_count / (self.recipe.batch_size * distributed.get_world_size())), 1)

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        indices = count(self.next_batch_index)
        if self.device.type == "cpu":  # no core is free for prefetching
            batches: Iterator[dict[str, Tensor]] = map(self.create_batch, indices)
        else:
            batches = (future.result() for future in prefetch_items(self.create_batch, indices, 1))
        for batch in batches:
            self.next_batch_index += 1
            yield batch

    def create_batch(self, batch_index: int) -> dict[str, Tensor]:
        """Return this rank's "image" and "label" for `batch_index`, each of shape (batch, channel, row, column)."""
        rng = np.random.default_rng([self.seed, distributed.get_rank(), batch_index])
        start = (batch_index * distributed.get_world_size() + distributed.get_rank()) * self.recipe.batch_size
        samples = [self._draw_sample(position, rng) for position in range(start, start + self.recipe.batch_size)]
        columns = (self._move_to_device(torch.stack(column)) for column in zip(*samples, strict=True))
        intensities, labels, minimum, maximum = columns
        images, labels = augment_batch(intensities.float() / 255, labels, self.recipe, rng)
        images = torch.addcmul(minimum, images, maximum - minimum).contiguous(memory_format=torch.channels_last)
        if self.teacher:
            images, labels = self.teacher(images, labels, rng)
        return {"image": images, "label": labels}

    def _move_to_device(self, values: Tensor) -> Tensor:
        return (values.pin_memory() if self.device.type == "cuda" else values).to(self.device, non_blocking=True)

    def _draw_sample(self, position: int, rng: np.random.Generator) -> tuple[Tensor, ...]:
        """Return a sample's intensities and label, and the network's input for the intensities 0 and 255."""
        cycle, offset = divmod(position, len(self._slices))
        selected = self._slices[_compute_permutation(len(self._slices), self.seed, cycle)[offset]]
        target_class = 0
        if rng.random() < self.recipe.foreground_sample_prob:
            target_class, candidates = self._slices_by_class[rng.integers(len(self._slices_by_class))]
            selected = candidates[rng.integers(len(candidates))]

        intensities = self._load_intensities(selected, target_class, rng)
        label = selected.labels.decompress([selected.slice_index])
        if not self.recipe.preprocessing.size:
            sampling_mask = None
            if target_class:
                sampling_mask = label[0] == target_class
            elif self.recipe.roi_sample_prob and rng.random() < self.recipe.roi_sample_prob:
                sampling_mask = selected.labels.compute_projection()
            intensities, label = self._crop_patch(intensities, label, sampling_mask, rng)
        if self.random_transforms.transforms:
            intensities, label = self._apply_random_transforms(selected.image, intensities, label, rng)
        return intensities, label, selected.image.minimum, selected.image.maximum

    def _load_intensities(self, selected: _Slice, target_class: int, rng: np.random.Generator) -> Tensor:
        """Return a slice with its adjacent slices at a random distance, and with `target_class` possibly shifted."""
        image = selected.image
        augmentation = self.recipe.augmentation
        indices = [selected.slice_index]
        if image.context_offset:
            offset = 0 if rng.random() < _NO_CONTEXT_PROB else max(image.context_offset + rng.integers(-1, 2), 1)
            if augmentation.flip_and_rotate90 and rng.random() < 0.5:
                offset = -offset
            indices = get_adjacent_indices(selected.slice_index, offset, image.geometry.slice_count)
        intensities = image.intensities[indices].flatten(0, 1)
        shift_prob = augmentation.organ_intensity_shift_prob
        if target_class and shift_prob and rng.random() < shift_prob:
            structure = selected.labels.decompress(indices) == target_class
            intensities = shift_organ_intensity(
                intensities, structure.repeat_interleave(len(intensities) // len(indices), 0), rng
            )
        return intensities

    def _crop_patch(
        self, intensities: Tensor, label: Tensor, sampling_mask: Tensor | None, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Crop a padded patch that contains a pixel of `sampling_mask`, and lies inside the slice where it can."""
        patch_size = self.recipe.sample_size
        slice_shape = np.array(label.shape[1:])
        candidates = () if sampling_mask is None else np.argwhere(sampling_mask.numpy())
        if len(candidates):
            center = candidates[rng.integers(len(candidates))] + rng.uniform(-0.3, 0.3, 2) * patch_size
        else:
            center = rng.uniform(0, slice_shape)
        half_size = np.minimum(patch_size, slice_shape) / 2
        center = np.clip(center, half_size, slice_shape - half_size).round().astype(int)
        padded_size = 2 * round(_PADDED_PATCH_SCALE * patch_size / 2)
        top, left = (center - padded_size // 2).tolist()
        # Negative padding crops.
        padding = (-left, left + padded_size - slice_shape[1], -top, top + padded_size - slice_shape[0])
        return F.pad(intensities, padding), F.pad(label, padding)

    def _apply_random_transforms(
        self, image: QuantizedImage, intensities: Tensor, label: Tensor, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        self.random_transforms.set_random_state(int(rng.integers(2**32)))
        result = self.random_transforms({"image": MetaTensor(image.normalize(intensities)), "label": MetaTensor(label)})
        sample = result[0] if isinstance(result, list) else result  # a crop such as RandCropByPosNegLabeld gives a list
        return image.denormalize(sample["image"].as_subclass(Tensor)), sample["label"].as_subclass(Tensor)


@dataclass(frozen=True)
class CaseIndex:
    """The training cases of a run.

    Attributes:
        cases: the cases of this run.
        fingerprints: their digests, and those of the cases on which a parent model or a teacher was trained.
    """

    cases: Sequence[CachedCase]
    fingerprints: frozenset[str]


def index_training_cases(loader: Any, metadata: ModelMetadata) -> CaseIndex:
    """Return the index of the cases that `loader` samples, for a run with `metadata`.

    Raises:
        UserError: if `loader` is not a `PatchDataLoader`.
    """
    if not isinstance(loader, PatchDataLoader):
        raise UserError(
            f"`train#dataloader` is a {type(loader).__name__}, but must be bundles.PatchDataLoader, which crops 2D "
            "samples from whole cases and can resume within an epoch. `train#dataset` can be any MONAI dataset, and "
            "`train#random_transforms` takes transforms for each sample."
        )
    fingerprints = frozenset(metadata.trained_on).union(*(case.fingerprints for case in loader.cases))
    return CaseIndex(loader.cases, fingerprints)


def _list_balanced_slices(cases: Sequence[CachedCase]) -> list[_Slice]:
    """List all labelled slices. Small sites are repeated, so that a site's weight is the square root of its size."""
    slices_by_case = []
    for case in cases:
        labels = case.slice_labels
        if labels is None:
            raise UserError("`train#preprocessing` must contain bundles.ResampleLabeld.")
        slices_by_case.append([_Slice(case.image, labels, index) for index in labels.labeled_indices])
    site_sizes = Counter[str]()
    for case, slices in zip(cases, slices_by_case, strict=True):
        site_sizes[case.case.site] += len(slices)
    balanced = []
    for case, slices in zip(cases, slices_by_case, strict=True):
        if slices:
            balanced += slices * round(math.sqrt(max(site_sizes.values()) / site_sizes[case.case.site]))
    return balanced


@lru_cache(2)
def _compute_permutation(length: int, seed: int, cycle: int) -> np.ndarray:
    return np.random.default_rng([seed, cycle]).permutation(length)
