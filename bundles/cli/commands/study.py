"""The commands that score and compare models."""

from pathlib import Path
from typing import Any

import click

from bundles.cli import options
from bundles.cli.bundle_access import resolve_bundle, run_config
from bundles.cli.parsing import Command, NameListType


@click.command("evaluate", cls=Command)
@options.bundle
@options.declare_dataset_dir()
@click.option(
    "--split",
    help="val, test or all. Default: val if the dataset defines a split or the model was trained on it, otherwise all.",
)
@click.option("--protocol", default="default", help="default, or paper for the conventions of the published tables.")
@click.option("--masks", metavar="PATH", help="A directory with masks from any tool or observer, to score instead.")
@options.fold_selection
@options.declare_output_dir("The directory for the report. Default: a new one under evaluations/.")
@options.ensemble_model_dir
@options.tta
@options.runtime
def evaluate_model(bundle: str, **overrides: Any) -> None:
    """Score a model on labeled data, and write a report."""
    run_config(resolve_bundle(bundle), "evaluation", **overrides)


@click.command("crossval", cls=Command)
@options.bundle
@options.declare_dataset_dir()
@options.declare_output_dir(
    "The directory for the runs, masks and report. Repeating the command resumes there.", required=True
)
@click.option("--folds", type=int, default=5, help="The number of folds.")
@options.recipe
@options.runtime
def cross_validate_recipe(bundle: str, output_dir: str, **overrides: Any) -> None:
    """Train a model for each fold, and score its held-out cases.

    The bundle's model does not change.
    """
    bundle_root = resolve_bundle(bundle)
    from bundles.apps.cross_validation import run_cross_validation

    run_cross_validation(bundle_root, Path(output_dir).expanduser(), **overrides)


@click.command("compare", cls=Command)
@click.argument("a", help="The output directory of an evaluation.")
@click.argument("b", help="The output directory of another evaluation.")
def print_comparison(a: str, b: str) -> None:
    """Compare two evaluations, with paired differences."""
    from bundles.metrics.comparison import compare_evaluations

    print(compare_evaluations(Path(a).expanduser(), Path(b).expanduser()))


@click.command("ablate", cls=Command)
@options.bundle
@options.declare_dataset_dir()
@click.option(
    "--rows",
    type=NameListType(),
    help="Comma-separated variants, such as fif,fif+cose+csi+mlf,monai,smp or fm,fm+decoder. Default: all.",
)
@click.option("--seeds", type=click.IntRange(min=1), default=2, help="The number of runs of each variant.")
@options.training_length
@options.preset
@options.pretrained
@options.declare_output_dir("The directory for the runs. Existing runs are resumed. Default: runs/BUNDLE-ablation.")
def ablate_network(
    bundle: str,
    dataset_dir: str | list[Path],
    rows: list[str] | None,
    seeds: int,
    preset: str | None,
    output_dir: str | None,
    **overrides: Any,
) -> None:
    """Train network variants for an equal budget, and compare them."""
    bundle_root = resolve_bundle(bundle)
    from bundles.apps.ablation import run_ablation

    runs_dir = Path(output_dir or f"runs/{bundle_root.name}-ablation").expanduser()
    variant_names = [name for name in rows or () if name]
    print(run_ablation(bundle_root, dataset_dir, runs_dir, variant_names, seeds, preset or "compact", **overrides))


COMMANDS = (evaluate_model, cross_validate_recipe, print_comparison, ablate_network)
