"""The windows and regions of a slice that the network processes."""

import numpy as np
from monai.inferers import sliding_window_inference
from torch import Tensor, nn

from bundles.inferers.optimization import Predictor
from bundles.models.factory import get_size_multiple
from bundles.transforms.upsampling import compute_upsampled_argmax
from bundles.utils.masks import compute_bounding_box, remove_small_components

_WINDOW_OVERLAP = 0.25
_ROI_MARGIN = 12  # pixels
# The least edge length of a region, in windows. Two windows then overlap at its center.
_MIN_ROI_SCALE = 1.375
# A region is rounded to this many pixels, so that a small change of a structure seldom moves it.
_ROI_STEP = 16
_SATURATED_LOGIT = 10.0

type Region = tuple[slice, slice]

WHOLE_SLICE: Region = (slice(None), slice(None))


def compute_window_size(slice_shape: tuple[int, ...], network: nn.Module, tile_size: int) -> list[int]:
    """Return the smallest window that `network` accepts and that holds a slice, up to about `tile_size` pixels."""
    if fixed_size := getattr(network, "only_size", None):
        return [fixed_size, fixed_size]
    multiple = get_size_multiple(network)
    lengths = (min(max(length, tile_size // 2), tile_size) for length in slice_shape)
    return [length + -length % multiple for length in lengths]


def predict_sliding_window(
    images: Tensor, padding_values: Tensor, predict: Predictor, window_size: list[int], batch_size: int
) -> Tensor:
    """Return the logits of `images`, which are padded to `window_size` or tiled where they are larger.

    Args:
        images: slices of shape (batch, channel, row, column).
        padding_values: the padding value of each channel, of shape (channel, 1, 1).
        predict: maps a batch of windows to their logits.
        window_size: the window's rows and columns.
        batch_size: the number of windows in a forward pass.
    """
    height, width = images.shape[2:]
    padded_size = [max(window_size[0], height), max(window_size[1], width)]
    top = (padded_size[0] - height) // 2
    left = (padded_size[1] - width) // 2
    unpadded = (..., slice(top, top + height), slice(left, left + width))
    padded = padding_values.repeat(len(images), 1, *padded_size)
    padded[unpadded] = images
    if padded_size == window_size:
        return predict(padded)[unpadded]
    logits = sliding_window_inference(
        padded, window_size, batch_size, lambda windows: predict(windows).float(), _WINDOW_OVERLAP, "gaussian"
    )
    assert isinstance(logits, Tensor)
    return logits[unpadded]


def find_foreground_roi(labels: np.ndarray, window_size: int, min_component_ratio: float) -> Region:
    """Return the rows and columns around all structures, or the whole slice if there are none.

    Args:
        labels: a label map of shape (slice, row, column). Its small components are removed in place.
        window_size: the edge length of the windows that will cover the region, in pixels.
        min_component_ratio: components below this fraction of the largest of their class are ignored.
    """
    remove_small_components(labels, min_component_ratio)
    bounding_box = compute_bounding_box(labels)
    if bounding_box is None:
        return WHOLE_SLICE
    _, rows, columns = bounding_box
    return _expand_interval(rows, labels.shape[1], window_size), _expand_interval(columns, labels.shape[2], window_size)


def is_foreground_enclosed(logits: Tensor, region: Region, slice_shape: tuple[int, ...]) -> bool:
    """Return whether `logits`, which cover `region`, have foreground and none of it is cut off by the region."""
    labels = compute_upsampled_argmax(logits, logits.shape[2:])
    bounding_box = compute_bounding_box(labels.amax(0).cpu().numpy())
    if bounding_box is None:
        return False
    for box, interval, axis_length in zip(bounding_box, region, slice_shape, strict=True):
        is_cut_at_start = box.start == 0 and interval.start > 0
        is_cut_at_stop = interval.start + box.stop == interval.stop < axis_length
        if is_cut_at_start or is_cut_at_stop:
            return False
    return True


def pad_with_background(logits: Tensor, region: Region, slice_shape: tuple[int, ...]) -> Tensor:
    """Return the logits of whole slices that have `logits` in `region` and background elsewhere."""
    padded = logits.new_zeros(*logits.shape[:2], *slice_shape)
    padded[:, 0] = _SATURATED_LOGIT if logits.shape[1] > 1 else -_SATURATED_LOGIT
    padded[..., *region] = logits
    return padded


def _expand_interval(interval: slice, axis_length: int, window_size: int) -> slice:
    length = max(interval.stop - interval.start + 2 * _ROI_MARGIN, round(_MIN_ROI_SCALE * window_size))
    length = min(length + -length % _ROI_STEP, axis_length)
    centered_start = _ROI_STEP * round((interval.start + interval.stop - length) / 2 / _ROI_STEP)
    start = min(max(centered_start, 0), axis_length - length)
    return slice(start, start + length)
