"""The steps that commands with several training runs share."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bundles.config.runner import create_workflow, run_bundle
from bundles.engines.run_directory import RUN_FILE
from bundles.models.store import load_model
from bundles.utils.errors import InputError, unwrap_config_errors
from bundles.utils.files import exists

# The dataset is compared by its cases, since it may have moved.
_UNCOMPARED_OPTIONS = ("device", "precision", "dataset_dir")


def train_or_resume(bundle_root: Path, run_dir: Path, **options: Any) -> None:
    """Train in `run_dir`, or resume the run that it holds. The bundle's model is not replaced.

    Args:
        bundle_root: the bundle's directory.
        run_dir: the directory of the run.
        options: overrides of the training config.
    """
    directory_key = "resume" if exists(run_dir / RUN_FILE) else "output_dir"
    run_bundle(bundle_root, "training", **options, **{directory_key: run_dir}, install=False)


def resolve_training_keys(bundle_root: Path, *keys: str, **options: Any) -> list[Any]:
    """Return the values of `keys` in the training config with the overrides `options`. Nothing is written."""
    parser = create_workflow(bundle_root, "training", **options).parser
    with unwrap_config_errors():
        return [parser.get_parsed_content(key) for key in keys]


def describe_options(bundle_root: Path, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that must not change when a command is resumed, as JSON data.

    The overlay is described by its text, and a `Path` for `finetune` by the model's checksum, so that both can move.
    """
    description = {key: value for key, value in options.items() if key not in _UNCOMPARED_OPTIONS}
    overlay = options.get("overlay")
    description["overlay"] = overlay and Path(overlay).expanduser().read_text(encoding="utf-8")
    if isinstance(options.get("finetune"), Path):
        description["finetune"] = load_model(options["finetune"]).metadata.sha256
    return json.loads(json.dumps({"bundle": bundle_root.name, **description}))


def check_same_request(
    output_dir: Path, job_name: str, stored_state: Mapping[str, Any], requested_state: Mapping[str, Any]
) -> None:
    """Raise `InputError` unless both states have the same "options" and "cases".

    Args:
        output_dir: the directory that holds `stored_state`.
        job_name: such as "cross-validation", for the message.
        stored_state: the state of the job that has started.
        requested_state: the state that the current command would store.
    """
    differences = [
        f"{key} {stored_state['options'].get(key)}, but this command has {key} {value}"
        for key, value in requested_state["options"].items()
        if stored_state["options"].get(key) != value
    ]
    if stored_state["cases"] != requested_state["cases"]:
        differences.append("other cases than this dataset")
    if differences:
        raise InputError(
            output_dir,
            f"holds a {job_name} with {differences[0]}. Repeat the first command, or choose another `--output_dir`.",
        )


def check_empty_directory(output_dir: Path, job_name: str) -> None:
    """Raise `InputError` if `output_dir` holds anything but its lock file. `job_name` is for the message."""
    if exists(output_dir) and set(os.listdir(output_dir)) - {".lock"}:
        raise InputError(output_dir, f"holds other files. Choose a new or empty `--output_dir` for the {job_name}.")
