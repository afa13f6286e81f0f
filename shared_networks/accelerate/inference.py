"""Mathematically equivalent rewrites that make a trained network faster at inference."""

import copy
from itertools import pairwise
from typing import Any

import torch
from timm.layers import BatchNormAct2d, RelPosBias, RelPosMlp
from timm.models.maxxvit import ConvNeXtBlock, PartitionAttentionCl
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from shared_networks.accelerate.depthwise import DepthwiseConv2d
from shared_networks.accelerate.fused_convnext import FusedConvNeXtBlock, is_fusable_convnext_block
from shared_networks.accelerate.fused_mlf import FusedMLF
from shared_networks.accelerate.module_utils import disable_fused_attention, replace_modules
from shared_networks.accelerate.upsample_conv import FusedUpsampleConv
from shared_networks.blocks import UpConv, pool_global_average
from shared_networks.csi import ChannelWeights
from shared_networks.fm_blocks import MergeBlock
from shared_networks.mlf import MLF

# In the classes of these Python modules, as in a Sequential, a batch norm that is declared directly after a convolution
# is the only consumer of its output.
_FOLDABLE_TIMM_MODULES = {
    "timm.layers.conv_bn_act",
    "timm.models._efficientnet_blocks",
    "timm.models.efficientnet",
    "timm.models.maxxvit",
    "timm.models.mobilenetv3",
    "timm.models.resnet",
}
# Exact types only: another subclass may transform its weight on every call, as weight standardization does.
_FOLDABLE_CONV_TYPES = (nn.Conv2d, DepthwiseConv2d)
# For each MaxViT block type: the name of each LayerScale, and the name of the layer whose output it multiplies.
_LAYER_SCALES: dict[type, dict[str, str]] = {
    ConvNeXtBlock: {"ls": "mlp.fc2"},
    PartitionAttentionCl: {"ls1": "attn.proj", "ls2": "mlp.fc2"},
}


def freeze(network: nn.Module, dtype: torch.dtype = torch.float32) -> nn.Module:
    """Return a copy of `network` that computes its eval-mode function with fewer operations.

    Batch norms and layer scales are folded into weights, and the position bias of attention is precomputed. On a CPU,
    convolutions that follow upsampling mix their channels before it.

    Args:
        network: network to copy. It is not modified.
        dtype: data type of the copy's parameters, inputs and outputs.

    Returns:
        A channels-last copy in eval mode, only for inference on the same device. Its state dict has other keys.
    """
    # The rewrites replace parameters and never modify one, so the copy can use the original's storage.
    parameter_views = {
        id(parameter): nn.Parameter(parameter.detach(), requires_grad=False) for parameter in network.parameters()
    }
    frozen_network = copy.deepcopy(network, memo=parameter_views).eval()
    with torch.no_grad():
        for module in list(frozen_network.modules()):
            _fold_batch_norms(module)
            _fold_layer_scales(module)
        replace_modules(frozen_network, _create_generic_replacement)
        if next(network.parameters()).is_cpu:
            replace_modules(frozen_network, _create_cpu_replacement)
            disable_fused_attention(frozen_network)
    _convert_parameters(frozen_network, dtype)
    return frozen_network


def _create_generic_replacement(module: nn.Module) -> nn.Module:
    """Return an equivalent of `module` that is faster on every device, or `module` if there is none."""
    if isinstance(module, ChannelWeights):
        return _PooledChannelWeights(module.mix)
    if isinstance(module, RelPosMlp | RelPosBias):
        return _PrecomputedPositionBias(module.get_bias())
    return module


def _create_cpu_replacement(module: nn.Module) -> nn.Module:
    """Return an equivalent of `module`, whose batch norms are folded, that is faster on a CPU, or `module`."""
    conv: Any
    if isinstance(module, MergeBlock) and module.coarse_channels:
        conv = module.block.get_submodule("0.0")
        return FusedUpsampleConv(conv, module.coarse_channels, align_corners=True, next_layers=module.block[1])
    if isinstance(module, UpConv):
        conv = module.conv[0]
        return FusedUpsampleConv(conv, conv.in_channels, align_corners=False, next_layers=nn.Identity())
    if isinstance(module, MLF):
        return FusedMLF(module)
    if is_fusable_convnext_block(module):
        return FusedConvNeXtBlock(module)
    return module


def _convert_parameters(network: nn.Module, dtype: torch.dtype) -> None:
    """Convert `network` to channels-last `dtype` in place, without reducing the first depthwise layer's precision."""
    convs = (module for module in network.modules() if isinstance(module, nn.Conv2d))
    # In a MobileNet, this layer's rounding error has the largest effect on the output.
    depthwise_conv = next((conv for conv in convs if 1 < conv.groups == conv.in_channels), None)
    original_conv = copy.deepcopy(depthwise_conv)
    network.to(dtype=dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if depthwise_conv and original_conv and dtype.itemsize < original_conv.weight.dtype.itemsize:
        depthwise_conv.weight = original_conv.weight
        depthwise_conv.bias = original_conv.bias
        depthwise_conv.register_forward_pre_hook(lambda conv, inputs: inputs[0].to(conv.weight.dtype))
        depthwise_conv.register_forward_hook(lambda _conv, _inputs, output: output.to(dtype))


def _fold_batch_norms(module: nn.Module) -> None:
    """Fold every batch norm among the children of `module` into the convolution that directly precedes it."""
    if not isinstance(module, nn.Sequential) and type(module).__module__ not in _FOLDABLE_TIMM_MODULES:
        return
    conv: Any
    for (conv_name, conv), (norm_name, norm) in pairwise(list(module.named_children())):
        if type(conv) not in _FOLDABLE_CONV_TYPES or not isinstance(norm, nn.BatchNorm2d):
            continue
        assert norm.running_mean is not None
        assert norm.running_var is not None
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        setattr(module, norm_name, nn.Identity())
        if isinstance(norm, BatchNormAct2d):
            setattr(module, conv_name, nn.Sequential(conv, norm.act))


def _fold_layer_scales(module: nn.Module) -> None:
    """Multiply every LayerScale of a MaxViT block into the weight and bias of the layer that precedes it."""
    for scale_name, layer_name in _LAYER_SCALES.get(type(module), {}).items():
        gamma = getattr(module.get_submodule(scale_name), "gamma", None)
        if gamma is None:
            continue
        layer = module.get_submodule(layer_name)
        for name, parameter in layer.named_parameters():
            broadcast_shape = (-1,) + (1,) * (parameter.ndim - 1)
            setattr(layer, name, nn.Parameter(parameter * gamma.view(broadcast_shape), requires_grad=False))
        setattr(module, scale_name, nn.Identity())


class _PooledChannelWeights(nn.Module):
    """Replacement for `ChannelWeights` that pools first: in eval mode `mix` is affine, and commutes with the mean."""

    def __init__(self, mix: nn.Module) -> None:
        super().__init__()
        self.mix = mix

    def forward(self, x: Tensor) -> Tensor:
        return torch.sigmoid(self.mix(pool_global_average(x)))


class _PrecomputedPositionBias(nn.Module):
    """Replacement for timm's relative position modules, with the same interface and a constant bias."""

    bias: Tensor

    def __init__(self, bias: Tensor) -> None:
        super().__init__()
        self.register_buffer("bias", bias[0].contiguous())  # `Module.to` would make a 4D buffer channels-last

    def get_bias(self) -> Tensor:
        return self.bias[None]

    def forward(self, attention: Tensor, shared_rel_pos: Tensor | None = None) -> Tensor:
        return attention.add_(self.bias)
