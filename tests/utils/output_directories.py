"""Run `medseg segment` into the directory `out`, and read what it wrote."""

import csv
import json
import re
from pathlib import Path

import numpy as np

from tests.utils.phantoms import create_2d_phantom, create_heart_label, load_array, save_image
from tests.utils.tiny_bundles import run_cli

HEART_AFFINE = np.diag([2.0, 2, 8, 1])


def run_segment(bundle, path="in", *options, expected_status=0):
    assert run_cli("segment", bundle, path, "--output_dir", "out", *options) == expected_status


def save_2d_inputs(*names):
    """Save a phantom as `in/NAME.png` for each name, with the name's index as its seed."""
    for seed, name in enumerate(names):
        save_image(f"in/{name}.png", create_2d_phantom(seed)[0])


def save_heart_phase(path, radius, affine=HEART_AFFINE):
    return save_image(path, create_heart_label(radius) * 60, affine)


def erase_half_of_mask(path):
    """Edit a mask as an editor does that drops the provenance tag, and return the new values."""
    mask = load_array(path).copy()
    mask[: np.median(mask.nonzero()[0]).astype(int)] = 0
    save_image(path, mask)
    return mask


def read_table(name):
    with Path("out", name).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def read_cases():
    return {row["case"]: row for row in read_table("cases.csv")}


def read_output_files():
    return {path.name: path.read_bytes() for path in Path("out").iterdir() if path.is_file()}


def list_backups():
    return sorted(path.name for path in Path("out").glob("*-earlier*"))


def read_review_cases():
    """Return the data of each case on the review page by its name, in the page's order."""
    page = Path("out/review.html").read_text("utf-8")
    data = json.loads(re.search(r'id="data">(.*?)</script>', page)[1])
    return {case["name"]: case for case in data["cases"]}
