"""FIF-UNet, and the plain U-Net on which its paper evaluates the same three modules."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shared_networks.blocks import ConvBlock, ConvBNReLU, check_input_size
from shared_networks.encoders import build_feature_encoder, build_input_adapter
from shared_networks.fif_decoder import Decoder, build_stage_block

_STRIDES = (2, 4, 8, 16, 32)
_FINEST_STAGE_CHANNELS = 48


class FIFUNet(nn.Module):
    """FIF-UNet: a timm encoder, and a decoder with CSI, CoSE and MLF. The defaults give the paper's Small variant.

    Args:
        in_channels: number of image channels.
        out_channels: number of classes, including the background.
        encoder: name of a timm model with features at strides 4, 8, 16 and 32. `"maxvit_rmlp_tiny_rw_256"` gives the
            Tiny variant.
        pretrained: `True` downloads the encoder's ImageNet weights; a path reads them from that file.
        features: number of decoder channels at strides 2, 4, 8, 16 and 32. Defaults to 48, then the encoder's.
        stem_skip: add a skip connection at stride 2, where the paper has none.
        csi: use CSI. This and the next two arguments select the rows of the paper's Table 3.
        cose: use CoSE.
        mlf: use MLF.
        deep_supervision: in training mode with MLF, also return each stage's logits, for `MutationLoss`. With `False`,
            the output is always one tensor, as MONAI's losses expect. The state dict is the same for both values.

    Attributes:
        size_multiple: number that the input's height and width must be divisible by.

    Raises:
        ValueError: if the encoder lacks a required stride, or `features` does not have five elements.
    """

    def __init__(
        self,
        in_channels: int = 1,
        out_channels: int = 9,
        *,
        encoder: str = "maxxvit_rmlp_small_rw_256",
        pretrained: bool | str = False,
        features: Sequence[int] | None = None,
        stem_skip: bool = False,
        csi: bool = True,
        cose: bool = True,
        mlf: bool = True,
        deep_supervision: bool = True,
    ) -> None:
        super().__init__()
        self.deep_supervision = deep_supervision
        self.adapter = build_input_adapter(in_channels)
        self.encoder, channels_by_stride, self.size_multiple = build_feature_encoder(encoder, pretrained)
        encoder_strides = list(channels_by_stride)
        required_strides = list(_STRIDES if stem_skip else _STRIDES[1:])
        if encoder_strides[-len(required_strides) :] != required_strides:
            raise ValueError(
                f"encoder {encoder!r} has features at strides {encoder_strides}, expected {required_strides}."
            )
        features = features or [_FINEST_STAGE_CHANNELS, *(channels_by_stride[stride] for stride in _STRIDES[1:])]
        if len(features) != len(_STRIDES):
            raise ValueError(
                f"features must have one channel count for each of the strides {_STRIDES}, got {features}."
            )

        projection: nn.Module = nn.Identity()
        if channels_by_stride[32] != features[-1]:
            projection = ConvBNReLU(channels_by_stride[32], features[-1], kernel_size=1)
        self.bottleneck = nn.Sequential(projection, build_stage_block(features[-1], features[-1], cose))
        skip_channels = [channels_by_stride[stride] if stride in required_strides else 0 for stride in _STRIDES[:-1]]
        self.decoder = Decoder(skip_channels, features, out_channels, stride=2, csi=csi, cose=cose, mlf=mlf)

    def forward(self, x: Tensor) -> Tensor:
        """Segment images of shape (B, in_channels, H, W).

        Returns:
            Logits of shape (B, out_channels, H, W). In training mode with `mlf` and `deep_supervision`, the list that
            `MutationLoss` takes: the logits, then Y_1 to Y_4, all of that shape.

        Raises:
            ValueError: if H or W is not divisible by `size_multiple`.
        """
        check_input_size(x, self.size_multiple)
        features = self.encoder(self.adapter(x))
        logits = self.decoder(self.bottleneck(features[-1]), features[:-1])
        return _select_output(logits, self.training and self.deep_supervision)


class UNet(nn.Module):
    """A plain U-Net with FIF-UNet's decoder.

    Args:
        in_channels: number of image channels.
        out_channels: number of classes, including the background.
        features: number of channels of each level, finest first.
        csi: use CSI. This and the next two arguments select the rows of the paper's Table 4.
        cose: use CoSE.
        mlf: use MLF.

    Attributes:
        size_multiple: number that the input's height and width must be divisible by.
    """

    def __init__(
        self,
        in_channels: int = 1,
        out_channels: int = 9,
        *,
        features: Sequence[int] = (64, 128, 256, 512, 1024),
        csi: bool = False,
        cose: bool = False,
        mlf: bool = False,
    ) -> None:
        super().__init__()
        self.size_multiple = 2 ** (len(features) - 1)
        channel_pairs = pairwise([in_channels, *features[:-1]])
        self.encoder = nn.ModuleList(ConvBlock(*channel_pair) for channel_pair in channel_pairs)
        self.bottleneck = build_stage_block(features[-2], features[-1], cose)
        self.decoder = Decoder(features[:-1], features, out_channels, stride=1, csi=csi, cose=cose, mlf=mlf)

    def forward(self, x: Tensor) -> Tensor:
        """Segment images of shape (B, in_channels, H, W).

        Returns:
            Logits of shape (B, out_channels, H, W). In training mode with `mlf`, the list that `MutationLoss` takes:
            the logits, then those of each stage.

        Raises:
            ValueError: if H or W is not divisible by `size_multiple`.
        """
        check_input_size(x, self.size_multiple)
        skips: list[Tensor] = []
        for block in self.encoder:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        return _select_output(self.decoder(self.bottleneck(x), skips), self.training)


def _select_output(logits: list[Tensor], include_stages: bool) -> Tensor:
    """Return the list `logits` if it has stage logits to include, and its first element otherwise."""
    # TorchScript allows one return type, so the annotation and the scripted branch are those of eval mode.
    if not torch.jit.is_scripting() and include_stages and len(logits) > 1:
        return logits  # type: ignore[return-value]
    return logits[0]
