"""The optimizer and the loss that a recipe gives, and the adapter for other losses."""

import pytest
import torch
from monai.losses import DiceCELoss

from bundles import UserError, adapt_loss, build_loss, build_optimizer, load_model
from bundles.io.labels import IGNORE_INDEX
from bundles.models.factory import build_network
from bundles.models.recipe import Recipe


def create_recipe(bundle_root, **overrides):
    values = load_model(bundle_root / "models").metadata.recipe.model_dump()
    return Recipe.parse_values(values | overrides, "The options")


def test_optimizer_has_the_betas_of_the_recipe(tiny_bundles):
    recipe = create_recipe(tiny_bundles["acdc"], betas=(0.8, 0.7))
    assert build_optimizer(recipe, build_network(recipe, 4)).defaults["betas"] == (0.8, 0.7)


def test_encoder_lr_scale_applies_only_to_pretrained_modules(tiny_bundles):
    network_args = {"name": "FMUnet", "encoder": "mobilenetv3_small_050", "features": [4] * 5}
    recipe = create_recipe(tiny_bundles["busi"], network=network_args, encoder_lr_scale=0.25, learning_rate=1)
    network = build_network(recipe, 2)

    groups = build_optimizer(recipe, network).param_groups

    learning_rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    stage = network.encoder[1]
    assert learning_rates.keys() == set(network.parameters())
    assert {learning_rates[parameter] for parameter in stage.primary.parameters()} == {0.25}
    assert {learning_rates[parameter] for parameter in stage.feedback.update.parameters()} == {1}
    assert {learning_rates[parameter] for parameter in network.decoder.parameters()} == {1}


def test_binary_loss_has_the_pos_weight_of_the_recipe(tiny_bundles):
    assert build_loss(create_recipe(tiny_bundles["stare"], pos_weight=3)).pos_weight == 3


def test_pos_weight_is_rejected_for_a_multiclass_loss(tiny_bundles):
    with pytest.raises(UserError, match="pos_weight"):
        create_recipe(tiny_bundles["acdc"], pos_weight=3)


def test_adapted_loss_has_no_gradient_at_ignored_pixels():
    torch.manual_seed(0)
    logits = torch.randn(2, 3, 4, 4, requires_grad=True)
    labels = torch.randint(3, (2, 1, 4, 4)).float()
    labels[..., 0] = IGNORE_INDEX
    loss = adapt_loss(DiceCELoss(softmax=True, to_onehot_y=True), sigmoid_output=False)
    loss([logits, logits], labels).backward()
    assert not logits.grad[..., 0].any()
    assert logits.grad[..., 1:].all()
