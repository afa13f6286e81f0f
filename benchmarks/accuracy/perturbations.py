"""Simulated artifacts and acquisition differences that occur in clinical images."""

from collections.abc import Callable
from typing import NamedTuple

import nibabel as nib
import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

_CUBE_SIZE = 96  # voxels
_CUBE_SIZE_MM = 192
_UNENHANCED_HU = 45
_MIN_BONE_HU = 200


class LabeledImage(NamedTuple):
    """An image with its label map.

    Attributes:
        image: an RGB image of shape (H, W, 3), or a volume of shape (X, Y, Z).
        label: the class indices on the same grid.
        affine: for a volume, the matrix from voxel indices to RAS coordinates in mm.
    """

    image: np.ndarray
    label: np.ndarray
    affine: np.ndarray | None = None


def add_scanner_frame(case: LabeledImage) -> LabeledImage:
    """Pad an ultrasound image with a black frame and text, as in a scanner screenshot."""
    margins = [(length // 3, length // 2) for length in case.label.shape]
    image = Image.fromarray(np.pad(case.image, [*margins, (0, 0)]))
    ImageDraw.Draw(image).text((10, 10), "BREAST  12 MHz\nGAIN 54\nDEPTH 4.0 cm", "white", font_size=18)
    return LabeledImage(np.array(image), np.pad(case.label, margins))


def add_calipers(case: LabeledImage) -> LabeledImage:
    """Draw measurement calipers across the lesion along both axes."""
    image = Image.fromarray(case.image)
    draw = ImageDraw.Draw(image)
    coordinates = np.argwhere(case.label)
    for axis in range(2):
        endpoints = coordinates[[coordinates[:, axis].argmin(), coordinates[:, axis].argmax()], ::-1]
        for x, y in np.linspace(*endpoints, 20).tolist():
            draw.circle((x, y), 1, "white")
        for x, y in endpoints.tolist():
            draw.text((x, y), "+", "yellow", anchor="mm", font_size=28)
    return case._replace(image=np.array(image))


def add_doppler_overlay(case: LabeledImage) -> LabeledImage:
    """Draw a color Doppler box around the lesion, with red and blue flow signals."""
    image = Image.fromarray(case.image)
    draw = ImageDraw.Draw(image)
    generator = np.random.default_rng(0)
    coordinates = np.argwhere(case.label)[:, ::-1]
    top_left = coordinates.min(0) - 30
    bottom_right = coordinates.max(0) + 30
    draw.rectangle([*top_left.tolist(), *bottom_right.tolist()], outline="yellow", width=2)
    for color in ("red", "blue") * 4:
        draw.circle(generator.uniform(top_left, bottom_right).tolist(), generator.uniform(3, 10), color)
    return case._replace(image=np.array(image))


def add_vignette(case: LabeledImage) -> LabeledImage:
    """Darken the image outside a dermatoscope's circular field of view, which contains the whole lesion."""
    row_offsets, column_offsets = (np.arange(length) - length / 2 for length in case.label.shape)
    distances = np.hypot(row_offsets[:, None], column_offsets)
    radius = max(0.45 * max(distances.shape), distances[case.label > 0].max())
    attenuation = np.clip(1 - (distances[..., None] - radius) / 20, 0, 1)
    return case._replace(image=(case.image * attenuation).astype(np.uint8))


def crop_to_lesion(case: LabeledImage) -> LabeledImage:
    """Crop to the lesion's bounding box, with a margin of 10%."""
    coordinates = np.argwhere(case.label)
    margins = np.ptp(coordinates, axis=0) // 10
    starts = (coordinates.min(0) - margins).clip(0)
    stops = coordinates.max(0) + margins + 1
    region = tuple(map(slice, starts, stops, strict=True))
    return LabeledImage(case.image[region], case.label[region])


def add_yellow_cast(case: LabeledImage) -> LabeledImage:
    """Attenuate the green and blue channels, as under warm illumination."""
    return case._replace(image=(case.image * [1, 0.9, 0.7]).astype(np.uint8))


def add_hairs(case: LabeledImage) -> LabeledImage:
    """Draw 20 dark quadratic Bézier curves."""
    image = Image.fromarray(case.image)
    t = np.linspace(0, 1, 30)[:, None]
    for start, control, end in np.random.default_rng(0).uniform(0, image.size, (20, 3, 2)):
        curve = (1 - t) ** 2 * start + 2 * t * (1 - t) * control + t**2 * end
        ImageDraw.Draw(image).line(curve.ravel().tolist(), (50, 35, 30), width=2)
    return case._replace(image=np.array(image))


def add_bright_artifact(case: LabeledImage) -> LabeledImage:
    """Set a square in every slice to 10 times the maximum intensity."""
    image = case.image.astype(np.float32)
    image[20:40, 20:40] = 10 * image.max()
    return case._replace(image=image)


def resample_isotropically(case: LabeledImage) -> LabeledImage:
    """Resample to a cube around the label, with isotropic voxels and with the slices along the first axis."""
    assert case.affine is not None
    matrix = np.diag(_CUBE_SIZE_MM / _CUBE_SIZE / nib.affines.voxel_sizes(case.affine))[:, [1, 2, 0]]
    offset = np.argwhere(case.label).mean(0) - matrix @ np.full(3, _CUBE_SIZE / 2)

    def resample_volume(volume: np.ndarray, order: int) -> np.ndarray:
        return ndimage.affine_transform(volume, matrix, offset, (_CUBE_SIZE,) * 3, order=order, mode="grid-constant")

    image = resample_volume(case.image.astype(np.float32), order=1)
    label = resample_volume(case.label, order=0)
    return LabeledImage(image, label, case.affine @ nib.affines.from_matvec(matrix, offset))


def rotate_slices(case: LabeledImage) -> LabeledImage:
    """Rotate each slice by 45 degrees, as for a patient who lies obliquely."""
    image = ndimage.rotate(case.image, 45, order=1, cval=float(case.image.min()))
    return case._replace(image=image, label=ndimage.rotate(case.label, 45, order=0))


def remove_contrast_enhancement(case: LabeledImage) -> LabeledImage:
    """Reduce the enhancement of soft tissue to a fifth. Bone and the brightest unlabeled vessels are unchanged."""
    image = case.image
    is_enhanced = (image > _UNENHANCED_HU) & ((image < _MIN_BONE_HU) | (case.label > 0))
    unenhanced = _UNENHANCED_HU + 0.2 * (image - _UNENHANCED_HU)
    return case._replace(image=np.where(is_enhanced, unenhanced, image).astype(np.float32))


# For each bundle, its perturbations by their row names in the tables.
PERTURBATIONS: dict[str, dict[str, Callable[[LabeledImage], LabeledImage]]] = {
    "fm_unet_busi": {
        "unchanged": lambda case: case,
        "screen frame": add_scanner_frame,
        "callipers": add_calipers,
        "doppler": add_doppler_overlay,
    },
    "fm_unet_isic": {
        "unchanged": lambda case: case,
        "dark corners": add_vignette,
        "close up": crop_to_lesion,
        "yellow light": add_yellow_cast,
        "hairs": add_hairs,
    },
    "fif_unet_acdc": {"bright spot": add_bright_artifact, "equal spacing": resample_isotropically},
    "fif_unet_synapse": {"rolled": rotate_slices, "without contrast": remove_contrast_enhancement},
}
