"""Predicting only some slices of a thin-slice volume, and interpolating the logits between them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched, pairwise

import torch
from torch import Tensor

from bundles.transforms.upsampling import compute_upsampled_argmax

# The index of a slice, and its logits of shape (1, class, row, column).
type PredictedSlice = tuple[int, Tensor]

_SPACING_TOLERANCE = 1e-3  # relative; headers round the spacing
# Two masks are similar up to this differing area, which is that of an aorta that has moved by a quarter of its width.
_MAX_CHANGED_AREA_MM2 = 300
_COMPARISON_STRIDE = 2  # pixels
_INTERVALS_PER_CHUNK = 12  # limits the logits in memory


def select_slice_indices(slice_count: int, slice_spacing_mm: float, max_step_mm: float) -> list[int]:
    """Return evenly spaced slice indices that are at most `max_step_mm` apart, including the first and the last."""
    stride = max(int(max_step_mm / slice_spacing_mm * (1 + _SPACING_TOLERANCE)), 1)
    return [*range(0, slice_count - 1, stride), slice_count - 1]


def predict_by_bisection(
    predict: Callable[[list[int]], Iterable[Tensor]],
    candidate_indices: Sequence[int],
    initial_positions: Sequence[int],
    pixel_area_mm2: float,
) -> Iterator[PredictedSlice]:
    """Predict some candidate slices, then bisect each interval whose two masks differ. Yield the slices in order.

    Args:
        predict: maps slice indices to consecutive batches of logits, of shape (slice, class, row, column).
        candidate_indices: the increasing indices of all slices that may be predicted.
        initial_positions: the increasing positions in `candidate_indices` that are always predicted.
        pixel_area_mm2: the area of a pixel of the logits.
    """
    max_changed_count = _MAX_CHANGED_AREA_MM2 / (pixel_area_mm2 * _COMPARISON_STRIDE**2)
    logits: dict[int, Tensor] = {}
    masks: dict[int, Tensor] = {}
    for chunk in batched(initial_positions, _INTERVALS_PER_CHUNK, strict=False):
        positions = list(chunk)
        while positions:
            batches = predict([candidate_indices[position] for position in positions])
            for position, slice_logits in zip(positions, _split_batches(batches), strict=True):
                logits[position] = slice_logits
                sampled_logits = slice_logits[..., ::_COMPARISON_STRIDE, ::_COMPARISON_STRIDE]
                masks[position] = compute_upsampled_argmax(sampled_logits, sampled_logits.shape[2:])
            positions = [
                (start + stop) // 2
                for start, stop in pairwise(sorted(masks))
                if stop - start > 1 and not _are_similar(masks[start], masks[stop], max_changed_count)
            ]
        for position in sorted(logits):
            yield candidate_indices[position], logits.pop(position)
        masks = {chunk[-1]: masks[chunk[-1]]}


def interpolate_logits(predicted_slices: Iterable[PredictedSlice]) -> Iterator[Tensor]:
    """Yield the logits of all slices in consecutive batches. The indices of `predicted_slices` increase from 0."""
    previous_index = 0
    previous_logits = None
    for slice_index, logits in predicted_slices:
        if previous_logits is None:
            yield logits
        else:
            step = slice_index - previous_index
            weights = torch.arange(1, step + 1, dtype=logits.dtype, device=logits.device) / step
            yield torch.lerp(previous_logits, logits, weights[:, None, None, None])
        previous_index = slice_index
        previous_logits = logits


def _split_batches(batches: Iterable[Tensor]) -> Iterator[Tensor]:
    return (logits for batch in batches for logits in batch.split(1))


def _are_similar(first_mask: Tensor, second_mask: Tensor, max_changed_count: float) -> bool:
    """Return whether two masks have the same classes, and differ in at most `max_changed_count` pixels."""
    if (first_mask != second_mask).sum() > max_changed_count:
        return False
    return torch.equal(first_mask.flatten().bincount().nonzero(), second_mask.flatten().bincount().nonzero())
