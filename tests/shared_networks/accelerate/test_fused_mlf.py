"""Tests of the inference-only MLF."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from shared_networks import MLF, freeze
from shared_networks.accelerate.fused_mlf import FusedMLF


@given(
    batch_size=st.integers(1, 3),
    class_count=st.integers(1, 9),
    height=st.integers(1, 9),
    width=st.integers(1, 9),
    stage_count=st.integers(1, 4),
    stride=st.sampled_from([1, 2]),
)
def test_fused_mlf_matches_fused_logits_of_mlf(batch_size, class_count, height, width, stage_count, stride):
    torch.manual_seed(0)
    mlf = MLF([3] * stage_count, class_count, [stride * 2**level for level in range(stage_count)])
    nn.init.normal_(mlf.intra.weight)
    stages = [torch.randn(batch_size, 3, height * 2**level, width * 2**level) for level in range(stage_count, 0, -1)]
    mlf(stages)  # updates the running statistics, so that batch normalization is not the identity in eval mode

    (fused_mlf,) = freeze(nn.ModuleList([mlf.eval()]))

    assert isinstance(fused_mlf, FusedMLF)
    torch.testing.assert_close(fused_mlf(stages), mlf(stages)[:1], atol=1e-4, rtol=1e-4)
