"""Installing a model in a bundle."""

import shlex
from pathlib import Path

from bundles.config.catalog import read_class_names
from bundles.models.store import Model
from bundles.utils.errors import InputError


def install_model(model: Model, bundle_root: Path) -> str:
    """Make `model` the model of the bundle in `bundle_root`.

    Returns:
        A message for the user, with the command that restores the previous model if there was one.

    Raises:
        InputError: if the classes of the model and of the bundle differ.
    """
    bundle_classes = read_class_names(bundle_root)
    model_classes = model.metadata.classes
    if model_classes != bundle_classes:
        raise InputError(
            bundle_root,
            f"is a bundle for {', '.join(bundle_classes[1:])}, but the model is for {', '.join(model_classes[1:])}.",
        )
    model_dir = bundle_root / "models"
    backup_dir = model.install_in_directory(model_dir)
    message = f"Installed in {model_dir}."
    if backup_dir:
        message += f" To restore the model that it replaces: {format_install_command(bundle_root, backup_dir)}"
    return message


def format_install_command(bundle_root: Path, model_dir: Path) -> str:
    """Return the shell command that installs the model from `model_dir` in the bundle."""
    return shlex.join(["medseg", "install", str(bundle_root), str(model_dir)])
