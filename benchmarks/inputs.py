"""Benchmark inputs of clinical sizes, derived from the real datasets, and untrained models."""

from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate

from bundles import load_split
from bundles.config.catalog import BUNDLES_DIR, read_class_names
from bundles.data.public_datasets import BTCV_IDS
from bundles.models.factory import build_network
from bundles.models.metadata import ModelMetadata
from bundles.models.store import Model
from bundles.utils.files import read_json

_CT_SIZE = 512


def write_ct_case(
    data_dir: Path, slice_count: int, output_dir: Path, case_index: int = 1, slice_mm: float | None = None
) -> tuple[Path, Path]:
    """Write a Synapse training case at 512 x 512 x `slice_count`, and return the paths of its image and label.

    More slices than the case has are thinner ones. Noise is added, so that the file compresses as a scanner's does.
    `slice_mm` replaces the spacing between slices, which stretches the body to the length of a longer scan.
    """
    case = load_split(data_dir / "synapse", False, "synapse").train[case_index]
    image_path = output_dir / f"ct{slice_count}_{case_index}.nii.gz"
    label_path = output_dir / f"organs{slice_count}_{case_index}.nii.gz"

    intensities, affine = _resize_volume(case.image.path, slice_count, slice_mm, "bilinear")
    intensities[intensities <= -125] = -1000
    intensities += 12 * np.random.default_rng(0).standard_normal(intensities.shape[::-1], np.float32).T
    nib.save(nib.Nifti1Image(intensities.astype(np.int16), affine), image_path)

    label, affine = _resize_volume(case.labels[0].path, slice_count, slice_mm, "nearest-exact")
    nib.save(nib.Nifti1Image(np.array(BTCV_IDS, np.uint8)[label.astype(np.uint8)], affine), label_path)
    return image_path, label_path


def write_photographs(data_dir: Path, image_count: int, size: tuple[int, int], output_dir: Path) -> Path:
    """Write ISIC training cases at `size` (width, height), and return the directory with images/ and labels/."""
    dataset_dir = output_dir / f"photographs{size[0]}"
    for name in ("images", "labels"):
        (dataset_dir / name).mkdir(parents=True, exist_ok=True)
    for case in load_split(data_dir / "isic", True, "isic").train[:image_count]:
        Image.open(case.image.path).resize(size).save(dataset_dir / f"images/{case.name}.jpg", quality=92)
        label = Image.open(case.labels[0].path).resize(size, Image.Resampling.NEAREST)
        label.save(dataset_dir / f"labels/{case.name}.png")
    return dataset_dir


def write_untrained_model(bundle_name: str, preset: str, output_dir: Path, **changes: Any) -> Path:
    """Write a model with random weights, which run as fast as trained ones, and return its directory."""
    bundle_root = BUNDLES_DIR / bundle_name
    recipe = read_json(bundle_root / "configs/train.json")["presets"][preset] | changes
    metadata = ModelMetadata(classes=read_class_names(bundle_root), preset=preset, recipe=recipe, seed=0)
    torch.manual_seed(0)
    model_dir = output_dir / f"{bundle_name}-{preset}-{metadata.recipe.network['name']}"
    Model.from_network(build_network(metadata.recipe, len(metadata.classes)), metadata).save_to_directory(model_dir)
    return model_dir


def _resize_volume(path: Path, slice_count: int, slice_mm: float | None, mode: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the voxels and the affine after resizing. Fewer slices are a range in the upper abdomen."""
    image: Any = nib.load(path)
    width, _, source_count = image.shape
    if slice_count >= source_count:
        slice_indices = np.arange(slice_count) * source_count // slice_count
    else:
        slice_indices = np.arange(slice_count) + (source_count - slice_count) * 2 // 3
    slices = torch.from_numpy(np.asarray(image.dataobj, np.float32)[..., slice_indices].T.copy())
    array = interpolate(slices[:, None], (_CT_SIZE, _CT_SIZE), mode=mode)[:, 0].numpy().T
    slice_scale = slice_mm / image.header.get_zooms()[2] if slice_mm else min(source_count / slice_count, 1)
    scales = [width / _CT_SIZE, width / _CT_SIZE, slice_scale, 1]
    return array, image.affine @ np.diag(scales)
