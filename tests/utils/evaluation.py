"""Random masks, small datasets, and a wrapper of `medseg evaluate`."""

import csv
import json
from pathlib import Path

import numpy as np
from scipy import ndimage

from tests.utils.phantoms import create_2d_phantom, save_image
from tests.utils.tiny_bundles import run_cli


def create_random_blobs(seed, shape):
    """Return a random label map with smooth regions of classes 1 and 2."""
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1.5)
    return np.digitize(noise, np.percentile(noise, [60, 85])).astype(np.uint8)


def run_evaluation(bundle, output_dir, *options):
    """Evaluate `bundle` on all cases in `data`, and return the summary and the rows of `scores.csv`."""
    assert run_cli("evaluate", bundle, "data", "--split", "all", "--output_dir", output_dir, *options) == 0
    rows = list(csv.DictReader(Path(output_dir, "scores.csv").read_text().splitlines()))
    return json.loads(Path(output_dir, "summary.json").read_text()), rows


def write_lesion_dataset(directory, seeds, encode_label=lambda label: label):
    """Write a 2D phantom for each seed. `encode_label` maps its binary label to the array that is saved."""
    for seed in seeds:
        image, label = create_2d_phantom(seed)
        save_image(f"{directory}/images/{seed}.png", image)
        save_image(f"{directory}/labels/{seed}.png", encode_label(label))
