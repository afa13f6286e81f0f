"""Tests for finding duplicate and near-duplicate images."""

import tracemalloc
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from scipy.sparse.csgraph import connected_components

from bundles.data import duplicates
from bundles.data.case import Case
from bundles.data.splits import load_split
from bundles.io.image import ImageSource
from tests.utils.phantoms import save_image


def create_cases(groups):
    return [Case(str(index), ImageSource(Path("missing.png")), (), str(group)) for index, group in enumerate(groups)]


def create_texture(seed, amplitude=25):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(192, 192)), 3)
    return np.clip(150 + amplitude * noise / noise.std(), 0, 255).astype(np.uint8)


def save_site(name, images):
    for index, image in enumerate(images):
        save_image(f"{name}/images/{name}{index}.png", image)
        save_image(f"{name}/labels/{name}{index}.png", np.zeros(image.shape, np.uint8))
    return name


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12)), min_size=1, max_size=15))
def test_groups_equal_components_of_dense_graph(monkeypatch, entries):
    monkeypatch.setattr(duplicates, "_BLOCK_SIZE", 4)
    image_ids, groups = np.array(entries).T
    thumbnails = np.random.default_rng(0).integers(0, 256, (13, 48, 48), np.uint8)[image_ids]
    expected = connected_components((image_ids[:, None] == image_ids) | (groups[:, None] == groups))[1]

    actual = np.array([case.group for case in duplicates.group_duplicates(create_cases(groups), thumbnails, 0.9)])

    assert np.array_equal(actual[:, None] == actual, expected[:, None] == expected)


def test_memory_is_below_one_byte_per_pair(monkeypatch):
    monkeypatch.setattr(duplicates, "_BLOCK_SIZE", 256)
    count = 4000
    cases = create_cases(range(count))
    thumbnails = np.tile(np.arange(16, dtype=np.uint8).reshape(4, 4), (count, 1, 1))
    tracemalloc.start()
    merged = duplicates.group_duplicates(cases, thumbnails, 0.9)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert {case.group for case in merged} == {"0"}
    assert peak_bytes < count**2


def test_resampled_copies_stay_in_one_subset():
    originals = [create_texture(seed) for seed in range(10)]
    copies = [
        np.array(Image.fromarray(image).resize((128, 100), Image.Resampling.NEAREST, box=(1, 1, 192, 192)))
        for image in originals
    ]
    split = load_split([save_site("north", originals), save_site("south", copies)], True, None, 0.99)
    validation_ids = {case.name[-1] for case in split.val}
    assert validation_ids
    assert validation_ids.isdisjoint(case.name[-1] for case in split.train)
    assert len({case.group for case in split.select_cases("all")}) == 10


def test_common_aperture_does_not_imply_copy():
    rows, columns = np.ogrid[-96:96, -96:96]
    images = [create_texture(seed, amplitude=10) * (np.hypot(rows, columns) < 92) for seed in range(6)]
    split = load_split([save_site("north", images[:3]), save_site("south", images[3:])], True, None, 0.9999)
    assert len({case.group for case in split.select_cases("all")}) == 6
