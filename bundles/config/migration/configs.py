"""Upgrading the configs of a bundle directory, with the changes that its user has made.

This is a three-way merge: what equals the template of config version 2 is replaced by the current template, and
everything else is kept, with current names.
"""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bundles.config.migration.names import ARGUMENTS, EXPORTS, upgrade_recipe, upgrade_references
from bundles.config.template import CONFIG_NAMES, TEMPLATE_DIR, format_config, infer_modality, render_config
from bundles.utils.errors import wrap_read_errors
from bundles.utils.files import exists, read_json, write_bytes, write_text

CONFIG_VERSION = 3

# Where the previous configs are kept, by their version.
_BACKUP_DIRS = {1: "before-0.3.0", 2: "before-0.4.0"}
_RENAMED_KEYS = {"job": "saver", "validate#dataloader#progress": "validate#dataloader#show_progress"}
_REPLACED_MONAI_TRANSFORMS = {"NormalizeIntensityd": ("NormalizeChannelsd",)}
# The keys of config version 1 whose structure version 2 replaced. The others are options.
_VERSION_1_STRUCTURE = frozenset(
    {"experiment", "recipe", "cases", "model", "network_def", "network", "inferer", "job", "preprocessing", "run"}
    | {"dataset", "dataloader", "postprocessing", "handlers", "evaluator", "train", "validate", "loss", "optimizer"}
)
_VERSION_1_LISTS = (
    ("preprocessing", "transforms"),
    ("handlers",),
    ("train", "preprocessing", "transforms"),
    ("train", "handlers"),
    ("validate", "preprocessing", "transforms"),
    ("validate", "handlers"),
)


def get_config_version(bundle_root: Path) -> int:
    """Return the version of a bundle's configs."""
    return int(_read_config(bundle_root / "configs" / "train.json").get("config_version", 1))


def read_upgraded_config(bundle_root: Path, name: str) -> dict[str, Any]:
    """Return the config file `name` of a bundle in the current version, without writing anything."""
    config_dir = bundle_root / "configs"
    version = get_config_version(bundle_root)
    if version >= CONFIG_VERSION:
        return _read_config(config_dir / name)
    base = read_version_2_template(name)
    # An interrupted upgrade may have replaced the file already.
    paths = (config_dir / _BACKUP_DIRS[version] / name, config_dir / name)
    config = next((_read_config(path) for path in paths if exists(path)), base)
    if version == 1:
        config = _convert_to_version_2(config, base)
    upgraded = _merge_values(base, config, render_config(name, _infer_bundle_modality(bundle_root)))
    if "presets" in upgraded:
        upgraded["presets"] = {preset: upgrade_recipe(recipe) for preset, recipe in config["presets"].items()}
    return upgraded


def upgrade_bundle(bundle_root: Path) -> str | None:
    """Upgrade a bundle's configs in place, and keep a copy of the previous ones.

    Returns:
        A message for the user, or None if the configs were current.
    """
    version = get_config_version(bundle_root)
    if version >= CONFIG_VERSION:
        return None
    config_dir = bundle_root / "configs"
    backup_dir = config_dir / _BACKUP_DIRS[version]
    upgraded = {name: read_upgraded_config(bundle_root, name) for name in CONFIG_NAMES}
    for name in CONFIG_NAMES:
        if exists(config_dir / name) and not exists(backup_dir / name):
            write_bytes(backup_dir / name, (config_dir / name).read_bytes())
    for name, config in upgraded.items():
        write_text(config_dir / name, format_config(config))
    return (
        f"Upgraded the configs of {bundle_root}, with their options, presets and added components. "
        f"The previous configs are in {backup_dir}."
    )


def read_version_2_template(name: str) -> dict[str, Any]:
    """Return the config file `name` as all bundles of config version 2 had it, without the keys of their tasks."""
    return dict(read_json(TEMPLATE_DIR / "version2" / name))


