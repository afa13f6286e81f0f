"""The `initialize` and `finalize` steps of every config."""

import logging
import sys
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Any

from monai.bundle import ConfigParser

from bundles.config.context import WorkflowContext
from bundles.config.migration.names import OutdatedConfigError
from bundles.utils import distributed
from bundles.utils.errors import UserError, create_unknown_name_error, find_cause
from bundles.utils.process import configure_process

PATH_OPTIONS = ("bundle_root", "dataset_dir", "output_dir", "model_dir", "resume", "masks", "teacher")

# The keys that MONAI's experiment tracking adds to a config. MONAI Label uses it.
_TRACKING_KEYS = frozenset(
    {"tracking_uri", "experiment_name", "run_name", "save_execute_config", "is_not_rank0"}
    | {"trainer", "validator", "evaluator"}
)


def initialize(context: WorkflowContext | None = None, require_distributed: bool = False, **old_options: Any) -> None:
    """Validate the overrides, and initialize the process group under `torchrun`.

    Args:
        context: the config's `@context`.
        require_distributed: raise an error unless the process was started by `torchrun`.
        old_options: accepted only so that a config of an earlier version gets the upgrade message.

    Raises:
        OutdatedConfigError: if `context` is missing, as it is in configs of earlier versions.
    """
    if getattr(sys.modules["__main__"].__spec__, "name", None) == "monai.bundle.__main__":
        sys.excepthook = _print_user_error
        configure_process()
    if context is None or old_options:
        raise OutdatedConfigError
    _check_overrides(context)
    _restore_path_options(context)
    if distributed.is_torchrun_process():
        device = distributed.get_local_device(context.resolve_key("device"))
        context.set_value("device", device)
        distributed.initialize_process_group(device)
        if not distributed.is_main_process():
            logging.getLogger("bundles").setLevel(logging.ERROR)
    if require_distributed and not distributed.is_initialized():
        raise UserError("multi_gpu_train.json needs `torchrun --nproc_per_node N -m monai.bundle run ...`.")


def finalize() -> None:
    """Destroy the process group that `initialize` created, if any."""
    distributed.destroy_process_group()


def has_checkpoint_loader(context: WorkflowContext) -> bool:
    """Return whether `train#handlers` lists a `CheckpointLoader`, by which MONAI Label requests fine-tuning."""
    handlers = context.config.get("train", {}).get("handlers", [])
    return any(isinstance(handler, dict) and handler.get("_target_") == "CheckpointLoader" for handler in handlers)


def _check_overrides(context: WorkflowContext) -> None:
    """Reject an override that names no key and that nothing refers to. MONAI would ignore such a typo."""
    if not context.config_files:
        return
    declared = ConfigParser.load_config_files([str(file) for file in context.config_files])
    for key in context.config.keys() - declared.keys() - _TRACKING_KEYS:
        if f"@{key}" not in str(context.config):
            raise create_unknown_name_error("option", key, _list_options(declared))
    for section in ("train", "validate"):
        for key in context.config.get(section, {}).keys() - declared.get(section, {}).keys():
            raise create_unknown_name_error(
                "option", f"{section}#{key}", [f"{section}#{name}" for name in declared[section]]
            )


def _list_options(config: Mapping[str, Any]) -> list[str]:
    options = [key for key, value in config.items() if not isinstance(value, dict)]
    if isinstance(config.get("settings"), dict):
        options += [f"settings#{key}" for key, value in config["settings"].items() if value is None]
    return options


def _restore_path_options(context: WorkflowContext) -> None:
    """Pass path options on verbatim: MONAI rewrites '#' to '::', and fire parses the name 2024 as a number."""
    for key in PATH_OPTIONS:
        value = context.overrides.get(key)
        if type(value) in (str, int) and str(value)[:1] not in ("$", "@", ""):
            context.set_value(key, Path(str(value)).expanduser())
        elif isinstance(value, list | tuple) and all(isinstance(path, str | int) for path in value):
            context.set_value(key, [Path(str(path)).expanduser() for path in value])


def _print_user_error(error_type: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    if cause := find_cause(error):
        print(f"error: {cause}", file=sys.stderr)
    else:
        sys.__excepthook__(error_type, error, traceback)
