"""Pixels with `IGNORE_INDEX` contribute to no loss."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bundles.io.labels import IGNORE_INDEX
from shared_networks import BCEDiceLoss, MutationLoss
from shared_networks.accelerate import FastMutationLoss


def compute_loss_with_gradients(compute_loss, outputs):
    """Return `compute_loss(outputs)`, followed by its gradient with respect to each output."""
    outputs = [logits.clone().requires_grad_() for logits in outputs]
    loss = compute_loss(outputs)
    return [loss, *torch.autograd.grad(loss, outputs)]


@given(st.integers(0, 999), st.sampled_from([1, 400]), st.sampled_from([0.1, 0.9]))
@pytest.mark.parametrize("loss_class", [MutationLoss, FastMutationLoss])
def test_mutation_loss_equals_loss_of_labeled_pixels(loss_class, seed, logit_scale, ignored_fraction):
    torch.manual_seed(seed)
    outputs = list(logit_scale * torch.randn(4, 2, 3, 8, 12, dtype=torch.float64))
    target = torch.randint(3, (2, 8, 12))
    is_labeled = torch.rand(2, 8, 12) > ignored_fraction

    def compute_masked_loss(outputs):
        return loss_class()(outputs, target.where(is_labeled, IGNORE_INDEX))

    def compute_reference_loss(outputs):
        labeled_outputs = [logits.movedim(1, 0)[:, is_labeled][None, :, None] for logits in outputs]
        return MutationLoss()(labeled_outputs, target[is_labeled][None, None])

    torch.testing.assert_close(
        compute_loss_with_gradients(compute_masked_loss, outputs),
        compute_loss_with_gradients(compute_reference_loss, outputs),
    )


@pytest.mark.parametrize("batch", [False, True])
def test_bce_dice_loss_equals_loss_of_labeled_pixels(batch):
    torch.manual_seed(0)
    logits = torch.randn(3, 1, 8, 12)
    target = (torch.rand(3, 1, 8, 12) > 0.6).float()
    masked_target = target.where(torch.arange(12) < 7, IGNORE_INDEX)
    loss = BCEDiceLoss(batch=batch)

    actual = compute_loss_with_gradients(lambda outputs: loss(outputs[0], masked_target), [logits])

    expected = compute_loss_with_gradients(lambda outputs: loss(outputs[0][..., :7], target[..., :7]), [logits])
    torch.testing.assert_close(actual, expected)


def test_presence_loss_skips_sample_whose_lesion_could_be_ignored():
    target = torch.zeros(3, 1, 4, 4)
    target[:2, 0, 0] = IGNORE_INDEX
    target[0, 0, 3] = 1
    outputs = [torch.zeros_like(target), torch.zeros(3, 1, 1, 1)]

    *_, presence_gradient = compute_loss_with_gradients(lambda outputs: BCEDiceLoss()(outputs, target), outputs)

    assert presence_gradient.flatten().sign().tolist() == [-1, 0, 1]


@pytest.mark.parametrize(("loss_class", "channel_count"), [(MutationLoss, 3), (FastMutationLoss, 3), (BCEDiceLoss, 1)])
def test_fully_ignored_batch_has_zero_gradient(loss_class, channel_count):
    torch.manual_seed(0)
    target = torch.full((2, 1, 4, 4), float(IGNORE_INDEX))
    logits = torch.randn(2, channel_count, 4, 4)

    loss, gradient = compute_loss_with_gradients(lambda outputs: loss_class()(outputs[0], target), [logits])

    assert loss == 0
    assert not gradient.any()
