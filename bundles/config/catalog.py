"""Finding, listing and copying the files of bundles. No heavy library is imported, so `medseg list` starts quickly."""

import shutil
from hashlib import sha256
from pathlib import Path
from typing import Any

from bundles.utils.errors import InputError, create_unknown_name_error, wrap_read_errors
from bundles.utils.files import exists, is_file, read_json

BUNDLE_NAMES = ("fif_unet_synapse", "fif_unet_acdc", "fm_unet_busi", "fm_unet_isic", "fm_unet_stare")
BUNDLES_DIR = Path(__file__).resolve().parents[2]

WEIGHTS_FILE = "model.pt"
METADATA_FILE = "model.json"
# Two files cannot be replaced atomically. New metadata is staged under this name while the weights are replaced, so
# that one of the two metadata files matches the weights whenever the process is killed.
NEXT_METADATA_FILE = ".model.next.json"

_MODEL_DIR_NAMES = ("models", "start")


def find_bundle(bundle: str | Path) -> Path:
    """Return the absolute root directory of a bundle.

    Args:
        bundle: a bundle's directory, or one of `BUNDLE_NAMES`. A directory takes precedence over a name.

    Raises:
        UserError: if `bundle` is neither.
    """
    directory = Path(bundle).expanduser()
    if is_file(directory / "configs" / "metadata.json"):
        return directory.resolve()
    if bundle in BUNDLE_NAMES:
        return BUNDLES_DIR / bundle
    raise create_unknown_name_error("bundle", str(bundle), BUNDLE_NAMES)


def read_bundle_metadata(bundle_root: Path) -> Any:
    """Return the content of a bundle's `configs/metadata.json`."""
    return read_json(Path(bundle_root) / "configs" / "metadata.json")


def read_class_names(bundle_root: Path) -> tuple[str, ...]:
    """Return a bundle's class names by index, starting with the background."""
    names = read_bundle_metadata(bundle_root)["network_data_format"]["outputs"]["pred"]["channel_def"]
    return tuple(names[str(index)].strip() for index in range(len(names)))


def is_installed(bundle_root: Path) -> bool:
    """Return whether a bundle belongs to an installed package, which must be treated as read-only."""
    return any(bundle_root.resolve().parent.glob("medseg_bundles-*.dist-info"))


def find_matching_metadata(model_dir: Path, weights: bytes | None = None) -> Path | None:
    """Return the path of the metadata file whose checksum matches `model.pt`, or None.

    Args:
        model_dir: directory that contains `model.pt`.
        weights: content of that file, if the caller has already read it.

    Raises:
        InputError: if a metadata file cannot be parsed.
    """
    weights_path = model_dir / WEIGHTS_FILE
    if not is_file(weights_path):
        return None
    checksum = sha256(weights_path.read_bytes() if weights is None else weights).hexdigest()
    for path in (model_dir / METADATA_FILE, model_dir / NEXT_METADATA_FILE):
        with wrap_read_errors(path, "model metadata"):
            if exists(path) and read_json(path).get("sha256") == checksum:
                return path
    return None


def list_bundle_files(bundle_root: Path) -> dict[Path, Path]:
    """Map the relative path of each bundle file to its source. Runs, replaced models and hidden files are excluded.

    After an interrupted installation, the source of `model.json` is the staged file if that matches the weights.
    """
    candidates = [bundle_root / "LICENSE"]
    for name in _MODEL_DIR_NAMES:
        candidates += [bundle_root / name / WEIGHTS_FILE, bundle_root / name / METADATA_FILE]
    for name in ("configs", "docs"):
        if exists(bundle_root / name):
            candidates.extend((bundle_root / name).iterdir())
    sources = {
        path.relative_to(bundle_root): path for path in candidates if is_file(path) and not path.name.startswith(".")
    }
    for name in _MODEL_DIR_NAMES:
        model_dir = bundle_root / name
        if exists(model_dir / NEXT_METADATA_FILE) and (metadata_path := find_matching_metadata(model_dir)):
            sources[Path(name, METADATA_FILE)] = metadata_path
    return dict(sorted(sources.items()))


def copy_bundle(bundle_root: Path, destination: Path, weights: bool = True) -> Path:
    """Copy the files of `list_bundle_files`, and return `destination`.

    Args:
        bundle_root: bundle to copy.
        destination: root directory of the copy.
        weights: whether to copy `models/` and `start/`.

    Raises:
        InputError: if `destination` exists and is not empty.
    """
    if exists(destination) and any(destination.iterdir()):
        raise InputError(destination, "exists already and is not empty. Choose another directory.")
    for relative_path, source in list_bundle_files(bundle_root).items():
        if weights or relative_path.parts[0] not in _MODEL_DIR_NAMES:
            (destination / relative_path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, destination / relative_path)
    return destination
