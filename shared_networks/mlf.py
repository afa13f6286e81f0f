"""The multi-level fusion module of FIF-UNet (section 3.4)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shared_networks.blocks import initialize_background_bias, upsample_bilinear


class MLF(nn.Module):
    """Predict logits from every decoder stage, then fuse them within and between classes.

    Args:
        in_channels: number of channels of each stage, finest first.
        out_channels: number of classes, including the background.
        factors: upsampling factor from each stage to the image size.

    Raises:
        ValueError: if `in_channels` and `factors` differ in length.
    """

    def __init__(self, in_channels: Sequence[int], out_channels: int, factors: Sequence[int] = (2, 4, 8, 16)) -> None:
        super().__init__()
        if len(in_channels) != len(factors):
            raise ValueError(f"in_channels and factors must have the same length, got {in_channels} and {factors}.")
        self.factors = list(factors)
        self.heads = nn.ModuleList(nn.Conv2d(channels, out_channels, 1) for channels in in_channels)
        self.intra = nn.Conv2d(len(factors) * out_channels, out_channels, 3, padding=1, groups=out_channels)
        self.norm = nn.BatchNorm2d(out_channels)
        self.inter = nn.Conv2d(out_channels, out_channels, 3, padding=1)
        # Initialize the fusion near the sum of the stages. With random kernels, short runs never predict some classes.
        with torch.no_grad():
            self.intra.weight.mul_(0.1)
            self.intra.weight[:, :, 1, 1] += 1
            self.inter.weight.mul_(0.1)
            self.inter.weight[:, :, 1, 1] += 2 * torch.eye(out_channels)
        # Batch normalization makes a rare class as likely as the background, so the prior goes after it.
        initialize_background_bias(self.inter)

    def forward(self, stages: list[Tensor]) -> list[Tensor]:
        """Fuse the decoder stages.

        Args:
            stages: features of each stage, finest first, of shape (B, in_channels[i], H / factors[i], W / factors[i]).

        Returns:
            The fused logits, followed by each stage's logits Y_i, all of shape (B, out_channels, H, W).
        """
        # Eq. 16. A 1x1 convolution commutes with bilinear upsampling, and is far cheaper before it.
        stage_logits = [upsample_bilinear(head(stages[i]), self.factors[i]) for i, head in enumerate(self.heads)]
        # Eq. 17-18. The stages are interleaved, so that each convolution group receives one class of every stage.
        g = self.intra(torch.stack(stage_logits, 2).flatten(1, 2))
        fused_logits = self.inter(F.relu(self.norm(g), inplace=True))  # Eq. 19
        return [fused_logits] + stage_logits  # noqa: RUF005 (TorchScript does not support unpacking here)
