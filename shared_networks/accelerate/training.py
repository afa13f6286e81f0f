"""Replacement modules that train faster on the CPU.

A replacement subclasses the original's class and reuses its layers under the same names. It calls `nn.Module.__init__`
directly, because the original's constructor would create new layers.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shared_networks.accelerate.depthwise import DepthwiseConv2d, is_depthwise
from shared_networks.accelerate.module_utils import disable_fused_attention, replace_modules
from shared_networks.accelerate.upsample_conv import convolve_upsampled
from shared_networks.blocks import UpConv, upsample_bilinear
from shared_networks.fm_blocks import MergeBlock
from shared_networks.mlf import MLF


def accelerate_training(network: nn.Module) -> nn.Module:
    """Modify `network` in place to train faster on its current device.

    Args:
        network: any network. Its parameter objects and state-dict keys do not change.

    Returns:
        `network`, in channels-last memory format.
    """
    network.to(memory_format=torch.channels_last)
    if next(network.parameters()).is_cpu:
        disable_fused_attention(network)
        replace_modules(network, _create_replacement)
    return network


def _create_replacement(module: nn.Module) -> nn.Module:
    """Return the faster equivalent of `module` in the same mode, or `module` if there is none."""
    if is_depthwise(module):
        return DepthwiseConv2d(module).train(module.training)
    replacement_class = {UpConv: FastUpConv, MergeBlock: FastMergeBlock, MLF: FastMLF}.get(type(module))
    if replacement_class is None:
        return module
    return replacement_class(module).train(module.training)


class FastUpConv(UpConv):
    """`UpConv` computed by `convolve_upsampled`.

    Args:
        original: module whose layers are reused.
    """

    def __init__(self, original: UpConv) -> None:
        nn.Module.__init__(self)
        self.conv = original.conv

    def forward(self, x: Tensor) -> Tensor:
        """Compute the result of `UpConv.forward`."""
        conv, norm, relu = self.conv
        return relu(norm(convolve_upsampled(conv, x, None, align_corners=False)))


class FastMergeBlock(MergeBlock):
    """`MergeBlock` whose first convolution is computed by `convolve_upsampled`.

    Args:
        original: module whose layers are reused.
    """

    def __init__(self, original: MergeBlock) -> None:
        nn.Module.__init__(self)
        self.block = original.block
        self.coarse_channels = original.coarse_channels

    def forward(self, coarse: Tensor | None, fine: Tensor | None) -> Tensor:
        """Compute the result of `MergeBlock.forward`."""
        if coarse is None:
            return self.block(fine)
        first_layers, second_layers = self.block
        conv, norm, relu = first_layers.children()
        return second_layers(relu(norm(convolve_upsampled(conv, coarse, fine, align_corners=True))))


class FastMLF(MLF):
    """`MLF` with one dense convolution per stage, whose kernel is diagonal in the classes.

    That is faster than interleaving the stages for a grouped convolution with few channels per group.

    Args:
        original: module whose layers are reused.
    """

    def __init__(self, original: MLF) -> None:
        nn.Module.__init__(self)
        self.factors = original.factors
        self.heads = original.heads
        self.intra = original.intra
        self.norm = original.norm
        self.inter = original.inter

    def forward(self, stages: list[Tensor]) -> list[Tensor]:
        """Compute the result of `MLF.forward`."""
        stage_logits = [
            upsample_bilinear(head(stage), factor)  # Eq. 16
            for head, stage, factor in zip(self.heads, stages, self.factors, strict=True)
        ]
        kernels = torch.diag_embed(self.intra.weight.movedim(0, -1), dim1=1, dim2=2)  # (stage, class, class, 3, 3)
        g = F.conv2d(stage_logits[0], kernels[0], self.intra.bias, padding=1)  # Eq. 17-18
        for logits, kernel in zip(stage_logits[1:], kernels[1:], strict=True):
            g += F.conv2d(logits, kernel, padding=1)
        return [self.inter(F.relu(self.norm(g), inplace=True)), *stage_logits]  # Eq. 19
