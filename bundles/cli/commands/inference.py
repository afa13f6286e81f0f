"""The commands that write masks, measurements and review pages."""

from pathlib import Path
from typing import Any

import click

from bundles.cli import options
from bundles.cli.bundle_access import resolve_bundle, run_config
from bundles.cli.parsing import Command


@click.command("segment", cls=Command)
@options.bundle
@click.argument("input", help="An image, or a directory of images or DICOM series.")
@options.declare_output_dir("The directory for masks, previews, tables and review.html.", default="segmentations")
@options.ensemble_model_dir
@options.tta
@options.declare_boolean("--probabilities", "Also write the probabilities of each class.")
@click.option(
    "--formats",
    help="Additional mask formats, comma-separated: seg_nrrd, dicom_seg, rtstruct. "
    "The last two contain the patient's name and ID.",
)
@options.declare_boolean("--previews", "Write an overlay of each mask on its image.", default=True)
@options.declare_boolean("--skip_finished", "Keep masks that the same model made from the same image.", default=True)
@options.runtime
def segment_images(bundle: str, input: str, **overrides: Any) -> None:
    """Segment a file, or every image below a directory."""
    run_config(resolve_bundle(bundle), "inference", dataset_dir=input or None, **overrides)


@click.command("measure", cls=Command)
@options.bundle
@click.argument("images", help="An image, or a directory of images or DICOM series.")
@click.argument("masks", help="A mask, or a directory with a mask for each image, with the bundle's classes.")
@options.declare_output_dir("The directory for previews, tables and review.html.", required=True)
@options.orientation
def measure_external_masks(bundle: str, images: str, masks: str, output_dir: str, orientation: str | None) -> None:
    """Write the tables and review page for masks from any tool."""
    bundle_root = resolve_bundle(bundle)
    from bundles.apps.measure import measure_masks

    image_path, mask_path, output_path = (Path(path).expanduser() for path in (images, masks, output_dir))
    measure_masks(bundle_root, image_path, mask_path, output_path, orientation)


@click.command("demo", cls=Command)
@options.declare_output_dir("The directory for the photograph and the results.", default="demo")
def segment_demo_image(output_dir: str) -> None:
    """Segment the vessels in a sample fundus photograph."""
    from bundles.apps.demo import run_demo

    print(f"Open {run_demo(Path(output_dir).expanduser()).resolve()}")


COMMANDS = (segment_images, measure_external_masks, segment_demo_image)
