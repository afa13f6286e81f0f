"""The commands that produce or update a model."""

from pathlib import Path
from typing import Any

import click

from bundles.cli import options
from bundles.cli.bundle_access import resolve_bundle, resolve_writable_bundle, run_config
from bundles.cli.parsing import Command, PathListType
from bundles.utils.errors import UserError


@click.command("train", cls=Command)
@options.writable_bundle
@options.declare_dataset_dir(required=False)
@options.declare_output_dir("The directory of the run. Default: a new one under runs/.")
@options.recipe
@click.option(
    "--teacher", type=PathListType(), help="The directory of a larger model, or of a cross-validation, to distill."
)
@click.option("--resume", metavar="PATH", help="The directory of a run to resume.")
@options.fold_selection
@options.declare_install(
    "True always installs the model, False never, and auto if it is better than the bundle's. "
    "Default: auto, or the value of the resumed run."
)
@options.runtime
def train_model(bundle: str, **overrides: Any) -> None:
    """Train a model, and install it if it is an improvement."""
    is_resumed = overrides["resume"] is not None
    if overrides["dataset_dir"] is None and not is_resumed:
        raise UserError("Missing argument 'DATASET_DIR'. Usage: medseg train BUNDLE DATASET_DIR")
    may_install = not is_resumed if overrides["install"] is None else bool(overrides["install"])
    bundle_root = resolve_writable_bundle(bundle) if may_install else resolve_bundle(bundle)
    run_config(bundle_root, "training", **overrides)


@click.command("finetune", cls=Command)
@options.writable_bundle
@options.declare_dataset_dir()
@options.declare_output_dir(
    "The directory for the runs, the reports and verdict.json. Repeating the command resumes there.", required=True
)
@options.hyperparameters
@click.option(
    "--folds",
    type=int,
    help="Cross-validate in this many folds. Default: 5, unless the dataset is large or defines its validation cases.",
)
@options.declare_install(
    "True always installs the model, False never, and auto (the default) if the interval lies above 0."
)
@options.runtime
def finetune_model(bundle: str, output_dir: str, install: bool | str | None, **overrides: Any) -> None:
    """Fine-tune the bundle's model, and report whether that helped.

    The Dice before and after is compared on held-out cases, with a paired 95% interval. With few cases, this
    cross-validates, and then trains the final model on all of them.
    """
    bundle_root = resolve_bundle(bundle) if install is False else resolve_writable_bundle(bundle)
    from bundles.apps.finetuning import run_finetuning

    install = "auto" if install is None else install
    print(run_finetuning(bundle_root, Path(output_dir).expanduser(), install=install, **overrides))


@click.command("calibrate", cls=Command)
@options.writable_bundle
@options.declare_dataset_dir()
@options.model_dir
@options.device
@options.overlay
@options.orientation
def calibrate_model(bundle: str, **overrides: Any) -> None:
    """Refit a model's confidence estimate. Its weights do not change.

    The training cases of DATASET_DIR define what is in distribution, and its validation cases are scored. A model that
    was trained with an overlay needs the same --overlay.
    """
    bundle_root = resolve_bundle(bundle) if overrides["model_dir"] else resolve_writable_bundle(bundle)
    run_config(bundle_root, "calibration", **overrides)


COMMANDS = (train_model, finetune_model, calibrate_model)
