"""In-place modifications of a network's submodules."""

from collections.abc import Callable
from typing import Any

from timm.models.maxxvit import Attention2d, AttentionCl
from torch import nn


def replace_modules(network: nn.Module, create_replacement: Callable[[Any], nn.Module]) -> None:
    """Replace every submodule of `network` in place, children before their parent.

    Args:
        network: module whose descendants are replaced. It is not replaced itself.
        create_replacement: returns the replacement for a module, or the module itself to keep it.
    """
    for name, child in network.named_children():
        replace_modules(child, create_replacement)
        setattr(network, name, create_replacement(child))


def disable_fused_attention(network: nn.Module) -> None:
    """Make the MaxViT attention layers in `network` use explicit matrix products.

    On a CPU, these take half the time of PyTorch's fused kernel for MaxViT's small windows.
    """
    for module in network.modules():
        if isinstance(module, Attention2d | AttentionCl):
            setattr(module, "fused_attn", False)  # noqa: B010 (timm marks it final, for TorchScript)
