"""Baseline pipelines from an image file to a mask file.

    python -m benchmarks.baselines MODEL_DIR INPUT OUTPUT_DIR

runs the paper's reference pipeline on one CT.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch
from PIL import Image
from scipy.ndimage import zoom
from torch import nn

from benchmarks.reference_networks import ReferenceNetwork
from bundles.models.store import Model, load_model
from bundles.utils.device import get_default_device

# Segments the file or directory in the first argument, and writes to the directory in the second.
type Pipeline = Callable[[Path, Path], object]

DEVICE = get_default_device()
INPUT_SIZE = 256
MIN_HU = -125
MAX_HU = 275


@torch.no_grad()
def segment_reference_ct(network: nn.Module, path: Path, output_dir: Path) -> None:
    """Segment a CT as TransUNet does: one slice at a time, with cubic resizing of the image and nearest of the mask."""
    network = ReferenceNetwork(network).to(DEVICE).eval()
    image: Any = nib.load(path)
    volume = (np.clip(image.get_fdata(dtype=np.float32), MIN_HU, MAX_HU) - MIN_HU) / (MAX_HU - MIN_HU)
    slice_shape = volume.shape[:2]
    mask = np.zeros(volume.shape, np.uint8)
    for index in range(volume.shape[2]):
        resized = torch.from_numpy(zoom(volume[..., index], np.divide(INPUT_SIZE, slice_shape), order=3))
        class_indices = network(resized[None, None].to(DEVICE)).softmax(1).argmax(1)[0].cpu().numpy()
        mask[..., index] = zoom(class_indices, np.divide(slice_shape, INPUT_SIZE), order=0)
    nib.save(nib.Nifti1Image(mask, image.affine), output_dir / f"literal_{path.name}")


@torch.no_grad()
def segment_reference_2d(network: nn.Module, input_dir: Path, output_dir: Path) -> None:
    """Segment the 2D images in `input_dir` one at a time, with the reference implementation of `network`."""
    network = ReferenceNetwork(network).to(DEVICE).eval()
    for path in sorted(input_dir.iterdir()):
        image = Image.open(path).convert("RGB")
        pixels = torch.from_numpy(np.array(image.resize((INPUT_SIZE, INPUT_SIZE))))
        batch = pixels.permute(2, 0, 1).contiguous()[None] / 255
        foreground = network(batch.to(DEVICE))[0, 0].sigmoid() > 0.5
        mask = Image.fromarray(foreground.cpu().numpy().astype(np.uint8) * 255)
        mask.resize(image.size, Image.Resampling.NEAREST).save(output_dir / f"{path.stem}.png")


@torch.no_grad()
def segment_with_monai(network: nn.Module, path: Path, output_dir: Path, channels: int = 1) -> None:
    """Segment a CT with MONAI's transforms and `SliceInferer`. The argmax precedes `Invertd`, which is faster.

    Args:
        network: a 2D network.
        path: a NIfTI file.
        output_dir: where the mask is written.
        channels: the number of input channels of `network`, each of which receives the same slice.
    """
    from monai import transforms  # imported here, so that the timed reference process does not pay for it
    from monai.inferers import SliceInferer

    preprocessing = transforms.Compose(
        [
            transforms.LoadImaged("image", ensure_channel_first=True),
            transforms.Orientationd("image", "RAS"),
            transforms.ScaleIntensityRanged("image", MIN_HU, MAX_HU, 0, 1, clip=True),
            transforms.Resized("image", (INPUT_SIZE, INPUT_SIZE, -1), mode="trilinear"),
        ]
    )
    postprocessing = transforms.Compose(
        [
            transforms.AsDiscreted("pred", argmax=True),
            transforms.Invertd("pred", preprocessing, "image", device="cpu"),
            transforms.SaveImaged(
                "pred", output_dir=output_dir, output_dtype=np.uint8, resample=False, print_log=False
            ),
        ]
    )
    network = network.to(DEVICE).eval()
    item: Any = preprocessing({"image": path})
    inferer = SliceInferer(spatial_dim=2, roi_size=(INPUT_SIZE, INPUT_SIZE), sw_batch_size=4)
    logits: Any = inferer(item["image"][None].to(DEVICE), lambda slices: network(slices.expand(-1, channels, -1, -1)))
    postprocessing({**item, "pred": logits[0]})


@torch.no_grad()
def segment_2d_with_monai(model: Model, input_dir: Path, output_dir: Path, batch_size: int = 8) -> None:
    """Segment a directory of 2D images with MONAI's transforms, `DataLoader` and `Invertd`, at the model's size."""
    from monai import data, transforms

    size = model.metadata.recipe.sample_size
    preprocessing = transforms.Compose(
        [
            transforms.LoadImaged("image", ensure_channel_first=True),
            transforms.Resized("image", (size, size)),
            transforms.ScaleIntensityRanged("image", 0, 255, -1, 1),
        ]
    )
    postprocessing = transforms.Compose(
        [
            transforms.AsDiscreted("pred", threshold=0),
            transforms.Invertd("pred", preprocessing, "image", device="cpu"),
            transforms.SaveImaged(
                "pred", output_dir=output_dir, output_ext=".png", output_dtype=np.uint8, resample=False, print_log=False
            ),
        ]
    )
    network = model.network.to(DEVICE)
    dataset = data.Dataset([{"image": path} for path in sorted(input_dir.iterdir())], preprocessing)
    for batch in data.DataLoader(dataset, batch_size=batch_size):
        batch["pred"] = network(batch["image"].as_tensor().to(DEVICE))
        for item in data.decollate_batch(batch):
            postprocessing(item | {"pred": data.MetaTensor(item["pred"])})


if __name__ == "__main__":
    segment_reference_ct(load_model(sys.argv[1]).network, Path(sys.argv[2]), Path(sys.argv[3]))
