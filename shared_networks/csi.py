"""The channel spatial interaction module of FIF-UNet (section 3.2), which replaces a skip connection.

As in the paper, `x` denotes encoder features and `y` decoder features of the same spatial size.
"""

import torch
from torch import Tensor, nn

from shared_networks.blocks import ConvBNReLU, pool_global_average


class ChannelWeights(nn.Module):
    """Compute one weight in (0, 1) per channel and sample (Eq. 1-2).

    Args:
        in_channels: number of input channels.
        out_channels: number of weights per sample.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.mix = nn.Sequential(nn.Conv2d(in_channels, out_channels, 1), nn.BatchNorm2d(out_channels))

    def forward(self, x: Tensor) -> Tensor:
        """Map (B, in_channels, H, W) to (B, out_channels, 1, 1)."""
        return torch.sigmoid(pool_global_average(self.mix(x)))


class CIU(nn.Module):
    """Channel interaction unit: encoder features `x` and decoder features `y` weight each other's channels.

    Args:
        channels: number of channels of `y` and of both outputs.
        skip_channels: number of channels of `x`. Defaults to `channels`.
    """

    def __init__(self, channels: int, skip_channels: int | None = None) -> None:
        super().__init__()
        skip_channels = skip_channels or channels
        self.weights_x = ChannelWeights(skip_channels, channels)
        self.weights_y = ChannelWeights(channels, channels)
        self.conv_x = ConvBNReLU(skip_channels, channels)
        self.conv_y = ConvBNReLU(channels, channels)

    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the reweighted `x` and `y`, both of shape (B, channels, H, W)."""
        return (
            self.conv_x(x) * (1 + self.weights_y(y)),  # Eq. 3, 4, 7
            self.conv_y(y) * (1 + self.weights_x(x)),  # Eq. 5, 6, 8
        )


class SIU(nn.Module):
    """Spatial interaction unit: one weight per pixel, computed from both inputs, gates their sum.

    Args:
        channels: number of channels of both inputs and of the output.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.squeeze_x = nn.Sequential(nn.Conv2d(channels, 1, 1), nn.BatchNorm2d(1))
        self.squeeze_y = nn.Sequential(nn.Conv2d(channels, 1, 1), nn.BatchNorm2d(1))
        self.mix = nn.Conv2d(2, 1, 1)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """Fuse two tensors of shape (B, channels, H, W) into one of the same shape."""
        q = torch.cat([self.squeeze_x(x), self.squeeze_y(y)], 1)  # Eq. 9
        return (x + y) * torch.sigmoid(self.mix(q))  # Eq. 10-11


class CSI(nn.Module):
    """Channel spatial interaction module: fuses encoder features `x` with decoder features `y` by CIU, then SIU.

    Args:
        channels: number of channels of `y` and of the output.
        skip_channels: number of channels of `x`. Defaults to `channels`.
    """

    def __init__(self, channels: int, skip_channels: int | None = None) -> None:
        super().__init__()
        self.ciu = CIU(channels, skip_channels)
        self.siu = SIU(channels)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """Fuse `x` (B, skip_channels, H, W) and `y` (B, channels, H, W) into a tensor shaped like `y`."""
        x, y = self.ciu(x, y)
        return self.siu(x, y)
