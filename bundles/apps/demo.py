"""Segmenting a sample photograph with the shipped weights."""

from importlib.util import find_spec
from pathlib import Path

from PIL import Image

from bundles.config.catalog import BUNDLES_DIR
from bundles.config.runner import run_bundle
from bundles.utils.errors import UserError
from bundles.utils.files import open_atomic


def run_demo(output_dir: Path) -> Path:
    """Segment the vessels in scikit-image's CC0 fundus photograph.

    Args:
        output_dir: the directory for the photograph and the results.

    Returns:
        The path of the preview.

    Raises:
        UserError: if scikit-image is not installed.
    """
    if not find_spec("skimage"):
        raise UserError('The demo needs the extra `demo`: run `pip install ".[demo]"` in the checkout.')
    from skimage.data import retina

    image_path = output_dir / "retina.png"
    if not image_path.exists():
        with open_atomic(image_path) as file:
            Image.fromarray(retina()).save(file, "PNG", compress_level=1)
    run_bundle(BUNDLES_DIR / "fm_unet_stare", "inference", dataset_dir=image_path, output_dir=output_dir)
    return output_dir / "retina_preview.png"
