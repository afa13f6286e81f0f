"""Orientations and textures of volumes, and assertions about their grids."""

from itertools import permutations, product

import numpy as np
import SimpleITK as sitk
from scipy import ndimage
from scipy.spatial.transform import Rotation

ORIENTATIONS = [np.c_[axes, signs] for axes in permutations(range(3)) for signs in product((1, -1), repeat=3)]


def create_rotated_affine(degrees):
    """Return the 4x4 rotation by the Euler angles `degrees` about x, y and z."""
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    return affine


def assert_same_grid(mask_path, image_path):
    """Assert that SimpleITK reads the same size, origin, spacing and direction from both files."""
    mask = sitk.ReadImage(str(mask_path))
    image = sitk.ReadImage(str(image_path))
    assert mask.GetSize() == image.GetSize()
    for getter_name in ("GetOrigin", "GetSpacing", "GetDirection"):
        np.testing.assert_allclose(getattr(mask, getter_name)(), getattr(image, getter_name)(), atol=1e-4)


def create_tissue_texture(shape):
    """Return float32 slices (first axis) of smooth noise with mean 300 and standard deviation 100."""
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=shape), (0, 1, 1))
    return (300 + 100 * noise / noise.std()).clip(0).astype(np.float32)
