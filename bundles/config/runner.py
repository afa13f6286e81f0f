"""Running a bundle's configs in this process, as `python -m monai.bundle run` does."""

from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser, ConfigWorkflow

from bundles.config.workflow import PATH_OPTIONS
from bundles.utils.errors import unwrap_config_errors, wrap_read_errors

_CONFIG_FILES = {
    "training": ["train.json"],
    "evaluation": ["train.json", "evaluate.json"],
    "calibration": ["train.json", "evaluate.json"],
    "inference": ["inference.json"],
}


def run_bundle(bundle_root: Path, run_id: str, overlay: str | Path | None = None, **options: Any) -> None:
    """Run `run_id` of the bundle in `bundle_root`. The arguments are those of `create_workflow`."""
    workflow = create_workflow(bundle_root, run_id, overlay, **options)
    with unwrap_config_errors():
        workflow.initialize()
        workflow.run()
        workflow.finalize()


def create_workflow(
    bundle_root: Path, run_id: str, overlay: str | Path | None = None, **options: Any
) -> ConfigWorkflow:
    """Return an uninitialized workflow.

    Args:
        bundle_root: the bundle's directory.
        run_id: "training", "evaluation", "calibration" or "inference".
        overlay: a config file to apply after the bundle's.
        options: overrides by config key. A value of None keeps the config's value.
    """
    overrides = {key: value for key, value in options.items() if value is not None}
    overrides["bundle_root"] = bundle_root
    for key in overrides.keys() & {*PATH_OPTIONS, "pretrained", "finetune"}:
        if isinstance(overrides[key], str):  # MONAI would evaluate a string that starts with "$"
            overrides[key] = Path(overrides[key]).expanduser()
    config_files = [str(bundle_root / "configs" / name) for name in _CONFIG_FILES[run_id]]
    if overlay:
        overlay_path = Path(overlay).expanduser()
        config_files.append(str(overlay_path))
        with wrap_read_errors(overlay_path, "an overlay"):
            ConfigParser.load_config_files(config_files)
    return ConfigWorkflow(config_files, run_id=run_id, **overrides)
