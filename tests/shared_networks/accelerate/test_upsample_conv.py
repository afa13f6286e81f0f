"""Tests of the convolution that mixes channels before upsampling."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from shared_networks import UpConv, freeze
from shared_networks.accelerate.upsample_conv import FusedUpsampleConv, convolve_upsampled
from shared_networks.fm_blocks import MergeBlock
from tests.utils.network_inputs import create_random_inputs


def assert_fused_block_matches(block, *inputs):
    """Assert that `freeze` replaces `block` with an equivalent `FusedUpsampleConv`."""
    (fused_block,) = freeze(nn.ModuleList([block.eval()]))
    assert isinstance(fused_block, FusedUpsampleConv)
    torch.testing.assert_close(fused_block(*inputs), block(*inputs), atol=1e-5, rtol=1e-5)


@given(
    batch_size=st.integers(1, 3),
    height=st.integers(1, 9),
    width=st.integers(1, 9),
    fine_channels=st.integers(0, 2),
    align_corners=st.booleans(),
)
def test_convolve_upsampled_matches_explicit_upsampling(batch_size, height, width, fine_channels, align_corners):
    coarse, fine = create_random_inputs(
        (batch_size, 3, height, width), (batch_size, fine_channels, 2 * height, 2 * width)
    )
    conv = nn.Conv2d(3 + fine_channels, 4, 3, padding=1).double()
    upsampled = F.interpolate(coarse, scale_factor=2, mode="bilinear", align_corners=align_corners)
    expected = conv(torch.cat([upsampled, fine], 1))

    actual = convolve_upsampled(conv, coarse, fine if fine_channels else None, align_corners)

    torch.testing.assert_close(actual, expected)
    leaves = [coarse, *conv.parameters()]
    if fine_channels:
        leaves.append(fine)
    grad_output = torch.randn_like(actual)
    torch.testing.assert_close(
        torch.autograd.grad(actual, leaves, grad_output), torch.autograd.grad(expected, leaves, grad_output)
    )


@pytest.mark.parametrize(("fine_channels", "out_channels"), [(0, 8), (3, 8), (128, 128)])
def test_fused_upsample_conv_matches_merge_block(fine_channels, out_channels):
    torch.manual_seed(0)
    coarse = torch.randn(2, 6, 3, 5)
    fine = torch.randn(2, fine_channels, 6, 10) if fine_channels else None

    assert_fused_block_matches(MergeBlock(6, fine_channels, out_channels), coarse, fine)


def test_fused_upsample_conv_matches_upconv():
    torch.manual_seed(0)

    assert_fused_block_matches(UpConv(6, 8), torch.randn(2, 6, 3, 5))
