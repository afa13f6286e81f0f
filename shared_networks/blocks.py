"""Building blocks and tensor functions that FIF-UNet and FM-Unet have in common."""

import torch.nn.functional as F
from torch import Tensor, nn

_BACKGROUND_BIAS = 3


class ConvBNReLU(nn.Sequential):
    """Convolution with bias, batch normalization and ReLU. It preserves the spatial size.

    Args:
        in_channels: number of input channels.
        out_channels: number of output channels.
        kernel_size: odd edge length of the kernel, in pixels.
    """

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 3) -> None:
        super().__init__(
            nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
        )


class ConvBlock(nn.Sequential):
    """U-Net's block: 3x3 convolution, batch normalization and ReLU, twice (FIF-UNet, Eq. 12-13).

    Args:
        in_channels: number of input channels.
        out_channels: number of output channels of both convolutions.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(ConvBNReLU(in_channels, out_channels), ConvBNReLU(out_channels, out_channels))


class UpConv(nn.Module):
    """Bilinear x2 upsampling, then a 3x3 convolution, batch normalization and ReLU (FIF-UNet, Figure 1c).

    Args:
        in_channels: number of input channels.
        out_channels: number of output channels.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv = ConvBNReLU(in_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        """Map (B, in_channels, H, W) to (B, out_channels, 2H, 2W)."""
        return self.conv(upsample_bilinear(x, 2))


def initialize_background_bias(head: nn.Conv2d) -> None:
    """Increase the bias of class 0 in place, so that an untrained head predicts mostly background.

    Gradient descent takes thousands of iterations to learn this class prior.

    Args:
        head: convolution that outputs logits. It is unchanged if it has no bias or a single output channel.
    """
    if head.out_channels > 1 and head.bias is not None:
        head.bias.detach()[0] += _BACKGROUND_BIAS


def upsample_bilinear(x: Tensor, factor: int) -> Tensor:
    """Upsample (B, C, H, W) to (B, C, factor * H, factor * W) with `align_corners=False`."""
    if factor == 1:
        return x
    return F.interpolate(x, scale_factor=float(factor), mode="bilinear", align_corners=False)


def pool_global_average(x: Tensor) -> Tensor:
    """Average (B, C, H, W) to (B, C, 1, 1). Unlike that of `adaptive_avg_pool2d`, the gradient is channels-last."""
    return x.permute(0, 2, 3, 1).mean((1, 2))[:, :, None, None]


def check_input_size(x: Tensor, multiple: int) -> None:
    """Check that a network can downsample its input without a remainder.

    Args:
        x: input of shape (B, C, H, W).
        multiple: number that H and W must be divisible by.

    Raises:
        ValueError: if H or W is not divisible by `multiple`. The message gives the size to pad to.
    """
    height, width = x.shape[-2], x.shape[-1]
    if height % multiple != 0 or width % multiple != 0:
        padded_height = height + -height % multiple
        padded_width = width + -width % multiple
        raise ValueError(
            f"The input's height and width must be multiples of {multiple}, got {height}x{width}. "
            f"Pad it to {padded_height}x{padded_width}."
        )
