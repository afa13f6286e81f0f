"""The levels and feedback paths of FM-Unet (sections 3.2 and 3.3).

Notation, at level i: D is 2x2 max pooling, U is bilinear x2 upsampling, and brackets concatenate channels. The primary
blocks E_i and P_i output X_i and Y_i. A is the provisional output of the next level's primary block. The feedback paths
carry B_i in the encoder and C_i in the decoder. FX_i and FY_i are the updated outputs.
"""

import copy
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shared_networks.blocks import ConvBlock


def copy_with_shared_weights(block: nn.Module) -> nn.Module:
    """Return a copy of `block` that has the same parameter objects but separate buffers.

    A block that runs twice receives two input distributions. With one set of batch normalization statistics, eval mode
    would use their average, which matches neither.
    """
    return copy.deepcopy(block, memo={id(parameter): parameter for parameter in block.parameters()})


class MergeBlock(nn.Module):
    """Merge features of two adjacent levels: ConvBlock([U(coarse), fine]).

    Args:
        coarse_channels: number of channels of `coarse`, or 0 if that input is None.
        fine_channels: number of channels of `fine`, or 0 if that input is None.
        out_channels: number of output channels.
    """

    def __init__(self, coarse_channels: int, fine_channels: int, out_channels: int) -> None:
        super().__init__()
        self.coarse_channels = coarse_channels
        self.block = ConvBlock(coarse_channels + fine_channels, out_channels)

    def forward(self, coarse: Tensor | None, fine: Tensor | None) -> Tensor:
        """Map `coarse` of size (H / 2, W / 2) and `fine` of size (H, W) to (B, out_channels, H, W)."""
        inputs: list[Tensor] = []
        if coarse is not None:
            inputs.append(F.interpolate(coarse, scale_factor=2.0, mode="bilinear", align_corners=True))
        if fine is not None:
            inputs.append(fine)
        return self.block(torch.cat(inputs, 1))


class EncoderFeedback(nn.Module):
    """Update an encoder level's output X_i with the provisional output A of the next level (section 3.2).

    Args:
        next_stage: the next level's primary block E_i+1, whose weights are reused.
        channels: number of channels of X_i.
        next_channels: number of channels of A.
        feedback_channels: number of channels of B_i.
        previous_feedback_channels: number of channels of B_i-1, or 0 at the first level.
        residual: add the update to X_i and initialize it to zero, which preserves pretrained features.
    """

    def __init__(
        self,
        next_stage: nn.Module,
        channels: int,
        next_channels: int,
        feedback_channels: int,
        previous_feedback_channels: int,
        residual: bool,
    ) -> None:
        super().__init__()
        self.residual = residual
        self.ahead = copy_with_shared_weights(next_stage)
        self.down = nn.MaxPool2d(2)
        self.feedback = MergeBlock(next_channels, previous_feedback_channels, feedback_channels)
        self.update = ConvBlock(feedback_channels + channels, channels)
        if residual:
            self.update[1] = nn.Sequential(nn.Conv2d(channels, channels, 1), nn.BatchNorm2d(channels))
            nn.init.zeros_(self.update.get_parameter("1.1.weight"))

    def forward(self, x: Tensor, b: Tensor | None) -> tuple[Tensor, Tensor]:
        """Map X_i and B_i-1 (None at the first level) to FX_i and B_i."""
        b = self.feedback(self.ahead(x), None if b is None else self.down(b))  # B_i = EF_i([U(A), D(B_i-1)])
        fx = self.update(torch.cat([b, x], 1))  # FX_i = EU_i([B_i, X_i])
        if self.residual:
            fx = x + fx
        return fx, b


class EncoderLevel(nn.Module):
    """One level of the encoder.

    Args:
        primary: the primary block E_i, including its downsampling.
        feedback: the level's feedback path, or None.
    """

    def __init__(self, primary: nn.Module, feedback: EncoderFeedback | None) -> None:
        super().__init__()
        self.primary = primary
        self.feedback = feedback

    def forward(self, x: Tensor, b: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Map FX_i-1 and B_i-1 to FX_i and B_i, or to X_i and None without feedback."""
        x = self.primary(x)  # X_i = E_i(D(FX_i-1))
        if self.feedback is None:
            return x, None
        fx, next_b = self.feedback(x, b)
        return fx, next_b


class DecoderFeedback(nn.Module):
    """Update a decoder level's output Y_i with the provisional output A of the next level (section 3.3).

    Args:
        next_block: the next level's primary block P_i-1, whose weights are reused.
        skip_channels: number of channels of FX_i.
        level_channels: number of channels of the levels i-1, i and i+1.
        has_feedback_input: whether there is a C_i+1.
    """

    def __init__(
        self, next_block: nn.Module, skip_channels: int, level_channels: Sequence[int], has_feedback_input: bool
    ) -> None:
        super().__init__()
        next_channels, channels, previous_channels = level_channels
        self.ahead = copy_with_shared_weights(next_block)
        self.down = nn.MaxPool2d(2)
        self.feedback = MergeBlock(previous_channels if has_feedback_input else 0, next_channels, channels)
        self.update = ConvBlock(2 * channels + skip_channels, channels)

    def forward(self, y: Tensor, c: Tensor | None, skip: Tensor, next_skip: Tensor) -> tuple[Tensor, Tensor]:
        """Map Y_i, C_i+1, FX_i and FX_i-1 to FY_i and C_i."""
        c = self.feedback(c, self.down(self.ahead(y, next_skip)))  # C_i = PF_i([U(C_i+1), D(A)])
        fy = self.update(torch.cat([c, y, skip], 1))  # FY_i = PU_i([C_i, Y_i, FX_i])
        return fy, c


class DecoderLevel(nn.Module):
    """One level of the decoder.

    Args:
        primary: the primary block P_i.
        feedback: the level's feedback path, or None.
    """

    def __init__(self, primary: nn.Module, feedback: DecoderFeedback | None) -> None:
        super().__init__()
        self.primary = primary
        self.feedback = feedback

    def forward(self, y: Tensor, c: Tensor | None, skips: list[Tensor]) -> tuple[Tensor, Tensor | None]:
        """Map FY_i+1 and C_i+1 to FY_i and C_i, or to Y_i and None without feedback. FX_i is popped from `skips`."""
        skip = skips.pop()
        y = self.primary(y, skip)  # Y_i = P_i([U(FY_i+1), FX_i])
        if self.feedback is None:
            return y, None
        fy, next_c = self.feedback(y, c, skip, skips[-1])
        return fy, next_c
