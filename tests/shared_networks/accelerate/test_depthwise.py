"""Tests of the depthwise convolution with a custom backward pass."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from shared_networks.accelerate.depthwise import DepthwiseConv2d, is_depthwise


@given(kernel_size=st.sampled_from([3, 5, 7]), stride=st.integers(1, 2), height=st.integers(5, 12), bias=st.booleans())
def test_depthwise_conv_gradients_match_float32_conv(kernel_size, stride, height, bias):
    torch.manual_seed(0)
    conv = torch.nn.Conv2d(8, 8, kernel_size, stride, kernel_size // 2, groups=8, bias=bias)
    assert is_depthwise(conv)
    x = torch.randn(2, 8, height, 9).bfloat16().requires_grad_()
    leaves = [x, *conv.parameters()]
    reference_output = conv(x.float())
    grad_output = torch.randn_like(reference_output).bfloat16()
    expected = torch.autograd.grad(reference_output, leaves, grad_output.float())

    actual = torch.autograd.grad(DepthwiseConv2d(conv)(x), leaves, grad_output)

    torch.testing.assert_close(actual, expected, atol=0.03, rtol=0.03)
