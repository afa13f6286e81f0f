"""Running a 2D network over the slices of an image."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import cast

import numpy as np
import torch
from monai.data import MetaTensor, list_data_collate
from monai.inferers import Inferer
from torch import Tensor, nn

from bundles.inferers.optimization import OptimizedNetwork, OptimizedNetworkCache, Predictor
from bundles.inferers.slice_sampling import interpolate_logits, predict_by_bisection, select_slice_indices
from bundles.inferers.windows import (
    WHOLE_SLICE,
    Region,
    compute_window_size,
    find_foreground_roi,
    is_foreground_enclosed,
    pad_with_background,
    predict_sliding_window,
)
from bundles.models.recipe import Augmentation, Recipe
from bundles.quality.statistics import StatisticsCollector
from bundles.transforms.geometry import SliceGeometry, find_geometry
from bundles.transforms.restore import MaskBuilder
from bundles.transforms.upsampling import compute_upsampled_argmax
from bundles.utils.device import select_dtype
from bundles.utils.errors import parse_flag

log = logging.getLogger(__name__)

_BATCH_PIXELS = {"cpu": 9 * 256**2, "cuda": 64 * 256**2}
_OTHER_DEVICE_BATCH_PIXELS = 16 * 256**2  # such as Apple's mps, which shares its memory with the system
_COARSE_WINDOW_SCALE = 3  # the largest window of the coarse pass, in patches


class BatchedSliceInferer(Inferer):
    """Predict the logits of each slice, in windows that overlap by a quarter and are blended with Gaussian weights.

    The input is a batch of 2D images, or of volumes whose last axis holds the slices.

    Unlike MONAI's `SliceInferer`, this pads a slice to the next size that the network accepts, and tiles only the
    slices that are too large. It also handles precision and test-time augmentation, because MONAI Label calls the
    inferer but no evaluator.

    Args:
        recipe: the model's recipe, which gives the window size, the flips, `coarse_to_fine` and the steps
            between thin slices.
        precision: "auto" or "fp32".
        tta: average the logits over the flips that the model was trained with.
        restore: for a single volume, return its mask as `Restored` gives it. Each batch of slices is then restored
            at once, so that the logits of the whole volume are never held.
        return_probabilities: with `restore`, also pass the probabilities on to `Restored`.
    """

    def __init__(
        self,
        recipe: Recipe,
        precision: str = "auto",
        tta: bool = False,
        restore: bool = False,
        return_probabilities: bool = False,
    ) -> None:
        select_dtype("cpu", precision)  # validates `precision`
        self.recipe = recipe
        self.precision = precision
        self.restore = restore
        self.return_probabilities = parse_flag("probabilities", return_probabilities)
        self.flip_dims = _get_flip_dims(recipe.augmentation) if parse_flag("tta", tta) else []
        self.network_cache = OptimizedNetworkCache()

    def __call__(self, inputs: Tensor, network: nn.Module, collector: StatisticsCollector | None = None) -> Tensor:  # type: ignore[override]
        """Return the logits, of shape (batch, class, ...), or with `restore` the mask of a volume.

        Args:
            inputs: images of shape (batch, channel, row, column) or (batch, channel, row, column, slice).
            network: a 2D network.
            collector: receives the encoder's features and the logits.
        """
        values = inputs.as_subclass(Tensor)
        if values.ndim == 4:
            batches = self._predict_batches(values, 1, None, network, collector)
            return _copy_metadata(inputs, torch.cat([logits.float() for logits in batches]))

        geometry = find_geometry(inputs) if isinstance(inputs, MetaTensor) else None
        if geometry and isinstance(inputs, MetaTensor) and not geometry.matches_grid(inputs):
            geometry = None
        slice_count = geometry.slice_count if geometry else values.shape[4]
        geometry = geometry if len(values) == 1 else None
        batches = self._predict_batches(values.movedim(4, 1).flatten(0, 1), slice_count, geometry, network, collector)
        if self.restore and geometry:
            builder = MaskBuilder(geometry, self.return_probabilities)
            for logits in batches:
                builder.add_logits(logits)
            return _add_batch_axis(builder.build_mask(cast(MetaTensor, inputs[0])), cast(MetaTensor, inputs).is_batch)
        logits = torch.cat([logits.float() for logits in batches])
        return _copy_metadata(inputs, logits.unflatten(0, (len(values), -1)).movedim(1, 4))

    def _predict_batches(
        self,
        slices: Tensor,
        slice_count: int,
        geometry: SliceGeometry | None,
        network: nn.Module,
        collector: StatisticsCollector | None,
    ) -> Iterator[Tensor]:
        """Yield the logits of consecutive batches of `slices`, of which each frame has `slice_count`.

        `geometry` is given only if all slices belong to one volume or time series.
        """
        optimized = self.network_cache.get_network(network, slices.device, select_dtype(slices.device, self.precision))
        predict = partial(self._predict_with_flips, optimized, collector)
        tile_size = self.recipe.preprocessing.tile_size
        if self.recipe.coarse_to_fine:
            frames = slices.split(slice_count)
            batches = self._predict_coarse_to_fine(frames, geometry is not None, network, optimized.predict, predict)
        elif geometry and (slice_indices := self._select_thin_slices(len(slices), geometry)):
            batches = self._predict_thin_slices(slices, slice_indices, geometry, network, predict)
        else:
            batches = self._predict_slices(slices, network, predict, tile_size)
        for logits in batches:
            if collector:
                collector.add_logits(logits)
            yield logits

    def _select_thin_slices(self, slice_count: int, geometry: SliceGeometry) -> list[int] | None:
        """Return the indices of the slices to predict in a single thin-slice volume, or None to predict all."""
        max_step_mm = self.recipe.max_slice_step_mm
        if not (max_step_mm and geometry.voxel_ml and geometry.slice_count == slice_count):
            return None
        slice_indices = select_slice_indices(slice_count, float(np.linalg.norm(geometry.affine[:3, 2])), max_step_mm)
        return slice_indices if len(slice_indices) < slice_count else None

    def _predict_thin_slices(
        self, slices: Tensor, slice_indices: list[int], geometry: SliceGeometry, network: nn.Module, predict: Predictor
    ) -> Iterator[Tensor]:
        """Return the logits of all `slices` in consecutive batches, from predictions for some of `slice_indices`."""

        def predict_indices(indices: list[int]) -> Iterator[Tensor]:
            return self._predict_slices(slices[indices], network, predict, self.recipe.preprocessing.tile_size)

        row_mm, column_mm, slice_mm = np.linalg.norm(geometry.affine[:3, :3], axis=0).tolist()
        step_mm = slice_indices[1] * slice_mm
        initial_positions = select_slice_indices(len(slice_indices), step_mm, self.recipe.max_stable_step_mm or step_mm)
        predicted_slices = predict_by_bisection(predict_indices, slice_indices, initial_positions, row_mm * column_mm)
        return interpolate_logits(predicted_slices)

    def _predict_coarse_to_fine(
        self,
        frames: tuple[Tensor, ...],
        is_time_series: bool,
        network: nn.Module,
        predict_coarse: Predictor,
        predict_fine: Predictor,
    ) -> Iterator[Tensor]:
        """Yield the logits of each frame. A time series keeps its region while that encloses the structures."""
        patch_size = self.recipe.sample_size
        slice_shape = frames[0].shape[2:]

        def predict_region(frame: Tensor, region: Region) -> Tensor:
            return torch.cat(list(self._predict_slices(frame[..., *region], network, predict_fine, patch_size)))

        region = WHOLE_SLICE
        for frame in frames:
            logits = predict_region(frame, region) if is_time_series and region != WHOLE_SLICE else None
            if logits is None or not is_foreground_enclosed(logits, region, slice_shape):
                coarse_batches = self._predict_slices(frame, network, predict_coarse, _COARSE_WINDOW_SCALE * patch_size)
                labels = torch.cat([compute_upsampled_argmax(batch, slice_shape) for batch in coarse_batches])
                previous_region = region
                region = find_foreground_roi(labels.cpu().numpy(), patch_size, self.recipe.min_component_ratio)
                if logits is None or region != previous_region:
                    logits = predict_region(frame, region)
            yield pad_with_background(logits, region, slice_shape)

    def _predict_slices(
        self, slices: Tensor, network: nn.Module, predict: Predictor, tile_size: int
    ) -> Iterator[Tensor]:
        """Yield the logits of consecutive batches. The batch size is halved whenever the GPU runs out of memory."""
        window_size = compute_window_size(slices.shape[2:], network, self.recipe.preprocessing.size or tile_size)
        fits_window = list(slices.shape[2:]) == window_size
        padding_values = None if fits_window else slices.amin((2, 3), keepdim=True).amin(0)
        batch_size = get_slice_batch_size(slices.device, window_size[0] * window_size[1])
        start = 0
        while start < len(slices):
            images = slices[start : start + batch_size]
            try:
                with torch.no_grad():
                    if padding_values is None:
                        logits = predict(images)
                    else:
                        logits = predict_sliding_window(images, padding_values, predict, window_size, batch_size)
            except torch.cuda.OutOfMemoryError:
                if batch_size == 1:
                    raise
                batch_size //= 2
                log.warning("The GPU ran out of memory. Reducing the batch size to %d.", batch_size)
            else:
                yield logits
                start += len(logits)

    def _predict_with_flips(
        self, network: OptimizedNetwork, collector: StatisticsCollector | None, images: Tensor
    ) -> Tensor:
        logits = (
            collector.run_forward(network.module, network.predict, images) if collector else network.predict(images)
        )
        for dims in self.flip_dims:
            logits = logits.float() + network.predict(images.flip(dims)).flip(dims)
        return logits / (1 + len(self.flip_dims)) if self.flip_dims else logits


def get_slice_batch_size(device: torch.device, pixel_count: int) -> int:
    """Return the number of slices of `pixel_count` pixels in one forward pass on `device`."""
    return max(_BATCH_PIXELS.get(device.type, _OTHER_DEVICE_BATCH_PIXELS) // pixel_count, 1)


def _get_flip_dims(augmentation: Augmentation) -> list[list[int]]:
    if augmentation.flip_and_rotate90:
        return [[2], [3], [2, 3]]
    if augmentation.horizontal_flip:
        return [[3]]
    log.warning("This model was trained without flips, so `tta` has no effect.")
    return []


def _copy_metadata(inputs: Tensor, logits: Tensor) -> Tensor:
    """Return `logits` with the metadata of `inputs`, whose grid they share. `Invertd` skips a plain tensor."""
    if not isinstance(inputs, MetaTensor):
        return logits
    return MetaTensor(logits).copy_meta_from(inputs)


def _add_batch_axis(mask: MetaTensor, collate_metadata: bool) -> MetaTensor:
    """Return `mask` as a batch of one. Unlike `list_data_collate`, this does not copy its values."""
    if not collate_metadata:
        return cast(MetaTensor, mask[None])
    batch = MetaTensor(mask.as_tensor()[None], meta=list_data_collate([mask.meta]), applied_operations=[[]])
    batch.is_batch = True
    return batch
