"""Hearts, trunks and heads of known size, and wrappers of `measure_structures`."""

import json
from pathlib import Path

import numpy as np

from bundles.io.image import create_volume
from bundles.metrics.measurements import measure_structures
from bundles.models.recipe import Preprocessing

CT_SETTINGS = Preprocessing(modality="ct", window=(-125, 275), spacing=2.0)
MRI_SETTINGS = Preprocessing(modality="mri", spacing=2.0)
ORGAN_CLASSES = ["background", "liver", "spleen"]
HEART_CLASSES = ["background", "right ventricle", "myocardium", "left ventricle"]
EJECTION_FRACTION_KEY = ("left ventricle", "ejection fraction")
GRID_X, GRID_Y = np.indices((80, 80)) - 39.5


def measure_by_key(mask, image, classes, settings):
    """Return the rows by structure and measure, and check that each has a value or a flag with a note."""
    rows = measure_structures(mask, image, classes, settings)
    for row in rows:
        assert row["note"] if row["flag"] else row["value"] is not None
    return {(row["structure"], row["measure"]): row for row in rows}


def get_outcome(row):
    return row["value"], row["flag"]


def get_outcomes(rows):
    """Return the distinct values and flags, except those of volumes in view."""
    return {get_outcome(row) for row in rows if row["measure"] != "volume in view"}


def create_trunk(slice_count=30):
    """Return a CT in RAS for voxels of 4 mm, with a spine, and its mask: a liver of 1,000 voxels and a spleen."""
    section = np.where(np.hypot(GRID_X / 38, GRID_Y / 28) < 1, 40, -1000)
    section[np.hypot(GRID_X, GRID_Y + 14) < 4] = 600
    mask = np.zeros((80, 80, slice_count), np.uint8)
    mask[50:60, 35:45, 10:20] = 1
    mask[15:20, 30:35, 12:18] = 2
    return np.repeat(section[..., None], slice_count, 2).astype(np.int16), mask


def create_head():
    """Return a CT of a skull, and a mask that labels the brain as liver."""
    radius = np.hypot(GRID_X, GRID_Y)[..., None].repeat(25, 2)
    array = np.select([radius < 19, radius < 21, radius < 22], [30, 900, 40], -1000)
    return array, (radius < 17).view(np.uint8)


def create_trunk_with_head(trunk_slice_count):
    """Return the image and the mask of `create_trunk`, continued by those of `create_head`."""
    return [np.concatenate(arrays, 2) for arrays in zip(create_trunk(trunk_slice_count), create_head(), strict=True)]


def create_ct_image(array, spacing_mm=4):
    return create_volume(Path("ct"), array, np.diag([spacing_mm, spacing_mm, spacing_mm, 1]))


def measure_organs(array, mask, spacing_mm=4):
    return measure_by_key(mask, create_ct_image(array, spacing_mm), ORGAN_CLASSES, CT_SETTINGS)


def create_cone_cine(frame_count=12):
    """Return the image and mask of a cone with an ejection fraction of 40%, in a myocardium of constant volume."""
    relative_volumes = 1 - 0.2 * (1 - np.cos(2 * np.pi * np.arange(frame_count) / frame_count))
    squared_cavity_radii = 200 * np.linspace(1, 0.1, 8)[:, None] * relative_volumes
    squared_radii = (GRID_X**2 + GRID_Y**2)[..., None, None]
    mask = (squared_radii < squared_cavity_radii + 100).astype(np.uint8) + (squared_radii < squared_cavity_radii)
    noise = np.random.default_rng(0).normal(0, 4, mask.shape)
    static_chest = (200 + 3 * GRID_X)[..., None, None]
    return np.choose(mask, [static_chest, 80, 400]) + noise, mask


def measure_cone_cine(array, mask):
    image = create_volume(Path("cine"), array, np.diag([2, 2, 10, 1]))
    return measure_by_key(mask, image, ["background", "myocardium", "left ventricle"], MRI_SETTINGS)


def create_heart_mask(contraction):
    """Return a label map of 2 x 2 x 10 mm voxels, base first. `contraction` is 0 at end-diastole, 1 at end-systole."""
    x, y, z = np.ogrid[-40:40, -24:24, :8]
    taper = np.sqrt(1 - (z / 7.3) ** 2)
    cavity_radius = 13 - 4 * contraction
    right_radius = (14 - 3 * contraction) * (1 - z / 8)
    mask = np.zeros((80, 48, 8), np.uint8)
    mask[(np.hypot(x + 24, y) < right_radius) & (z >= round(contraction))] = 1
    mask[np.hypot(x - 8, y) < np.hypot(cavity_radius, 11) * taper] = 2
    mask[np.hypot(x - 8, y) < cavity_radius * taper] = 3
    return mask


def compute_contractions(frame_count):
    """Return one cardiac cycle: ejection until 35%, rapid filling, diastasis, and atrial contraction."""
    times = [0, 0.04, 0.2, 0.3, 0.35, 0.42, 0.6, 0.85, 0.95, 1]
    return np.interp(np.arange(frame_count) / frame_count, times, [0, 0.04, 0.7, 0.96, 1, 0.93, 0.3, 0.22, 0.03, 0])


def create_cine_mask(frame_count):
    return np.stack([create_heart_mask(contraction) for contraction in compute_contractions(frame_count)], axis=-1)


def measure_heart(mask, spacing=(2, 2, 10)):
    """Return the rows of `mask` on a constant image, as a record stores them."""
    image = create_volume(Path("heart"), np.full(mask.shape, 100.0), np.diag([*spacing, 1]))
    return json.loads(json.dumps(measure_structures(mask, image, HEART_CLASSES, MRI_SETTINGS)))


def measure_phase_pair(slices=np.s_[:], slice_step=1, spacing=(2, 2, 10)):
    """Return the rows of end-diastole and those of end-systole."""
    return [measure_heart(create_heart_mask(phase)[:, :, slices][:, :, ::slice_step], spacing) for phase in (0, 1)]


def get_left_ventricle_row(rows, measure_name="ejection fraction"):
    return next(row for row in rows if (row["structure"], row["measure"]) == ("left ventricle", measure_name))
