"""Serving bundles with MONAI Label."""

import json
import os
import shutil
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from bundles.config.catalog import copy_bundle
from bundles.config.migration.configs import upgrade_bundle
from bundles.io.image import NIFTI_SUFFIXES, RASTER_SUFFIXES
from bundles.models.store import load_model
from bundles.utils.errors import InputError, UserError
from bundles.utils.files import exists, is_dir

_IMAGE_SUFFIXES = (*NIFTI_SUFFIXES, ".nrrd", ".mha", *RASTER_SUFFIXES)
_INSTALLATION_HELP = """MONAI Label is missing. In the checkout, run `make label` and use .venv-label/bin/medseg.
Or install it into a separate environment with Python 3.14, with pip rather than uv:
  pip install ".[label]"
  pip install --no-deps monailabel==0.8.5 pydicom-seg==0.4.1"""


def prepare_app(bundle_roots: Sequence[Path], app_dir: Path) -> None:
    """Copy MONAI Label's sample app and the bundles to `app_dir`. An existing copy keeps its trained model.

    Raises:
        UserError: if MONAI Label is not installed, or a bundle has no valid model.
    """
    sample_app_dir = Path(sys.prefix, "monailabel", "sample-apps", "monaibundle")
    if not find_spec("monailabel") or not sample_app_dir.is_dir():
        raise UserError(_INSTALLATION_HELP)
    for bundle_root in bundle_roots:
        load_model(bundle_root / "models")
    if not exists(app_dir / "main.py"):
        shutil.copytree(sample_app_dir, app_dir, dirs_exist_ok=True)
    for bundle_root in bundle_roots:
        copy_root = app_dir / "model" / bundle_root.name
        if exists(copy_root):
            print(f"Serving the copy in {copy_root}. Delete it to start again from {bundle_root}.", flush=True)
            if message := upgrade_bundle(copy_root):
                print(message, flush=True)
        else:
            copy_bundle(bundle_root, copy_root)


def serve_bundles(bundle_roots: Sequence[Path], studies_dir: Path, app_dir: Path, port: int) -> None:
    """Run the server until it is stopped. It listens only on 127.0.0.1, and contacts no other host.

    Args:
        bundle_roots: the directories of the bundles to serve.
        studies_dir: the directory with the images to label.
        app_dir: the directory of the app, which is created if necessary.
        port: the TCP port.

    Raises:
        UserError: if `studies_dir` is not a directory, or `prepare_app` fails.
    """
    if not is_dir(studies_dir):
        raise InputError(studies_dir, "is not a directory. Set `--studies` to the directory with the images to label.")
    prepare_app(bundle_roots, app_dir)
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MONAI_LABEL_DATASTORE_FILE_EXT", json.dumps([f"*{suffix}" for suffix in _IMAGE_SUFFIXES]))
    from monailabel.app import origins
    from monailabel.main import Main

    # By default, CORS lets any web page read the studies. MONAI Label's setting for this crashes its training.
    origins[:] = [f"http://127.0.0.1:{port}"]
    sys.argv = ["monailabel", "start_server", "--host", "127.0.0.1", "--port", str(port)]
    sys.argv += ["--app", str(app_dir.resolve()), "--studies", str(studies_dir.resolve())]
    app_config = {"models": ",".join(root.name for root in bundle_roots), "zoo_source": "local", "sam2": "false"}
    for key, value in app_config.items():
        sys.argv += ["--conf", key, value]
    Main().run()
