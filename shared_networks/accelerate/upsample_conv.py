"""A 3x3 convolution of a x2 upsampled feature map that mixes the channels before upsampling, for the CPU.

The convolution is a sum of nine shifted 1x1 convolutions, its filter taps. Each tap commutes with bilinear upsampling,
and costs a quarter as much before it. Upsampling, shifting and summing the taps is one sparse matrix product per axis.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor, nn

from shared_networks.accelerate.sparse import SparseMatrix, split_into_cache_chunks


def convolve_upsampled(conv: nn.Module, coarse: Tensor, fine: Tensor | None, align_corners: bool) -> Tensor:
    """Compute `conv(cat([upsample(coarse), fine]))` without storing that input for the backward pass.

    Args:
        conv: 3x3 `nn.Conv2d` with a bias and padding 1.
        coarse: features of shape (B, C, H, W).
        fine: features of shape (B, conv.in_channels - C, 2H, 2W), or None if C is `conv.in_channels`.
        align_corners: argument of the bilinear upsampling.

    Returns:
        A tensor of shape (B, conv.out_channels, 2H, 2W).
    """
    assert isinstance(conv, nn.Conv2d)
    assert conv.bias is not None
    tap_weight, fine_weight = _split_kernel(conv, coarse.shape[1])
    coarse_output = _UpsampleTapsFunction.apply(F.linear(coarse.movedim(1, -1), tap_weight), align_corners)
    bias = conv.bias.to(coarse_output.dtype)
    if fine is None:
        return coarse_output + bias[:, None, None]
    return coarse_output + F.conv2d(fine, fine_weight, bias, padding=1)


def compute_shifted_upsampling(size: int, factor: int, align_corners: bool) -> np.ndarray:
    """Compute the matrices that upsample a 1D signal, zero-pad it, and shift it for each of three filter taps.

    Args:
        size: length of the signal, in pixels.
        factor: upsampling factor.
        align_corners: argument of the linear upsampling.

    Returns:
        A float64 array of shape (3, factor * size, size), indexed by tap, fine position and coarse position.
    """
    identity = torch.eye(size, dtype=torch.float64)[None]
    upsampling = F.interpolate(identity, factor * size, mode="linear", align_corners=align_corners)[0]
    shifted_upsampling = F.pad(upsampling, (1, 1)).unfold(1, factor * size, 1)
    return shifted_upsampling.permute(1, 2, 0).numpy()


class FusedUpsampleConv(nn.Module):
    """Inference-only equivalent of `next_layers(relu(convolve_upsampled(...)))` that splits the kernel only once.

    Args:
        conv: 3x3 convolution with a bias and padding 1. It is modified in place to keep only the channels of `fine`.
        coarse_channels: number of leading input channels of `conv` that belong to `coarse`.
        align_corners: argument of the bilinear upsampling.
        next_layers: module to apply after the ReLU.
    """

    def __init__(self, conv: nn.Conv2d, coarse_channels: int, align_corners: bool, next_layers: nn.Module) -> None:
        super().__init__()
        tap_weight, fine_weight = _split_kernel(conv, coarse_channels)
        self.taps = nn.Linear(coarse_channels, 9 * conv.out_channels, bias=False, device="meta")
        self.taps.weight = nn.Parameter(tap_weight.clone(), requires_grad=False)
        conv.weight = nn.Parameter(fine_weight.clone(), requires_grad=False)
        conv.in_channels -= coarse_channels
        self.fine = conv
        self.align_corners = align_corners
        self.rest = next_layers

    def forward(self, coarse: Tensor, fine: Tensor | None = None) -> Tensor:
        """Map `coarse` of size (H, W) and the optional `fine` of size (2H, 2W) to features of size (2H, 2W)."""
        batch_size, _, height, width = coarse.shape
        if fine is None:
            output = self.fine.get_parameter("bias").repeat(batch_size, 2 * height, 2 * width, 1)
        else:
            output = self.fine(fine).movedim(1, -1)
        horizontal, vertical = _build_tap_matrices(height, width, self.align_corners, coarse.dtype, transposed=False)
        # A generator, so that the taps of one chunk are consumed before those of the next are computed.
        taps_by_image = (taps for chunk in split_into_cache_chunks(coarse) for taps in self.taps(chunk))
        for taps, image_output in zip(taps_by_image, output, strict=True):
            image_output.add_((vertical @ (horizontal @ taps)).view(image_output.shape))
            image_output.relu_()
        return self.rest(output.movedim(-1, 1))


def _split_kernel(conv: nn.Conv2d, coarse_channels: int) -> tuple[Tensor, Tensor]:
    """Return the matrix from a coarse pixel to its taps, ordered (column, row, channel), and the kernel for `fine`."""
    coarse_weight, fine_weight = conv.weight.split([coarse_channels, conv.in_channels - coarse_channels], 1)
    tap_weight = coarse_weight.permute(3, 2, 0, 1).flatten(0, 2).contiguous()
    return tap_weight, fine_weight


class _UpsampleTapsFunction(torch.autograd.Function):
    """Upsample, shift and sum taps of shape (B, H, W, 9C), which gives the convolution of shape (B, C, 2H, 2W)."""

    @staticmethod
    def forward(ctx: Any, taps: Tensor, align_corners: bool) -> Tensor:
        _, height, width, _ = taps.shape
        ctx.taps_shape = taps.shape
        ctx.matrix_arguments = (height, width, align_corners, taps.dtype)
        output = _apply_matrices(_build_tap_matrices(*ctx.matrix_arguments, transposed=False), taps)
        return output.unflatten(1, (2 * height, 2 * width)).movedim(-1, 1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        matrices = _build_tap_matrices(*ctx.matrix_arguments, transposed=True)
        grad_taps = _apply_matrices(matrices, grad_output.movedim(1, -1))
        return grad_taps.view(ctx.taps_shape), None


def _apply_matrices(matrices: list[SparseMatrix], images: Tensor) -> Tensor:
    """Multiply every channels-last image by the first matrix and then by the second, without autocast."""
    first_matrix, second_matrix = matrices
    with torch.autocast("cpu", enabled=False):
        return torch.stack([second_matrix @ (first_matrix @ image) for image in images.detach()])


@lru_cache(32)
def _build_tap_matrices(
    height: int, width: int, align_corners: bool, dtype: torch.dtype, transposed: bool
) -> list[SparseMatrix]:
    """Return the horizontal and the vertical matrix, or with `transposed` their transposes in reverse order."""
    horizontal = _build_axis_matrix(width, height, 1, align_corners)
    vertical = _build_axis_matrix(height, 1, 2 * width, align_corners)
    matrices = [vertical.T, horizontal.T] if transposed else [horizontal, vertical]
    return [SparseMatrix(matrix, dtype) for matrix in matrices]


def _build_axis_matrix(size: int, outer_size: int, inner_size: int, align_corners: bool) -> sparse.csr_array:
    """Return the matrix from indices (outer, coarse position, inner, tap) to (outer, fine position, inner)."""
    shifted_upsampling = compute_shifted_upsampling(size, 2, align_corners)
    tap_matrices = []
    for upsampling, one_hot in zip(shifted_upsampling, np.eye(3), strict=True):
        tap_selector = sparse.kron(sparse.eye_array(inner_size), one_hot[None], "csr")
        tap_matrices.append(sparse.kron(sparse.coo_array(upsampling), tap_selector, "csr"))
    return sparse.kron(sparse.eye_array(outer_size), sum(tap_matrices), "csr")
