"""Sparse matrix products over the pixels of channels-last feature maps, on the CPU."""

import torch
import torch.nn.functional as F
from scipy.sparse import sparray
from torch import Tensor

_CHUNK_PIXEL_COUNT = 4096


def split_into_cache_chunks(x: Tensor) -> tuple[Tensor, ...]:
    """Split a batch into chunks whose intermediate results stay in the CPU cache until the next operation.

    Args:
        x: feature maps of shape (B, C, H, W).

    Returns:
        Views of shape (chunk size, H, W, C). Every chunk has at least one image.
    """
    images_per_chunk = max(_CHUNK_PIXEL_COUNT // (x.shape[2] * x.shape[3]), 1)
    return x.movedim(1, -1).split(images_per_chunk)


class SparseMatrix:
    """A CSR matrix that multiplies dense tensors with `@`.

    It uses `embedding_bag`, the only sparse product of PyTorch that is fast in bfloat16. That accumulates in float32.

    Args:
        matrix: two-dimensional SciPy sparse array.
        dtype: data type of the tensors that it will multiply.
    """

    def __init__(self, matrix: sparray, dtype: torch.dtype) -> None:
        matrix = matrix.tocsr()
        self.column_count = matrix.shape[1]
        self.column_indices = torch.from_numpy(matrix.indices).int()
        self.row_offsets = torch.from_numpy(matrix.indptr[:-1]).int()
        self.values = torch.from_numpy(matrix.data).to(dtype)

    def __matmul__(self, x: Tensor) -> Tensor:
        """Multiply by `x` reshaped to (column_count, N), and return a tensor of shape (row count, N)."""
        rows = x.reshape(self.column_count, -1)
        return F.embedding_bag(self.column_indices, rows, self.row_offsets, mode="sum", per_sample_weights=self.values)
