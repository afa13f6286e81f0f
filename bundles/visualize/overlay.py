"""Draw masks on images."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from bundles.io.gantry_tilt import restore_shear
from bundles.io.image import MedicalImage
from bundles.io.writers.colors import get_class_color
from bundles.models.recipe import Preprocessing
from bundles.transforms.modality import compute_mri_range
from bundles.transforms.slice_orientation import SliceOrientation
from bundles.utils.masks import compute_bounding_box
from bundles.visualize.raster import apply_window, draw_caption, resize_mask, resize_pixels, stack_horizontally

PANEL_SIZE = 384  # longer edge, in pixels
_FILL_OPACITY = 0.3
_MAX_SAMPLE_COUNT = 4
_PALETTE = bytes(3) + b"".join(bytes.fromhex(get_class_color(class_index)[1:]) for class_index in range(1, 256))


def draw_overlay(image: Image.Image, mask: np.ndarray) -> Image.Image:
    """Return an RGB copy of `image` with each class filled translucently and outlined.

    Args:
        image: grayscale or RGB image.
        mask: uint8 class indices in the shape of `image`.
    """
    result = image.convert("RGB")
    bounding_box = compute_bounding_box(mask)
    if bounding_box is None:
        return result
    rows, columns = bounding_box
    padded = np.pad(mask, 1, "edge")[rows.start : rows.stop + 2, columns.start : columns.stop + 2]
    region = padded[1:-1, 1:-1]
    neighbors = (padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:])
    is_boundary = np.any([region != neighbor for neighbor in neighbors], 0)
    alpha = (region > 0) * np.where(is_boundary, np.uint8(255), np.uint8(255 * _FILL_OPACITY))
    colors = Image.fromarray(region)
    colors.putpalette(_PALETTE)
    result.paste(colors, (columns.start, rows.start), Image.fromarray(alpha))
    return result


def render_panel(pixels: np.ndarray, mask: np.ndarray, spacing: Sequence[float], size: int = PANEL_SIZE) -> Image.Image:
    """Render one slice with its mask, at its physical aspect ratio.

    Args:
        pixels: uint8 intensities of shape (H, W) or (H, W, 3). They may have a lower resolution than `mask`.
        mask: class indices of shape (H, W).
        spacing: height and width of a pixel of `mask`, in any unit.
        size: longer edge of the result, in pixels.
    """
    extent = np.multiply(mask.shape, spacing)
    height, width = (max(round(length), 1) for length in extent * size / extent.max())
    return draw_overlay(resize_pixels(pixels, height, width), resize_mask(mask, height, width))


def render_panels(image: MedicalImage, masks: Sequence[np.ndarray], settings: Preprocessing) -> list[list[Image.Image]]:
    """Render the same views of `image` with each of `masks`, in standard orientation.

    A volume is shown at the slice on which the masks have the most classes. A CT also gets a coronal view.

    Args:
        image: 2D image or volume. Only its first frame or channel is shown.
        masks: class indices on the grid of `image`.
        settings: provides the modality and the CT window.

    Returns:
        For each mask, a list of one or two panels.
    """
    if image.is_2d:
        region = get_display_region(image)
        return [[render_panel(image.array[region], mask[region], image.pixel_mm or (1, 1))] for mask in masks]
    orientation = SliceOrientation.from_image(image, settings.modality)
    slice_spacing, row_spacing, column_spacing = orientation.spacing
    volume = orientation.view_slices(image.array)[0]
    mask_volumes = [orientation.view_slices(restore_shear(mask, image))[0] for mask in masks]

    slice_index = select_representative_slice(np.maximum.reduce([mask[:, ::4, ::4] for mask in mask_volumes]))
    window = settings.window or compute_mri_range(volume[slice_index])
    pixels = apply_window(volume[slice_index], *window)
    views = [[render_panel(pixels, mask[slice_index], (row_spacing, column_spacing))] for mask in mask_volumes]
    if settings.modality != "ct":
        return views

    if len(volume) > 1:
        coronal_union = np.maximum.reduce([mask[:, :, ::4].swapaxes(0, 1) for mask in mask_volumes])
        row_index = select_representative_slice(coronal_union)
        pixels = apply_window(volume[::-1, row_index], *window)
        for panels, mask in zip(views, mask_volumes, strict=True):
            panels.append(render_panel(pixels, mask[::-1, row_index], (slice_spacing, column_spacing)))
    for panels in views:
        for panel in panels:
            draw_caption(panel, "R", (4, panel.height / 2), 18, "lm")
            draw_caption(panel, "L", (panel.width - 4, panel.height / 2), 18, "rm")
    return views


def render_sample_overlays(images: Tensor, labels: Tensor, outputs: Tensor | list[Tensor]) -> np.ndarray:
    """Render the first samples of a training batch, with their labels above and their predictions below.

    Args:
        images: shape (B, C, H, W).
        labels: class indices of shape (B, 1, H, W).
        outputs: logits of shape (B, classes or 1, H, W), or a list that starts with them.

    Returns:
        uint8 RGB pixels of shape (2 * H, samples * W, 3).
    """
    logits = (outputs if isinstance(outputs, Tensor) else outputs[0]).detach()
    predictions = logits[:, 0] > 0 if logits.shape[1] == 1 else logits.argmax(1)
    intensities = images[:_MAX_SAMPLE_COUNT].mean(1).cpu().numpy()
    backgrounds = [
        Image.fromarray(pixels) for pixels in apply_window(intensities, intensities.min(), intensities.max())
    ]
    rows = []
    for masks in (labels[:, 0].round(), predictions):
        mask_arrays = masks.to(torch.uint8).cpu().numpy()
        overlays = [draw_overlay(background, mask) for background, mask in zip(backgrounds, mask_arrays, strict=False)]
        rows.append(np.asarray(stack_horizontally(overlays)))
    return np.concatenate(rows)


def get_display_region(image: MedicalImage) -> tuple[slice, slice]:
    """Return the rows and columns of a 2D image to show. A scanner prints the patient's name outside its ROI."""
    return image.region or np.s_[:, :]


def select_representative_slice(mask: np.ndarray) -> int:
    """Return the index of the slice with the most classes, then the largest foreground, then nearest the center.

    Args:
        mask: class indices of shape (slice, H, W).
    """
    ranks = []
    for index, mask_slice in enumerate(mask):
        pixel_counts = np.bincount(mask_slice[mask_slice > 0])
        ranks.append((np.count_nonzero(pixel_counts), pixel_counts.sum(), -abs(index - len(mask) // 2)))
    return ranks.index(max(ranks))
