"""Tests of the multi-level fusion module."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.reference_networks import forward_mlf
from shared_networks import MLF, MutationLoss
from tests.utils.network_inputs import create_random_inputs
from tests.utils.networks import assert_same_values_and_gradients

UNIT_FACTORS = (1, 1, 1, 1)


@pytest.mark.parametrize("training", [True, False])
def test_mlf_matches_reference(training):
    stages = create_random_inputs((2, 3, 16, 16), (2, 4, 8, 8), (2, 5, 4, 4), (2, 6, 2, 2))
    mlf = MLF((3, 4, 5, 6), 3).double().train(training)

    assert_same_values_and_gradients(mlf(stages), forward_mlf(mlf, stages), [*stages, *mlf.parameters()])


@given(class_count=st.integers(2, 14), seed=st.integers(0, 2**31))
def test_untrained_mlf_preserves_consensus_of_noisy_stages(class_count, seed):
    torch.manual_seed(seed)
    mlf = MLF([class_count] * 4, class_count, UNIT_FACTORS)
    mlf.heads = torch.nn.ModuleList([torch.nn.Identity()] * 4)
    labels = torch.randint(class_count, (2, 32, 32))
    labels *= torch.rand(labels.shape) < 0.1
    logits = torch.eye(class_count)[labels].movedim(-1, 1)
    stages = [logits + 0.1 * torch.randn_like(logits) for _ in range(4)]

    is_correct = mlf(stages)[0].argmax(1) == labels

    assert is_correct.float().mean() > 0.99
    assert is_correct[labels > 0].float().mean() > 0.95


def test_mlf_learns_majority_foreground_within_200_iterations():
    torch.manual_seed(0)
    mlf = MLF([2] * 4, 2, UNIT_FACTORS)
    labels = (torch.arange(16) > 2).long().expand(2, 16, 16)
    stages = [torch.eye(2)[labels].movedim(-1, 1)] * 4
    optimizer = torch.optim.AdamW(mlf.parameters(), lr=2e-3)

    for _ in range(200):
        optimizer.zero_grad()
        MutationLoss(subsets="whole")(mlf(stages), labels).backward()
        optimizer.step()

    assert torch.equal(mlf(stages)[0].argmax(1), labels)


def test_mlf_groups_stages_by_class():
    class_index = 2
    stages = create_random_inputs(*[(1, 3, 4, 4)] * 4)
    mlf = MLF((3, 3, 3, 3), 5, UNIT_FACTORS).double()
    intra_outputs = []
    mlf.intra.register_forward_hook(lambda _module, _inputs, output: intra_outputs.append(output))

    mlf(stages)

    head_biases = [head.bias for head in mlf.heads]
    for gradient in torch.autograd.grad(intra_outputs[0][:, class_index].sum(), head_biases):
        assert gradient.nonzero().flatten().tolist() == [class_index]
