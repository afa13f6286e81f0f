"""The cascaded conv-SE module of FIF-UNet (section 3.3)."""

import torch
from torch import Tensor, nn

from shared_networks.blocks import ConvBlock, pool_global_average


class CoSE(nn.Module):
    """A convolution block followed by squeeze-and-excitation (SE), both with a residual connection.

    Args:
        in_channels: number of input channels.
        out_channels: number of output channels. Defaults to `in_channels`, as in the paper. If it differs, the first
            residual connection is a 1x1 convolution.
        ratio: channel reduction ratio of SE.
    """

    def __init__(self, in_channels: int, out_channels: int | None = None, ratio: int = 16) -> None:
        super().__init__()
        out_channels = out_channels or in_channels
        squeezed_channels = max(out_channels // ratio, 2)
        self.block = ConvBlock(in_channels, out_channels)
        self.shortcut = nn.Identity() if out_channels == in_channels else nn.Conv2d(in_channels, out_channels, 1)
        self.excite = nn.Sequential(
            nn.Conv2d(out_channels, squeezed_channels, 1, bias=False),
            nn.ReLU(),
            nn.Conv2d(squeezed_channels, out_channels, 1, bias=False),
        )

    def forward(self, z: Tensor) -> Tensor:
        """Map (B, in_channels, H, W) to (B, out_channels, H, W)."""
        z3 = self.block(z) + self.shortcut(z)  # Eq. 12-14
        channel_weights = torch.sigmoid(self.excite(pool_global_average(z3)))
        return z3 * (1 + channel_weights)  # Eq. 15
