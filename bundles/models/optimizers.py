"""Building the optimizer and the loss that a recipe names."""

from typing import Any

import torch
from torch import nn

from bundles.models.recipe import Recipe
from shared_networks import BCEDiceLoss, FMUnet
from shared_networks.accelerate import FastMutationLoss


def build_loss(recipe: Recipe) -> nn.Module:
    """Build the loss that `recipe.loss` names."""
    if recipe.loss.startswith("bce_dice"):
        return BCEDiceLoss(batch=recipe.loss == "bce_dice_pooled", pos_weight=recipe.pos_weight)
    return FastMutationLoss(subsets="all" if recipe.loss == "mutation" else "whole")


def build_optimizer(recipe: Recipe, network: nn.Module) -> torch.optim.Optimizer:
    """Build the optimizer that `recipe.optimizer` names, for all parameters of `network`.

    Unless `recipe.encoder_lr_scale` is 1, the encoder's parameters form a second group with a scaled learning rate.
    """
    encoder_parameters = set(_get_encoder(network).parameters()) if recipe.encoder_lr_scale != 1 else set()
    # Both lists keep the order of `network.parameters()`, on which a checkpoint's optimizer state depends.
    base_parameters = [parameter for parameter in network.parameters() if parameter not in encoder_parameters]
    scaled_parameters = [parameter for parameter in network.parameters() if parameter in encoder_parameters]
    parameter_groups: list[dict[str, Any]] = [{"params": base_parameters}]
    if scaled_parameters:
        parameter_groups.append({"params": scaled_parameters, "lr": recipe.learning_rate * recipe.encoder_lr_scale})
    options: dict[str, Any] = {"lr": recipe.learning_rate, "weight_decay": recipe.weight_decay, "fused": True}
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(parameter_groups, momentum=0.9, **options)
    return torch.optim.AdamW(parameter_groups, betas=recipe.betas, **options)


def _get_encoder(network: nn.Module) -> nn.Module:
    """Return the modules that can be pretrained, which exclude FM-Unet's feedback blocks."""
    if isinstance(network, FMUnet):
        return nn.ModuleList(stage.get_submodule("primary") for stage in network.encoder)
    return getattr(network, "encoder", nn.Identity())
