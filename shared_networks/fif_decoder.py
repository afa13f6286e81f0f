"""The decoder of FIF-UNet and of the plain U-Net. CSI, CoSE and MLF can be disabled independently."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shared_networks.blocks import ConvBlock, UpConv, initialize_background_bias, upsample_bilinear
from shared_networks.cose import CoSE
from shared_networks.csi import CSI
from shared_networks.mlf import MLF


def build_stage_block(in_channels: int, out_channels: int, cose: bool) -> nn.Module:
    """Build a `CoSE` module if `cose` is true, and U-Net's `ConvBlock` otherwise."""
    block_class = CoSE if cose else ConvBlock
    return block_class(in_channels, out_channels)


class Concatenate(nn.Module):
    """U-Net's skip connection, used when CSI is disabled."""

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """Concatenate encoder features `x` and decoder features `y` along the channel axis."""
        return torch.cat([x, y], 1)


class LastStageHead(nn.Module):
    """U-Net's 1x1 convolution head, used when MLF is disabled.

    Args:
        in_channels: number of channels of the finest decoder stage.
        out_channels: number of classes, including the background.
        factor: upsampling factor from that stage to the image size.
    """

    def __init__(self, in_channels: int, out_channels: int, factor: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, 1)
        initialize_background_bias(self.conv)
        self.factor = factor

    def forward(self, stages: list[Tensor]) -> list[Tensor]:
        """Return a list with one element: the logits of `stages[0]`, of shape (B, out_channels, H, W)."""
        return [upsample_bilinear(self.conv(stages[0]), self.factor)]


class DecoderStage(nn.Module):
    """One decoder stage: CoSE(CSI(skip, UpConv(coarse))).

    Args:
        coarse_channels: number of channels of the preceding, coarser stage.
        skip_channels: number of channels of the skip connection, or 0 if there is none.
        channels: number of output channels.
        csi: fuse the skip connection by CSI instead of concatenation.
        cose: use CoSE instead of a plain convolution block.
    """

    def __init__(self, coarse_channels: int, skip_channels: int, channels: int, csi: bool, cose: bool) -> None:
        super().__init__()
        self.up = UpConv(coarse_channels, channels)
        self.fuse: nn.Module | None
        if not skip_channels:
            self.fuse = None
        elif csi:
            self.fuse = CSI(channels, skip_channels)
        else:
            self.fuse = Concatenate()
        fused_channels = channels if csi else channels + skip_channels
        self.block = build_stage_block(fused_channels, channels, cose)

    def forward(self, coarse: Tensor, skips: list[Tensor]) -> Tensor:
        """Return features at twice the size of `coarse`. A stage with a skip connection pops it from `skips`."""
        y = self.up(coarse)
        if self.fuse is not None:
            y = self.fuse(skips.pop(), y)
        return self.block(y)


class Decoder(nn.Module):
    """Decode encoder features into logits.

    Args:
        skip_channels: number of channels of the skip connection into each stage, finest first; 0 for none.
        channels: number of channels of each stage, finest first, followed by that of the bottleneck.
        out_channels: number of classes, including the background.
        stride: stride of the finest stage, relative to the image.
        csi: fuse skip connections by CSI instead of concatenation.
        cose: use CoSE instead of plain convolution blocks.
        mlf: predict by MLF instead of from the finest stage alone.
    """

    def __init__(
        self,
        skip_channels: Sequence[int],
        channels: Sequence[int],
        out_channels: int,
        stride: int,
        *,
        csi: bool,
        cose: bool,
        mlf: bool,
    ) -> None:
        super().__init__()
        levels = range(len(skip_channels))
        self.stages = nn.ModuleList(
            DecoderStage(channels[i + 1], skip_channels[i], channels[i], csi, cose) for i in reversed(levels)
        )
        self.head: nn.Module
        if mlf:
            self.head = MLF(channels[:-1], out_channels, [stride * 2**i for i in levels])
        else:
            self.head = LastStageHead(channels[0], out_channels, stride)

    def forward(self, bottleneck: Tensor, skips: list[Tensor]) -> list[Tensor]:
        """Run the stages and the head.

        Args:
            bottleneck: the coarsest features.
            skips: encoder features, finest first. The list is not modified.

        Returns:
            The logits, followed by each stage's logits if MLF is enabled, all of shape (B, out_channels, H, W).
        """
        y = bottleneck
        remaining_skips = list(skips)
        stage_outputs: list[Tensor] = []
        for stage in self.stages:
            y = stage(y, remaining_skips)
            stage_outputs.insert(0, y)
        return self.head(stage_outputs)
