"""MLF for inference on the CPU. It skips the upsampled logits of each stage, which only the loss needs.

Within a class, upsampling and the 3x3 convolution of Eq. 16-18 are linear, and each kernel row is separable. So one
dense matrix per class upsamples and convolves a stage's rows to the full width, once for each kernel row. One sparse
matrix then upsamples all stages to the full height and sums them.
"""

from functools import lru_cache

import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from shared_networks.accelerate.sparse import SparseMatrix
from shared_networks.accelerate.upsample_conv import compute_shifted_upsampling
from shared_networks.mlf import MLF


class FusedMLF(nn.Module):
    """Inference-only replacement for `MLF`.

    Args:
        mlf: module in eval mode. Its `heads` and `inter` layers are reused.
    """

    def __init__(self, mlf: MLF) -> None:
        super().__init__()
        intra = fuse_conv_bn_eval(mlf.intra, mlf.norm)
        self.heads = mlf.heads
        self.factors = tuple(mlf.factors)
        self.inter = mlf.inter
        self.bias = intra.bias
        self.kernels = intra.weight.detach().unbind(1)  # a tuple, so that `Module.to` does not reduce its precision

    def forward(self, stages: list[Tensor]) -> list[Tensor]:
        """Take the input of `MLF.forward`, and return a list that contains only the fused logits."""
        finest_stage = stages[0]
        batch_size = len(finest_stage)
        height, width = (size * self.factors[0] for size in finest_stage.shape[2:])
        class_count = len(self.kernels[0])
        stage_logits = [head(stage).contiguous() for head, stage in zip(self.heads, stages, strict=True)]
        horizontal_matrices = [
            _build_horizontal_matrices(kernel, width, factor, finest_stage.dtype)
            for kernel, factor in zip(self.kernels, self.factors, strict=True)
        ]
        vertical_matrix = _build_vertical_matrix(class_count, height, self.factors, finest_stage.dtype)
        bias = self.get_parameter("bias")[:, None]

        row_buffer = finest_stage.new_empty(vertical_matrix.column_count, width)
        stage_buffers = row_buffer.split([3 * class_count * height // factor for factor in self.factors])
        activations = finest_stage.new_empty(batch_size, height, width, class_count).movedim(3, 1)
        # One image at a time, so that `row_buffer` stays in the CPU cache.
        for image_index, image_activations in enumerate(activations.split(1)):
            for logits, matrices, stage_buffer in zip(stage_logits, horizontal_matrices, stage_buffers, strict=True):
                torch.bmm(logits[image_index], matrices, out=stage_buffer.view(class_count, -1, 3 * width))
            g = (vertical_matrix @ row_buffer).view(class_count, -1).add_(bias)  # Eq. 18, with the norm folded in
            image_activations.copy_(g.relu_().view(image_activations.shape))
        return [self.inter(activations)]  # Eq. 19


@lru_cache(32)
def _build_horizontal_matrices(kernel: Tensor, width: int, factor: int, dtype: torch.dtype) -> Tensor:
    """Return one matrix per class, from the coarse column to indices (kernel row, fine column)."""
    shifted_upsampling = kernel.new_tensor(compute_shifted_upsampling(width // factor, factor, align_corners=False))
    # c: class, r: kernel row, t: kernel column, f: fine column, w: coarse column
    return torch.einsum("crt,tfw->cwrf", kernel, shifted_upsampling).flatten(2).to(dtype).contiguous()


@lru_cache(8)
def _build_vertical_matrix(class_count: int, height: int, factors: tuple[int, ...], dtype: torch.dtype) -> SparseMatrix:
    """Return the matrix from indices (stage, class, coarse row, kernel row) to (class, fine row)."""
    stage_matrices = []
    for factor in factors:
        shifted_upsampling = compute_shifted_upsampling(height // factor, factor, align_corners=False)
        class_matrix = shifted_upsampling.transpose(1, 2, 0).reshape(height, -1)
        stage_matrices.append(sparse.kron(sparse.eye_array(class_count), class_matrix, "csr"))
    return SparseMatrix(sparse.hstack(stage_matrices), dtype)
