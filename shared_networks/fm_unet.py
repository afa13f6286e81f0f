"""FM-Unet: a U-Net with one feedback path in its encoder and another in its decoder.

This is a reconstruction; docs/papers.md lists what was inferred. `fm_blocks` defines the levels and the notation.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shared_networks.blocks import ConvBlock, ConvBNReLU, check_input_size, upsample_bilinear
from shared_networks.encoders import build_encoder_stages, build_input_adapter
from shared_networks.fm_blocks import DecoderFeedback, DecoderLevel, EncoderFeedback, EncoderLevel, MergeBlock


class PresenceHead(nn.Module):
    """Image-level classifier with one logit per class, which predicts whether the class is present.

    Args:
        in_channels: number of channels of the coarsest encoder features.
        out_channels: number of logits.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.decide = nn.Conv2d(2 * in_channels, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        """Map (B, in_channels, H, W) to (B, out_channels, 1, 1) through global average and max pooling."""
        pooled = torch.cat([x.mean((2, 3), keepdim=True), x.amax((2, 3), keepdim=True)], 1)
        return self.decide(pooled)


class FMUnet(nn.Module):
    """FM-Unet. The defaults give the paper's size, 48M parameters.

    Args:
        in_channels: number of image channels.
        out_channels: number of logits per pixel; 1 for binary segmentation.
        features: number of channels of each level, finest first. Without `encoder`, the encoder's feedback uses one
            additional level with twice the last number. With `encoder`, there is one element for each of its stages.
        encoder: name of a convolutional timm model to use as the primary encoder path. This is not in the paper.
        pretrained: `True` downloads that encoder's ImageNet weights; a path reads them from that file.
        encoder_feedback: use the encoder's feedback path.
        decoder_feedback: use the decoder's feedback path. Without both paths, the network is a U-Net.
        presence: add a `PresenceHead`, so that the per-pixel logits only have to localize the structure. In eval mode,
            its logit is an upper bound on them. This is not in the paper.
        stem_stride: run all levels at a resolution that is lower by this factor. Each square of `stem_stride` pixels
            is rearranged into channels at the input, and predicted from one feature vector at the output, so thin
            structures keep their resolution. A value of 2 needs a quarter of the operations. This is not in the paper.

    Attributes:
        size_multiple: number that the input's height and width must be divisible by.

    Raises:
        ValueError: if `pretrained` is set without `encoder` or `stem_stride` with it, or if `features` does not match
            the encoder's stages.
    """

    def __init__(
        self,
        in_channels: int = 3,
        out_channels: int = 1,
        *,
        features: Sequence[int] = (32, 64, 128, 256, 512),
        encoder: str | None = None,
        pretrained: bool | str = False,
        encoder_feedback: bool = True,
        decoder_feedback: bool = True,
        presence: bool = False,
        stem_stride: int = 1,
    ) -> None:
        super().__init__()
        if stem_stride < 1 or (encoder and stem_stride > 1):
            raise ValueError(f"stem_stride must be at least 1, and exactly 1 with a timm encoder, got {stem_stride}.")
        self.stem_stride = stem_stride
        if encoder:
            stages, stage_channels, self.stride = _build_timm_stages(encoder, pretrained, in_channels, features)
        elif pretrained:
            raise ValueError(f"pretrained={pretrained!r} requires a timm encoder. Set `encoder` to a timm model name.")
        else:
            stage_channels = [*features, 2 * features[-1]] if encoder_feedback else list(features)
            stages = _build_plain_stages(in_channels * stem_stride**2, stage_channels)
            self.stride = 1
        self.size_multiple = stem_stride * self.stride * 2 ** (len(stages) - 1)
        self.encoder = _build_encoder_levels(stages, stage_channels, features, encoder_feedback, residual=bool(encoder))
        self.decoder = _build_decoder_levels(stage_channels, features, decoder_feedback)
        self.head = nn.Conv2d(features[0], out_channels * stem_stride**2, 1)
        self.presence = PresenceHead(features[-1], out_channels) if presence else None

    def forward(self, x: Tensor) -> Tensor:
        """Segment images of shape (B, in_channels, H, W).

        Returns:
            Logits of shape (B, out_channels, H, W). In training mode with `presence`, the list that `BCEDiceLoss`
            takes: those logits, then the presence logits of shape (B, out_channels, 1, 1).

        Raises:
            ValueError: if H or W is not divisible by `size_multiple`.
        """
        check_input_size(x, self.size_multiple)
        if self.stem_stride > 1:
            x = F.pixel_unshuffle(x, self.stem_stride)
        feedback: Tensor | None = None  # B_i in the encoder, then C_i in the decoder
        skips: list[Tensor] = []
        for level in self.encoder:
            x, feedback = level(x, feedback)
            skips.append(x)
        y = skips.pop()
        for level in self.decoder:
            y, feedback = level(y, feedback, skips)
        logits = upsample_bilinear(self.head(y), self.stride)
        if self.stem_stride > 1:
            logits = F.pixel_shuffle(logits, self.stem_stride)
        if self.presence is None:
            return logits
        # TorchScript allows one return type, so the annotation and the scripted branch are those of eval mode.
        if not torch.jit.is_scripting() and self.training:
            return [logits, self.presence(x)]  # type: ignore[return-value]
        return torch.minimum(logits, self.presence(x))


def _build_plain_stages(in_channels: int, stage_channels: Sequence[int]) -> list[nn.Module]:
    """Build the paper's primary blocks E_i, each but the first with its max pooling."""
    downsampling_stages = (
        nn.Sequential(nn.MaxPool2d(2), ConvBlock(*channel_pair)) for channel_pair in pairwise(stage_channels)
    )
    return [ConvBlock(in_channels, stage_channels[0]), *downsampling_stages]


def _build_timm_stages(
    encoder: str, pretrained: bool | str, in_channels: int, features: Sequence[int]
) -> tuple[list[nn.Module], list[int], int]:
    """Return primary blocks E_i from a timm model, their channel counts, and the stride of the first."""
    stages, stage_channels, stride = build_encoder_stages(encoder, pretrained)
    if len(features) != len(stages):
        raise ValueError(
            f"features must have one channel count for each of the {len(stages)} stages of encoder {encoder!r}, "
            f"got {features}."
        )
    stages[0] = nn.Sequential(build_input_adapter(in_channels), stages[0])
    stages[-1] = nn.Sequential(stages[-1], ConvBNReLU(stage_channels[-1], features[-1], kernel_size=1))
    return stages, [*stage_channels[:-1], features[-1]], stride


def _build_encoder_levels(
    stages: Sequence[nn.Module],
    stage_channels: Sequence[int],
    features: Sequence[int],
    use_feedback: bool,
    residual: bool,
) -> nn.ModuleList:
    """Build the encoder's levels, finest first. Only a level that has a next stage can have feedback."""
    levels = nn.ModuleList()
    for i in range(len(features)):
        feedback = None
        if use_feedback and i + 1 < len(stages):
            feedback = EncoderFeedback(
                next_stage=stages[i + 1],
                channels=stage_channels[i],
                next_channels=stage_channels[i + 1],
                feedback_channels=features[i],
                previous_feedback_channels=features[i - 1] if i > 0 else 0,
                residual=residual,
            )
        levels.append(EncoderLevel(stages[i], feedback))
    return levels


def _build_decoder_levels(stage_channels: Sequence[int], features: Sequence[int], use_feedback: bool) -> nn.ModuleList:
    """Build the decoder's levels, coarsest first. The finest level has no next level, and so no feedback."""
    level_count = len(features) - 1
    primary_blocks = [MergeBlock(features[i + 1], stage_channels[i], features[i]) for i in range(level_count)]
    # The coarsest level takes the last encoder level's B as its C_i+1. That B exists only with the additional stage.
    has_bottleneck_feedback = len(stage_channels) > len(features)
    levels = nn.ModuleList()
    for i in reversed(range(level_count)):
        feedback = None
        if use_feedback and i > 0:
            feedback = DecoderFeedback(
                next_block=primary_blocks[i - 1],
                skip_channels=stage_channels[i],
                level_channels=features[i - 1 : i + 2],
                has_feedback_input=i < level_count - 1 or has_bottleneck_feedback,
            )
        levels.append(DecoderLevel(primary_blocks[i], feedback))
    return levels
