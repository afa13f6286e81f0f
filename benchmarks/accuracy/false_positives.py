"""The volume of the CT model's false-positive organs in the chest and the pelvis.

    python -m benchmarks.accuracy.false_positives DATA CHESTS

CHESTS is the `data` directory of pyradiomics' source, with two chest CTs without contrast agent. The pelvic regions
are the slices of the validation cases below their labels.
"""

import logging
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.accuracy.held_out import load_held_out_cases
from benchmarks.accuracy.perturbations import LabeledImage
from bundles import Segmenter
from bundles.config.catalog import BUNDLES_DIR, read_class_names
from bundles.io.image import ImageSource, MedicalImage
from bundles.io.reader import read_image
from bundles.metrics.statistics import format_table

_BUNDLE_NAME = "fif_unet_synapse"
_SLICES_ABOVE_DIAPHRAGM = {"lung1": slice(6, None), "lung2": slice(23, None)}


def iterate_regions(data_dir: Path, chests_dir: Path) -> Iterator[tuple[str, LabeledImage, slice]]:
    """Yield the name of a body region, a CT, and the range of its slices that show no class but the aorta."""
    for name, slice_range in _SLICES_ABOVE_DIAPHRAGM.items():
        image = read_image(ImageSource(chests_dir / f"{name}_image.nrrd"), is_2d=False)
        yield "chest", LabeledImage(image.array, np.zeros_like(image.array), image.affine), slice_range
    _, cases = next(load_held_out_cases(data_dir, _BUNDLE_NAME, BUNDLES_DIR / _BUNDLE_NAME / "models"))
    for case in cases:
        first_labeled_index = np.flatnonzero(case.label.any((0, 1)))[0]
        yield "pelvis", case, slice(first_labeled_index)


def measure_false_positive_ml(mask: np.ndarray, affine: np.ndarray | None) -> float:
    """Return the volume of all foreground classes except the aorta, in ml."""
    aorta_index = read_class_names(BUNDLES_DIR / _BUNDLE_NAME).index("aorta")
    voxel_count = np.count_nonzero(~np.isin(mask, [0, aorta_index]))
    return float(voxel_count * MedicalImage(Path(), mask, mask.shape, affine).voxel_ml)


def main(data_dir: Path, chests_dir: Path) -> None:
    """Print the false-positive volume of each region, segmented within its CT and cropped from it."""
    segmenter = Segmenter(_BUNDLE_NAME)
    table = [["region", "slices", "ml, in the whole CT", "ml, cropped"]]
    for name, case, slice_range in iterate_regions(data_dir, chests_dir):
        mask_in_context = segmenter(case.image, case.affine)[..., slice_range]
        mask_of_crop = segmenter(case.image[..., slice_range], case.affine)
        volumes = [f"{measure_false_positive_ml(mask, case.affine):.1f}" for mask in (mask_in_context, mask_of_crop)]
        table.append([name, str(mask_of_crop.shape[2]), *volumes])
    print(format_table(table))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    main(Path(sys.argv[1]), Path(sys.argv[2]))
