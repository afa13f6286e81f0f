"""Tests for the argmax of upsampled logits."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import interpolate

from bundles.transforms.upsampling import compute_upsampled_argmax


@given(st.integers(1, 9), st.tuples(*[st.integers(1, 12)] * 2), st.tuples(*[st.integers(1, 40)] * 2))
def test_upsampled_argmax_equals_argmax_of_interpolated_logits(channel_count, input_size, output_size):
    torch.manual_seed(0)
    logits = interpolate(torch.randn(2, channel_count, 3, 3), input_size, mode="bicubic")
    upsampled = interpolate(logits, output_size, mode="bilinear")
    expected = (upsampled[:, 0] > 0).long() if channel_count == 1 else upsampled.argmax(1)

    assert torch.equal(compute_upsampled_argmax(logits, output_size).long(), expected)
