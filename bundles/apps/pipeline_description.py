"""Describing the steps around a model's network, as the inference template defines them."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

from monai.bundle import ConfigParser

from bundles.config.template import infer_modality, render_config
from bundles.inferers.slice_inferer import BatchedSliceInferer
from bundles.models.metadata import ModelMetadata

_OMITTED_TARGETS = ("bundles.FormatForMonaiLabeld",)
_OMITTED_ARGUMENTS = ("_target_", "_desc_", "_disabled_", "keys")


def describe_pipeline(metadata: ModelMetadata) -> tuple[list[str], list[str]]:
    """Return the steps before the network and the steps after it, for the model with `metadata`.

    Each step has the form "Class(argument=value, ...): description", with the first line of the class's docstring.
    """
    recipe = metadata.recipe
    settings = recipe.preprocessing
    config = render_config("inference.json", infer_modality(settings.model_dump()))
    parser = ConfigParser(config | {"settings": settings, "recipe": recipe, "classes": metadata.classes})

    steps_before = _describe_transforms(parser, "preprocessing")
    if custom_steps := metadata.components.get("preprocessing"):
        steps_before.append(f"The model was trained with this custom preprocessing instead: {json.dumps(custom_steps)}")
    inferer_settings = {} if settings.size else {"tile_size": settings.tile_size}
    if recipe.coarse_to_fine:
        inferer_settings |= {"coarse_to_fine": True, "sample_size": recipe.sample_size}
    inferer_step = _format_step("bundles.BatchedSliceInferer", BatchedSliceInferer, inferer_settings)
    decision = "Class 1 is where the logit is positive." if recipe.sigmoid_output else "The class is the argmax."
    restore_step, *postprocessing_steps = _describe_transforms(parser, "postprocessing")
    return steps_before, [inferer_step, f"{restore_step} {decision}", *postprocessing_steps]


def _describe_transforms(parser: ConfigParser, stage: str) -> list[str]:
    """Return the description of each enabled transform of the `Compose` under the config key `stage`."""
    steps = []
    for index, config in enumerate(parser[f"{stage}#transforms"]):
        key = f"{stage}#transforms#{index}"
        transform = parser.get_parsed_content(key)
        if transform is None or config["_target_"] in _OMITTED_TARGETS:
            continue
        names = [name for name in config if name not in _OMITTED_ARGUMENTS]
        arguments = {name: parser.get_parsed_content(f"{key}#{name}") for name in names}
        steps.append(_format_step(config["_target_"], type(transform), arguments))
    return steps


def _format_step(target: str, component_class: type, arguments: Mapping[str, Any]) -> str:
    """Format a call of `target` with `arguments`, followed by the first docstring line of `component_class`."""
    summary = (inspect.getdoc(component_class) or "").partition("\n")[0]
    argument_text = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    return f"{target}({argument_text}): {summary}"
