"""The commands that list, create, modify and distribute bundles."""

from pathlib import Path

import click

from bundles.cli import options
from bundles.cli.bundle_access import resolve_bundle, resolve_bundles, resolve_writable_bundle
from bundles.cli.parsing import Command, NameListType
from bundles.config import catalog
from bundles.config.migration.configs import upgrade_bundle
from bundles.utils.files import exists, read_json


@click.command("list", cls=Command)
def list_bundles() -> None:
    """List the bundles and their models."""
    for name in catalog.BUNDLE_NAMES:
        bundle_root = catalog.find_bundle(name)
        task = catalog.read_bundle_metadata(bundle_root)["task"]
        print(f"{name:<18}{task:<48}{_describe_model(bundle_root / 'models')}")


def _describe_model(model_dir: Path) -> str:
    """Return the preset and the validation Dice of the model in `model_dir`."""
    if not exists(model_dir / catalog.METADATA_FILE):
        return "no model"
    metadata = read_json(model_dir / catalog.METADATA_FILE)
    if not metadata["validation"]:
        return metadata["preset"]
    return f"{metadata['preset']}, validation Dice {metadata['validation']['dice']:.3f}"


@click.command("new", cls=Command)
@click.argument("name", help="The directory to create.")
@click.option("--like", required=True, metavar="BUNDLE", help="The bundle whose modality is closest to the dataset's.")
@click.option(
    "--dataset_dir",
    required=True,
    metavar="PATH",
    help="A directory with images/ and labels/, or in the layout of the Decathlon or nnU-Net.",
)
@options.declare_boolean("--weights", "Start training from the weights of --like, with a new head.")
@click.option(
    "--class_names",
    type=NameListType(),
    help="Comma-separated names of the foreground classes, in the order of their label values. "
    "Default: the names in the dataset, or else class 1, class 2 and so on.",
)
def create_custom_bundle(name: str, like: str, dataset_dir: str, weights: bool, class_names: list[str] | None) -> None:
    """Create a bundle for a new task."""
    source_root = resolve_bundle(like)
    from bundles.apps.create_bundle import create_bundle

    bundle_root = Path(name).expanduser()
    statistics = create_bundle(bundle_root, source_root, Path(dataset_dir).expanduser(), weights, class_names)
    print(f"Created {name}, for {', '.join(statistics.classes[1:])}. Train it with `medseg train`.")


@click.command("install", cls=Command)
@options.writable_bundle
@click.argument("run", help="The directory of a training run, or one in the bundle's models/replaced/.")
def install_run_model(bundle: str, run: str) -> None:
    """Install a model in a bundle.

    The replaced model is kept in models/replaced/, and can be installed again.
    """
    from bundles.models.installation import install_model
    from bundles.models.store import load_model

    model = load_model(Path(run).expanduser())
    print(install_model(model, resolve_writable_bundle(bundle)))


@click.command("copy", cls=Command)
@options.bundle
@click.argument("destination", help="The directory of the copy, which must be new or empty.")
def copy_bundle_files(bundle: str, destination: str) -> None:
    """Copy a bundle, to modify it or to run it with monai.bundle."""
    print(catalog.copy_bundle(resolve_bundle(bundle), Path(destination).expanduser()))


@click.command("upgrade", cls=Command)
@options.bundle
def upgrade_configs(bundle: str) -> None:
    """Upgrade the configs of a bundle from before 0.4.0.

    The other commands do this automatically.
    """
    print(upgrade_bundle(catalog.find_bundle(bundle)) or "The bundle is up to date.")


@click.command("pack", cls=Command)
@click.argument("out", help="The output directory.")
@options.bundles
@click.option("--url", help="The base URL at which the archives will be served, for the index.")
@options.declare_boolean("--huggingface", "Also write a Hugging Face repository for each bundle.")
def pack_archives(out: str, bundles: tuple[str, ...], url: str | None, huggingface: bool) -> None:
    """Write release archives, with checksums and an index."""
    bundle_roots = resolve_bundles(bundles)
    from bundles.apps.packaging import pack_bundles

    print(*pack_bundles(bundle_roots, Path(out).expanduser(), url, huggingface), sep="\n")


@click.command("label", cls=Command)
@options.bundles
@click.option("--studies", required=True, metavar="PATH", help="The directory with the images to label.")
@click.option("--app", default="label_app", metavar="PATH", help="The app's directory, with its copies of the bundles.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="The port to listen on.")
def start_label_server(bundles: tuple[str, ...], studies: str, app: str, port: int) -> None:
    """Start a MONAI Label server on 127.0.0.1."""
    bundle_roots = resolve_bundles(bundles)
    from bundles.apps.monai_label import serve_bundles

    serve_bundles(bundle_roots, Path(studies).expanduser(), Path(app).expanduser(), port)


@click.command("export", cls=Command)
@options.bundle
@options.declare_output_dir("The directory for NAME.pt2, NAME.onnx and NAME.onnx.json.", default=".")
@options.model_dir
def export_network(bundle: str, output_dir: str, model_dir: str | None) -> None:
    """Export a model as a torch.export program and as ONNX.

    NAME.onnx.json describes the preprocessing and postprocessing that the network needs.
    """
    bundle_root = resolve_bundle(bundle)
    from bundles.apps.export import export_model
    from bundles.models.store import load_model

    model = load_model(Path(model_dir).expanduser() if model_dir else bundle_root / "models")
    print(*export_model(model, Path(output_dir).expanduser(), bundle_root.name), sep="\n")


COMMANDS = (
    list_bundles,
    create_custom_bundle,
    install_run_model,
    copy_bundle_files,
    upgrade_configs,
    pack_archives,
    start_label_server,
    export_network,
)
