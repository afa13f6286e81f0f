"""Conversion of logits at the network's resolution to a label map at the image's resolution."""

import torch
import torch.nn.functional as F
from torch import Tensor

_BOUNDARY_MARKER = 255  # temporary label of a cell whose corners have different classes
_MAX_DENSE_BINARY_PIXELS = 2**20  # up to this output size, interpolating a single channel everywhere is faster


def compute_upsampled_argmax(logits: Tensor, size: tuple[int, ...]) -> Tensor:
    """Compute the argmax of bilinearly resized logits, without allocating the resized logits.

    A cell is the area between four adjacent coarse pixels. A class that has the largest logit at all four corners has
    it throughout the cell, because interpolation is a convex combination. So only boundary cells are interpolated.

    Args:
        logits: tensor of shape (B, C, H, W). With C = 1, a positive logit means class 1.
        size: height and width of the result, in pixels.

    Returns:
        uint8 class indices of shape (B, *size).
    """
    batch_size, channel_count, height, width = logits.shape
    output_pixel_count = size[0] * size[1]
    is_small_binary = channel_count == 1 and output_pixel_count <= _MAX_DENSE_BINARY_PIXELS
    if is_small_binary or output_pixel_count <= height * width:
        return _compute_argmax(F.interpolate(logits.float(), size, mode="bilinear").movedim(1, -1))

    logits = logits.movedim(1, -1).contiguous()
    top_rows, _, bottom_weights = _compute_interpolation_indices(height, size[0], logits.device)
    left_columns, right_columns, right_weights = _compute_interpolation_indices(width, size[1], logits.device)
    cell_labels = _mark_boundary_cells(_compute_sparse_argmax(logits))
    full_width_labels = cell_labels.gather(2, left_columns.expand(batch_size, height, -1))
    label_map = full_width_labels.index_select(1, top_rows)

    # A segment is one output column of one boundary cell. The horizontal interpolation runs once per segment, and the
    # vertical one once per output pixel.
    image_indices, cell_rows, columns = (full_width_labels == _BOUNDARY_MARKER).nonzero(as_tuple=True)
    segment_indices, rows = _expand_segments(cell_rows, top_rows, height)
    flat_logits = logits.view(-1, channel_count)

    def interpolate_horizontally(coarse_rows: Tensor) -> Tensor:
        """Return the logits in one coarse row per segment, repeated for each output pixel of the segment."""
        row_offsets = (image_indices * height + coarse_rows) * width
        left_logits = flat_logits.index_select(0, row_offsets + left_columns[columns]).float()
        right_logits = flat_logits.index_select(0, row_offsets + right_columns[columns]).float()
        return left_logits.lerp_(right_logits, right_weights[columns, None]).index_select(0, segment_indices)

    top_logits = interpolate_horizontally(cell_rows)
    bottom_logits = interpolate_horizontally((cell_rows + 1).clamp_(max=height - 1))
    boundary_logits = top_logits.lerp_(bottom_logits, bottom_weights[rows, None])
    label_map[image_indices[segment_indices], rows, columns[segment_indices]] = _compute_argmax(boundary_logits)
    return label_map


def _mark_boundary_cells(labels: Tensor) -> Tensor:
    """Return `labels` (B, H, W) with the marker wherever the right, lower or lower-right pixel has another class."""
    padded = F.pad(labels[:, None], (0, 1, 0, 1), mode="replicate")[:, 0]
    is_boundary = (labels != padded[:, 1:, :-1]) | (labels != padded[:, :-1, 1:]) | (labels != padded[:, 1:, 1:])
    return labels.masked_fill(is_boundary, _BOUNDARY_MARKER)


def _expand_segments(cell_rows: Tensor, top_rows: Tensor, coarse_height: int) -> tuple[Tensor, Tensor]:
    """Return the segment index and the output row of every output pixel in the segments of `cell_rows`."""
    cell_heights = torch.bincount(top_rows, minlength=coarse_height)
    segment_lengths = cell_heights[cell_rows]
    segment_indices = torch.repeat_interleave(segment_lengths)
    # The difference between the end of each segment in the output image and its end in the list of pixels.
    row_offsets = cell_heights.cumsum(0)[cell_rows] - segment_lengths.cumsum(0)
    rows = row_offsets[segment_indices] + torch.arange(len(segment_indices), device=segment_indices.device)
    return segment_indices, rows


def _compute_sparse_argmax(logits: Tensor) -> Tensor:
    """Compute `_compute_argmax` for logits (B, H, W, C), faster on a CPU if most pixels are background."""
    if logits.shape[-1] == 1 or not logits.is_cpu:
        return _compute_argmax(logits)
    # A maximum without its index is much faster, and is enough to identify the background.
    planes = logits.movedim(-1, 1).contiguous()
    is_foreground = planes[:, 1:].amax(1) > planes[:, 0]
    foreground_indices = is_foreground.flatten().nonzero()[:, 0]
    labels = torch.zeros(logits.shape[:-1], dtype=torch.uint8)
    labels.view(-1)[foreground_indices] = _compute_argmax(logits.flatten(0, 2).index_select(0, foreground_indices))
    return labels


def _compute_argmax(logits: Tensor) -> Tensor:
    """Return the uint8 class indices of channels-last logits. A single channel is thresholded at 0."""
    if logits.shape[-1] == 1:
        return (logits[..., 0] > 0).to(torch.uint8)
    return logits.max(-1).indices.to(torch.uint8)


def _compute_interpolation_indices(
    coarse_size: int, fine_size: int, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """Return, for each fine pixel of one axis, the preceding and the next coarse index, and the next one's weight."""
    fine_centers = torch.arange(fine_size, device=device) + 0.5
    positions = (fine_centers * (coarse_size / fine_size) - 0.5).clamp(0, coarse_size - 1)
    preceding_indices = positions.long()
    next_indices = (preceding_indices + 1).clamp(max=coarse_size - 1)
    return preceding_indices, next_indices, positions - preceding_indices
