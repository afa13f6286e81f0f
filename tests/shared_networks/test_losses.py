"""Tests of the values and gradients of the losses, including the accelerated one."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.losses import DiceCELoss

from benchmarks.reference_networks import compute_bce_dice_loss, compute_dice_ce_loss, compute_mutation_loss
from shared_networks import BCEDiceLoss, MutationLoss
from shared_networks.accelerate import FastMutationLoss, mutation_loss
from tests.utils.network_inputs import create_random_inputs
from tests.utils.networks import assert_same_values_and_gradients


@pytest.fixture
def binary_batch():
    """Logits and a binary target, both of shape (3, 1, 8, 8)."""
    (logits,) = create_random_inputs((3, 1, 8, 8))
    return logits, torch.randint(2, logits.shape).double()


@given(
    batch_size=st.integers(1, 3),
    class_count=st.integers(2, 9),
    stage_count=st.integers(0, 4),
    height=st.integers(1, 20),
    logit_scale=st.sampled_from([0.1, 1, 40, 1000]),
)
@pytest.mark.parametrize("loss_class", [MutationLoss, FastMutationLoss])
def test_mutation_loss_matches_reference(loss_class, batch_size, class_count, stage_count, height, logit_scale):
    inputs = create_random_inputs(*[(batch_size, class_count, height, 7)] * (1 + stage_count))
    target = torch.randint(class_count - 1, (batch_size, height, 7))  # the last class is absent
    expected = compute_mutation_loss([logit_scale * logits for logits in inputs], target)

    with pytest.MonkeyPatch.context() as patch:
        # Small blocks and chunks, so that these inputs need several of both.
        patch.setattr(mutation_loss, "MAX_BLOCK_SIZE", 5)
        patch.setattr(mutation_loss, "CHUNK_ELEMENT_COUNT", 2**stage_count * class_count * 12)
        actual = loss_class()([logit_scale * logits for logits in inputs], target[:, None])
        assert_same_values_and_gradients(actual, expected, inputs)


def test_mutation_loss_of_single_tensor_matches_monai_dice_ce():
    (logits,) = create_random_inputs((2, 4, 8, 8))
    target = torch.randint(4, (2, 1, 8, 8))
    monai_loss = DiceCELoss(
        to_onehot_y=True, softmax=True, squared_pred=True, batch=True, lambda_dice=0.7, lambda_ce=0.3
    )

    assert_same_values_and_gradients(MutationLoss()(logits, target), monai_loss(logits, target), [logits])


def test_mutation_loss_with_whole_subset_has_two_terms():
    logits = create_random_inputs(*[(2, 4, 8, 8)] * 5)
    target = torch.randint(4, (2, 8, 8))
    expected = compute_dice_ce_loss(logits[0], target) + compute_dice_ce_loss(sum(logits[1:]), target)

    assert_same_values_and_gradients(MutationLoss(subsets="whole")(logits, target), expected, logits)


def test_bce_dice_loss_matches_reference(binary_batch):
    logits, target = binary_batch

    assert_same_values_and_gradients(BCEDiceLoss()(logits, target), compute_bce_dice_loss(logits, target), [logits])


def test_bce_dice_loss_pools_batch_as_one_image(binary_batch):
    logits, target = binary_batch
    expected = compute_bce_dice_loss(logits[None], target[None])

    assert_same_values_and_gradients(BCEDiceLoss(batch=True)(logits, target), expected, [logits])


def test_bce_dice_loss_weights_foreground_by_pos_weight(binary_batch):
    logits, target = binary_batch
    foreground_bce = -(target * logits.sigmoid().log()).mean()
    expected = compute_bce_dice_loss(logits, target) + foreground_bce  # lambda_bce * (pos_weight - 1) is 1

    assert_same_values_and_gradients(BCEDiceLoss(pos_weight=3)(logits, target), expected, [logits])
