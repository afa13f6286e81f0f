"""Loading a model for the config that is to run it."""

from pathlib import Path

from torch import nn

from bundles.config.context import WorkflowContext
from bundles.config.provenance import REQUIRED_COMPONENTS, check_components_match, describe_custom_components
from bundles.config.template import infer_modality
from bundles.models.ensemble import ModelDirectories, load_models
from bundles.models.factory import build_network
from bundles.models.recipe import Preprocessing, Recipe
from bundles.models.store import Model, has_model, load_model
from bundles.utils.errors import UserError


def load_compatible_model(model_dir: ModelDirectories, context: WorkflowContext, section: str = "") -> Model:
    """Return the model or ensemble in `model_dir`, after checking that the config can run it.

    Args:
        model_dir: a model directory, a cross-validation's directory, or a list of these.
        context: the config's `@context`.
        section: "validate" if that section's preprocessing runs instead of the top-level one.

    Raises:
        UserError: if the config lacks the model's transforms, or a custom network that it was trained with.
    """
    model = load_models(model_dir)
    check_config_modality(model.preprocessing, context.config["modality"])
    recorded = model.metadata.components
    if required_keys := [key for key in REQUIRED_COMPONENTS if key in recorded]:
        current = describe_custom_components(context.config, section)
        check_components_match(recorded, current, required_keys, "The model")
    return model


def check_config_modality(settings: Preprocessing, config_modality: str) -> None:
    """Raise `UserError` unless the transforms of a config with `config_modality` can apply `settings`."""
    required_modality = infer_modality(settings.model_dump())
    if config_modality != required_modality and (config_modality, required_modality) != ("fundus", "photograph"):
        raise UserError(
            f"The recipe's preprocessing needs the transforms for {required_modality!r}, but this bundle's configs "
            f"have those for {config_modality!r} (config key `modality`). Use a bundle for {required_modality!r}."
        )


def load_installed_network(bundle_root: str | Path, recipe: Recipe, class_count: int) -> nn.Module:
    """Return the network of the bundle's model, or the untrained network of `recipe` if the bundle has no model."""
    model_dir = Path(bundle_root) / "models"
    return load_model(model_dir).network if has_model(model_dir) else build_network(recipe, class_count)
