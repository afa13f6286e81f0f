"""Recording which components of a config are custom, as data that is compared and never executed.

A component is described as `{"class": name, "args": {...}}`, and a list of transforms or handlers as a list of
these. A key is custom if its description differs from that of the package's template.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

from bundles.config.template import render_config
from bundles.utils.errors import UserError

type Components = dict[str, Any]

# A model cannot run without the custom components under these keys.
REQUIRED_COMPONENTS = ("network", "preprocessing")

_SINGLE_KEYS = ("loss", "optimizer", "inferer", "train#inferer", "validate#inferer", "validate#key_metric")
_LIST_KEYS = ("postprocessing", "validate#postprocessing", "train#random_transforms", "train#handlers")
_CASE_TRANSFORMS = ("bundles.ResolveCased", "bundles.LoadLabeld", "bundles.ResampleLabeld")
_IGNORED_ARGUMENTS = ("_target_", "_desc_", "_requires_", "_disabled_", "keys", "allow_missing_keys")


def describe_custom_components(config: Mapping[str, Any], section: str = "") -> Components:
    """Return the description of each custom component of `config`, by key.

    Args:
        config: the unevaluated content of a training or inference config.
        section: "train" or "validate" to describe that section's preprocessing instead of the top-level one.
    """
    template = _render_matching_template(config)
    added_keys = {key: value for key, value in config.items() if key not in template}
    actual = _describe_components(config, added_keys, section)
    default = _describe_components(template, {}, section)
    components = {key: value for key, value in actual.items() if value is not None and value != default.get(key)}
    if network_key := find_custom_network_key(config):
        components["network"] = describe_value(config[network_key], added_keys)
    return components


def find_custom_network_key(config: Mapping[str, Any]) -> str | None:
    """Return "network" or "network_def" if that key of `config` defines a custom network, and otherwise None."""
    template = _render_matching_template(config)
    # The customary `"network": "$@network_def.to(@device)"` only forwards what `network_def` defines.
    forwards_definition = "@network_def" in str(config["network"])
    keys = ["network_def"] if forwards_definition else ["network", "network_def"]
    return next((key for key in keys if config[key] != template[key]), None)


def check_components_match(recorded: Components, current: Components, keys: Iterable[str], subject: str) -> None:
    """Raise `UserError` unless `recorded` and `current` agree on `keys`. `subject` names the model or run."""
    for key in keys:
        if recorded.get(key) != current.get(key):
            raise UserError(
                f"{subject} was trained with this {key}: {_format_component(recorded.get(key))}. "
                f"The config has: {_format_component(current.get(key))}. "
                "Give the same overlay as in training, with `--overlay` or in the list of `--config_file`."
            )


def describe_steps(steps: list[Any]) -> list[Any]:
    """Return the description of each enabled member of a list of transforms or handlers."""
    return [describe_value(step) for step in _flatten_steps(steps, {})]


def describe_value(value: Any, added_keys: Mapping[str, Any] = MappingProxyType({})) -> Any:
    """Return a config value as JSON data.

    Args:
        value: an unevaluated config value.
        added_keys: the config keys that an overlay has added. References to these are replaced by their values.
    """
    if isinstance(value, str) and value.startswith("@") and value[1:] in added_keys:
        return describe_value(added_keys[value[1:]], added_keys)
    if isinstance(value, list | tuple):
        return [describe_value(member, added_keys) for member in value]
    if isinstance(value, dict):
        target = str(value.get("_target_", ""))
        names = sorted(name for name in value if name not in _IGNORED_ARGUMENTS)
        return {
            "class": target.rpartition(".")[2] if target.startswith("monai.") else target,
            "args": {str(name): describe_value(value[name], added_keys) for name in names},
        }
    if isinstance(value, str):
        return value.replace("::", "#")
    return value if isinstance(value, int | float | None) else type(value).__name__


def _render_matching_template(config: Mapping[str, Any]) -> dict[str, Any]:
    template = render_config("train.json" if "train" in config else "inference.json", config["modality"])
    if "scoring" in config:
        template |= render_config("evaluate.json", config["modality"])
    return template


def _describe_components(config: Mapping[str, Any], added_keys: Mapping[str, Any], section: str) -> Components:
    components = {key: describe_value(_get_by_path(config, key), added_keys) for key in _SINGLE_KEYS}
    for key in _LIST_KEYS:
        steps = _get_by_path(config, key)
        if steps is not None:
            components[key] = [describe_value(step, added_keys) for step in _flatten_steps(steps, config)]

    # Only the steps that act on the image count, so that all sections and configs describe a model alike.
    path = f"{section}#preprocessing" if section else "preprocessing"
    steps = _flatten_steps(_get_by_path(config, path), config)
    image_steps = (step for step in steps if not _is_label_step(step))
    components["preprocessing"] = [describe_value(step, added_keys) for step in image_steps]
    return components


def _is_label_step(step: Any) -> bool:
    if not isinstance(step, dict):
        return False
    return step.get("keys") in ("label", ["label"]) or step.get("_target_") in _CASE_TRANSFORMS


def _get_by_path(config: Any, path: str) -> Any:
    value = config
    for name in path.replace("::", "#").split("#"):
        if isinstance(value, list) and name.isdigit() and int(name) < len(value):
            value = value[int(name)]
        elif isinstance(value, dict):
            value = value.get(name)
        else:
            return None
    return value


def _flatten_steps(value: Any, config: Mapping[str, Any]) -> Iterator[Any]:
    """Yield the enabled members of a list or a `Compose`, following references and nested lists."""
    if isinstance(value, str) and value.startswith("@"):
        yield from _flatten_steps(_get_by_path(config, value[1:]), config)
    elif isinstance(value, list):
        for member in value:
            yield from _flatten_steps(member, config)
    elif not isinstance(value, dict):
        if value is not None:
            yield value
    elif str(value.get("_target_")).rpartition(".")[2] == "Compose":
        yield from _flatten_steps(value.get("transforms"), config)
    elif str(value.get("_disabled_")).lower() != "true":
        yield value


def _format_component(description: Any) -> str:
    if description is None:
        return "the built-in one"
    if isinstance(description, list):
        return f"[{', '.join(map(_format_component, description))}]"
    if not isinstance(description, dict):
        return json.dumps(description)
    arguments = (
        f"{name}={_format_component(value)}"
        for name, value in description["args"].items()
        if value is not None and not str(value).startswith(("@", "$@"))
    )
    return f"{description['class']}({', '.join(arguments)})"
