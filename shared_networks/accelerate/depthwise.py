"""A faster backward pass for depthwise convolutions on the CPU.

In channels-last bfloat16, oneDNN has no direct kernel for the input gradient of a strided depthwise convolution,
nor for the weight gradient of a 5x5 one. Its fallback takes a quarter of a MobileNet's training step.
"""

from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight


def is_depthwise(module: nn.Module) -> TypeGuard[nn.Conv2d]:
    """Return whether `module` is a depthwise `nn.Conv2d` with a square, odd kernel, zero-padded by half its size."""
    if type(module) is not nn.Conv2d or not 1 < module.groups == module.in_channels == module.out_channels:
        return False
    kernel_size = module.kernel_size[0]
    return (
        kernel_size % 2 == 1
        and module.kernel_size == (kernel_size, kernel_size)
        and module.stride[0] == module.stride[1]
        and module.padding == (kernel_size // 2, kernel_size // 2)
        and module.dilation == (1, 1)
        and module.padding_mode == "zeros"
    )


class DepthwiseConv2d(nn.Conv2d):
    """Replacement for a depthwise convolution that trains faster in bfloat16 on the CPU.

    Args:
        original: convolution for which `is_depthwise` is true. Its parameter objects are reused.
    """

    def __init__(self, original: nn.Conv2d) -> None:
        channels = original.groups
        kernel_size = original.kernel_size[0]
        super().__init__(
            channels, channels, kernel_size, original.stride[0], kernel_size // 2, groups=channels, device="meta"
        )
        self.weight = original.weight
        self.bias = original.bias

    def forward(self, x: Tensor) -> Tensor:
        """Convolve `x` of shape (B, C, H, W)."""
        if not (self.training and x.is_cpu and x.dtype == torch.bfloat16):
            return super().forward(x)
        output = _DepthwiseConvFunction.apply(x, self.weight.bfloat16(), self.stride[0])
        if self.bias is None:
            return output
        return output + self.bias.bfloat16()[:, None, None]


class _DepthwiseConvFunction(torch.autograd.Function):
    """Depthwise convolution without bias, whose backward pass uses only oneDNN's direct kernels."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride = stride
        return F.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        stride = ctx.stride
        padding = weight.shape[-1] // 2
        groups = len(weight)
        # The input gradient is a stride-1 convolution of the zero-dilated output gradient with the flipped kernel.
        dilated_grad_output = grad_output
        if stride > 1:
            dilated_grad_output = torch.zeros_like(x)
            dilated_grad_output[..., ::stride, ::stride] = grad_output
        grad_input = F.conv2d(dilated_grad_output, weight.flip(2, 3), padding=padding, groups=groups)
        if padding > 1:  # for kernels above 3x3, the weight gradient is faster in float32
            x = x.float()
            grad_output = grad_output.float()
        grad_weight = conv2d_weight(x, weight.shape, grad_output, stride, padding, groups=groups)
        return grad_input, grad_weight.to(weight.dtype), None
