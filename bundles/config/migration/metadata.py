"""Upgrading `model.json` from format 1, which described custom components as text."""

import json
import re
from collections.abc import Mapping
from typing import Any

from bundles.config.migration.configs import merge_component_lists, read_version_2_template
from bundles.config.migration.names import CALIBRATION_KEYS, rename_keys, upgrade_recipe, upgrade_references
from bundles.config.provenance import Components, describe_steps, describe_value
from bundles.config.template import infer_modality, render_config

MODEL_FORMAT_VERSION = 2

# The config path of the list that each key of `parts` described as additions and removals.
_LIST_PATHS = {
    "preprocessing": ("preprocessing", "transforms"),
    "postprocessing": ("postprocessing", "transforms"),
    "validate#postprocessing": ("postprocessing", "transforms"),
    "train#random_transforms": ("train", "random_transforms"),
    "train#handlers": ("train", "handlers"),
}
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|.', re.DOTALL)


def upgrade_metadata(metadata: Any) -> Any:
    """Return the content of a `model.json` in the current format. Any other format than 1 is returned unchanged."""
    if not isinstance(metadata, Mapping) or metadata.get("format_version") != 1:
        return metadata
    upgraded = {**metadata, "format_version": MODEL_FORMAT_VERSION, "recipe": upgrade_recipe(metadata["recipe"])}
    upgraded["calibration"] = rename_keys(metadata.get("calibration"), CALIBRATION_KEYS)
    if calibration := upgraded["calibration"]:
        references = calibration.get("added_references", ())
        calibration["added_references"] = [rename_keys(reference, CALIBRATION_KEYS) for reference in references]
    modality = infer_modality(upgraded["recipe"]["preprocessing"])
    upgraded["components"] = _convert_parts(upgraded.pop("parts", {}), modality)
    return upgraded


def _convert_parts(parts: Mapping[str, str], modality: str) -> Components:
    components: Components = {}
    for key, text in parts.items():
        if key not in _LIST_PATHS:
            components[key] = describe_value(upgrade_references(_parse_value(text)))
            continue
        section, name = _LIST_PATHS[key]
        base = read_version_2_template("train.json")[section][name]
        current = render_config("train.json", modality)[section][name]
        steps = merge_component_lists(base, _apply_changes(base, text), current)
        if steps != current:
            components[key] = describe_steps(steps)
    return components


def _apply_changes(base: list[dict[str, Any]], text: str) -> list[Any]:
    """Return the list `base` after changes such as "Flipd() after bundles.Resampled, no bundles.EvenLightd"."""
    targets = [step["_target_"] for step in base]
    removed_targets = set()
    added_after: dict[str | None, list[Any]] = {target: [] for target in (None, *targets)}
    for change in _split_at_commas(text):
        if change.startswith("no "):
            removed_targets.add(change.removeprefix("no "))
        elif match := re.fullmatch(r"(.*) after ([\w.]+)", change, re.DOTALL):
            added_after[match[2]].append(_parse_value(match[1]))
        else:  # only preprocessing recorded positions
            is_last = targets and "bundles.LoadScand" not in targets
            added_after[targets[-1] if is_last else None].append(_parse_value(change))
    steps = added_after[None]
    for target, step in zip(targets, base, strict=True):
        if target not in removed_targets:
            steps.append(step)
        steps += added_after[target]
    return steps


def _parse_value(text: str) -> Any:
    """Return the config value that text such as "DiceLoss(softmax=true)" describes."""
    if text.startswith("["):
        return [_parse_value(member) for member in _split_at_commas(text[1:-1])]
    if match := re.fullmatch(r"([\w.]*)\((.*)\)", text, re.DOTALL):
        arguments = (argument.partition("=") for argument in _split_at_commas(match[2]))
        return {"_target_": match[1]} | {name: _parse_value(value) for name, _, value in arguments}
    return json.loads(text)


def _split_at_commas(text: str) -> list[str]:
    """Split `text` at the commas that are outside brackets and strings."""
    members = [""]
    nesting = 0
    for token in _TOKEN.findall(text):
        nesting += (token in "([") - (token in ")]")
        if token == "," and nesting == 0:
            members.append("")
        else:
            members[-1] += token
    return [member.strip() for member in members if member]