def merge_component_lists(base: Sequence[Any], edited: Sequence[Any], current: Sequence[Any]) -> list[Any]:
    """Return the list `edited`, in which each built-in component of `base` is replaced by its successors in `current`.

    Args:
        base: a list of transforms or handlers in the template of config version 2.
        edited: the user's version of that list.
        current: the same list in the current template.
    """
    all_successors = [successor for member in base for successor in _find_successors(member, current)]
    merged = [member for member in current if member not in all_successors]  # introduced by the current version
    for member in edited:
        is_built_in = member in base or _get_target(member).startswith("bundles.")
        original = next((other for other in base if is_built_in and _get_target(other) == _get_target(member)), None)
        if original is None:
            merged.append(upgrade_references(member))
        else:
            merged += (_merge_values(original, member, successor) for successor in _find_successors(original, current))
    return merged


def _merge_values(base: Any, edited: Any, current: Any) -> Any:
    if edited == base:
        return current
    if all(isinstance(value, list) for value in (base, edited, current)) and any(map(_get_target, base)):
        return merge_component_lists(base, edited, current)
    if all(isinstance(value, dict) for value in (base, edited, current)) and _get_target(base) == _get_target(edited):
        return _merge_dictionaries(base, edited, current)
    return upgrade_references(edited)


def _merge_dictionaries(base: dict[str, Any], edited: dict[str, Any], current: dict[str, Any]) -> dict[str, Any]:
    renames = ARGUMENTS.get(_get_target(base).removeprefix("bundles."), {}) if _get_target(base) else _RENAMED_KEYS
    merged = dict(current)
    for key, value in edited.items():
        new_key = renames.get(key, key)
        if key not in base:
            merged[new_key] = upgrade_references(value)
        elif new_key in current:
            merged[new_key] = _merge_values(base[key], value, current[new_key])
    return merged


def _get_target(component: Any) -> str:
    """Return a component's class name, the reference itself for a reference, and "" for any other value."""
    if isinstance(component, dict):
        return str(component.get("_target_", ""))
    return component if isinstance(component, str) and component.startswith("@") else ""


def _find_successors(component: Any, current: Sequence[Any]) -> list[Any]:
    target = _get_target(component)
    names = (EXPORTS | _REPLACED_MONAI_TRANSFORMS).get(target.removeprefix("bundles."), ())
    targets = {upgrade_references(target), *(f"bundles.{name}" for name in names)}
    return [member for member in current if _get_target(member) in targets]


def _convert_to_version_2(config: Mapping[str, Any], template: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `template` with the options and the added components of a config of version 1."""
    options = {key: value for key, value in config.items() if key.partition("#")[0] not in _VERSION_1_STRUCTURE}
    if options.get("install") is True:  # the default of that version, which installed any model
        options["install"] = None
    options |= {key: config[key] for key in ("loss", "optimizer") if isinstance(config.get(key), dict)}
    converted: dict[str, Any] = copy.deepcopy(dict(template)) | options
    for path in _VERSION_1_LISTS:
        added = [
            member
            for member in _get_list(config, path)
            if isinstance(member, dict) and not _get_target(member).startswith("bundles.")
        ]
        _get_list(converted, path).extend(added)
    return converted


def _get_list(config: Any, path: Sequence[str]) -> list[Any]:
    for key in path:
        config = config.get(key) if isinstance(config, Mapping) else None
    return config if isinstance(config, list) else []


def _infer_bundle_modality(bundle_root: Path) -> str:
    """Return the modality of the installed model, or of the first preset if there is no model."""
    model_path = bundle_root / "models" / "model.json"
    if exists(model_path):
        recipe = _read_config(model_path)["recipe"]
    else:
        recipe = next(iter(_read_config(bundle_root / "configs" / "train.json")["presets"].values()))
    return infer_modality(upgrade_recipe(recipe)["preprocessing"])


def _read_config(path: Path) -> dict[str, Any]:
    with wrap_read_errors(path, "a config"):
        return dict(read_json(path))
