"""Adapters that turn timm models into encoders."""

from typing import Any

import timm
from timm.layers import LayerNorm2d
from timm.models.maxxvit import MaxxVit
from torch import Tensor, nn

from shared_networks.blocks import ConvBNReLU


def create_timm_model(name: str, pretrained: bool | str, **options: Any) -> Any:
    """Create a timm model.

    Args:
        name: timm model name.
        pretrained: `False` for random weights, `True` to download the ImageNet weights, or the path of a weights file.
        **options: further arguments of `timm.create_model`.
    """
    config_overlay = {"file": pretrained} if isinstance(pretrained, str) else None
    return timm.create_model(name, pretrained=bool(pretrained), pretrained_cfg_overlay=config_overlay, **options)


def build_input_adapter(in_channels: int) -> nn.Module:
    """Build the module that maps `in_channels` image channels to the three that an ImageNet encoder expects."""
    if in_channels == 3:
        return nn.Identity()
    adapter = ConvBNReLU(in_channels, 3, kernel_size=1)
    # With random initialization, one seed in eight makes all three weights negative, and ReLU zeroes all bright pixels.
    nn.init.constant_(adapter.get_parameter("0.weight"), 1 / in_channels)
    nn.init.ones_(adapter.get_parameter("1.bias"))
    return adapter


class MaxViTFeatures(nn.Module):
    """MaxViT's stem and stages, including the final normalization that timm's `features_only` omits.

    Args:
        model: timm model whose layers are reused.
    """

    def __init__(self, model: MaxxVit) -> None:
        super().__init__()
        self.stem = model.stem
        self.stages = model.stages
        self.norm = model.norm if isinstance(model.norm, LayerNorm2d) else nn.Identity()

    def forward(self, x: Tensor) -> list[Tensor]:
        """Return the feature maps of the stem and of each stage for images of shape (B, 3, H, W)."""
        features = [self.stem(x)]
        for stage in self.stages:
            features.append(stage(features[-1]))
        features[-1] = self.norm(features[-1])
        return features


class ChannelsFirst(nn.Module):
    """Permute the feature maps of an encoder such as Swin from (B, H, W, C) to (B, C, H, W).

    Args:
        model: encoder that returns a list of feature maps.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> list[Tensor]:
        """Return the permuted feature maps for images of shape (B, 3, H, W)."""
        return [features.permute(0, 3, 1, 2) for features in self.model(x)]


def build_feature_encoder(name: str, pretrained: bool | str) -> tuple[nn.Module, dict[int, int], int]:
    """Build an encoder that returns a list of feature maps, finest first.

    Args:
        name: timm model name.
        pretrained: see `create_timm_model`.

    Returns:
        The encoder, the number of channels at each stride, and the number that the input size must be divisible by.
    """
    if name.startswith(("maxvit", "maxxvit")):
        model = create_timm_model(name, pretrained, num_classes=0)
        channels_by_stride = {level["reduction"]: level["num_chs"] for level in model.feature_info}
        return MaxViTFeatures(model), channels_by_stride, model.pretrained_cfg["input_size"][-1]
    model = create_timm_model(name, pretrained, features_only=True)
    channels_by_stride = dict(zip(model.feature_info.reduction(), model.feature_info.channels(), strict=True))
    if getattr(model, "output_fmt", None) == "NHWC":
        model = ChannelsFirst(model)
    return model, channels_by_stride, 32


def build_encoder_stages(name: str, pretrained: bool | str) -> tuple[list[nn.Module], list[int], int]:
    """Split a convolutional timm model into stages, each of which downsamples its input.

    Args:
        name: timm model name.
        pretrained: see `create_timm_model`.

    Returns:
        The stages, the number of output channels of each, and the stride of the first. The others have stride 2.

    Raises:
        ValueError: if the model is not a sequence of layers.
    """
    # By default, `features_only` returns a non-sequential class for these two families.
    needs_flattening = timm.models.is_model_in_modules(name, ["mobilenetv3", "efficientnet"])
    options = {"feature_cfg": {"flatten_sequential": True}} if needs_flattening else {}
    model = create_timm_model(name, pretrained, features_only=True, **options)
    if not isinstance(model, timm.models.FeatureListNet):
        raise ValueError(
            f"encoder {name!r} cannot be split into sequential stages. "
            "Use a ResNet, MobileNet, EfficientNet or ConvNeXt."
        )
    stages: list[nn.Module] = []
    layers: list[nn.Module] = []
    for layer_name, layer in model.items():
        layers.append(layer)
        if layer_name in model.return_layers:
            stages.append(nn.Sequential(*layers))
            layers = []
    return stages, model.feature_info.channels(), model.feature_info.reduction()[0]
