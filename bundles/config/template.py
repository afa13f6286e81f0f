"""Generating a bundle's configs from the templates in this package.

Each bundle holds complete copies, because MONAI Label reads a single file and macros across files resolve against
the working directory. `python -m bundles.config.template` regenerates the configs of the five shipped bundles.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bundles.config.catalog import BUNDLE_NAMES, BUNDLES_DIR
from bundles.utils.files import read_json, write_text

TEMPLATE_DIR = Path(__file__).with_name("templates")
# train.json is last, because its `config_version` tells whether an upgrade is complete.
CONFIG_NAMES = ("inference.json", "evaluate.json", "multi_gpu_train.json", "train.json")
# The keys of train.json that define a bundle's task. All other keys come from the template.
TASK_KEYS = ("modality", "layout", "duplicates", "label_codes", "presets")

_LINE_LENGTH = 120


def render_config(name: str, modality: str) -> dict[str, Any]:
    """Return the template of a config file with the transforms of `modality`.

    Args:
        name: one of `CONFIG_NAMES`.
        modality: "ct", "mri", "photograph" (any 2D image that is resized whole) or "fundus".
    """
    config = read_json(TEMPLATE_DIR / name)
    if "modality" in config:
        config["modality"] = modality
        for stage, transforms in read_json(TEMPLATE_DIR / "transforms" / f"{modality}.json").items():
            config[stage]["transforms"] += transforms
        config["postprocessing"]["transforms"].append({"_target_": "bundles.FormatForMonaiLabeld", "keys": "pred"})
    return config


def infer_modality(preprocessing: Mapping[str, Any]) -> str:
    """Return the `modality` whose transforms apply a recipe's `preprocessing` settings."""
    if preprocessing["modality"] != "picture":
        return str(preprocessing["modality"])
    is_fundus = preprocessing.get("fundus_diameter") or preprocessing.get("illumination_correction")
    return "fundus" if is_fundus else "photograph"


def render_bundle_configs(bundle_root: Path) -> dict[Path, str]:
    """Return the generated text of each config file of a bundle, by path. The `TASK_KEYS` keep their values."""
    config_dir = bundle_root / "configs"
    train_config = read_json(config_dir / "train.json")
    configs = {name: render_config(name, train_config["modality"]) for name in CONFIG_NAMES}
    configs["train.json"] |= {key: train_config[key] for key in TASK_KEYS}
    texts = {config_dir / name: format_config(config) for name, config in configs.items()}
    texts[config_dir / "logging.conf"] = (TEMPLATE_DIR / "logging.conf").read_text("utf-8")
    return texts


def format_config(config: Mapping[str, Any]) -> str:
    """Return `config` as JSON in which every list or object that fits on one line stays on one line."""
    return _format_value(config, prefix="", indent="") + "\n"


def _format_value(value: Any, prefix: str, indent: str) -> str:
    line = indent + prefix + json.dumps(value)
    if not isinstance(value, dict | list) or (indent and len(line) < _LINE_LENGTH):
        return line
    if isinstance(value, dict):
        members = [_format_value(member, f"{json.dumps(key)}: ", f"{indent}  ") for key, member in value.items()]
    else:
        members = [_format_value(member, "", f"{indent}  ") for member in value]
    opening, closing = "{}" if isinstance(value, dict) else "[]"
    return f"{indent}{prefix}{opening}\n{',\n'.join(members)}\n{indent}{closing}"


def write_shipped_configs() -> None:
    """Regenerate the configs of the five shipped bundles."""
    for name in BUNDLE_NAMES:
        for path, text in render_bundle_configs(BUNDLES_DIR / name).items():
            write_text(path, text)


if __name__ == "__main__":
    write_shipped_configs()
