"""An inference-only ConvNeXt block with two matrix products, for the CPU."""

from typing import Any

import torch.nn.functional as F
from timm.layers import LayerNorm, LayerNorm2d, Mlp
from timm.models.convnext import ConvNeXtBlock
from torch import Tensor, nn


def is_fusable_convnext_block(module: nn.Module) -> bool:
    """Return whether `module` is a ConvNeXt block with layer normalization, a plain MLP and a layer scale."""
    block: Any = module
    return (
        type(block) is ConvNeXtBlock
        and type(block.norm) in (LayerNorm, LayerNorm2d)
        and type(block.mlp) is Mlp
        and block.gamma is not None
    )


class FusedConvNeXtBlock(nn.Module):
    """Equivalent of timm's `ConvNeXtBlock` in eval mode, with the layer scale folded into the MLP's weights.

    The MLP is a matrix product on channels-last features, which is faster than a 1x1 convolution, because oneDNN
    reorders a convolution's weights in every call.

    Args:
        block: a block for which `is_fusable_convnext_block` is true. Its layers are reused, and not modified.
    """

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.conv_dw = block.conv_dw
        self.norm = block.norm
        self.activation = block.mlp.act
        self.shortcut = block.shortcut
        expansion, projection = block.mlp.fc1, block.mlp.fc2
        self.expansion = _create_linear(expansion.weight.flatten(1), expansion.bias)
        self.projection = _create_linear(
            block.gamma[:, None] * projection.weight.flatten(1), block.gamma * projection.bias
        )

    def forward(self, x: Tensor) -> Tensor:
        """Compute the block's output for channels-last features of shape (B, C, H, W)."""
        y = self.conv_dw(x).movedim(1, -1)
        y = F.layer_norm(y, self.norm.normalized_shape, self.norm.weight, self.norm.bias, self.norm.eps)
        y = self.projection(self.activation(self.expansion(y)))
        return y.movedim(-1, 1).add_(self.shortcut(x))


def _create_linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    linear.bias = nn.Parameter(bias, requires_grad=False)
    return linear
