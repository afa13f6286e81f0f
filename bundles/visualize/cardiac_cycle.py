"""Render a cine at end-diastole and end-systole, with its volume curves."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from bundles.io.gantry_tilt import restore_shear
from bundles.io.image import MedicalImage
from bundles.io.writers.colors import get_class_color
from bundles.metrics.cardiac_cycle import PARTIAL_CYCLE
from bundles.metrics.cardiac_structures import LEFT_VENTRICLE
from bundles.metrics.measurement_rows import MeasurementRow
from bundles.transforms.modality import compute_mri_range
from bundles.transforms.slice_orientation import SliceOrientation
from bundles.utils.masks import BoundingBox, compute_bounding_box
from bundles.visualize.overlay import PANEL_SIZE, render_panel
from bundles.visualize.raster import apply_window, draw_caption, get_font, stack_horizontally, stack_vertically

_TILE_SIZE = 128
_MAX_TILE_COUNT = 9
_CROP_SCALE = 1.4  # edge of the crop, relative to the longer edge of the heart's bounding box
_VOLUME_AXIS_STEP_ML = 50
_PHASE_CAPTIONS = {"end-diastolic": "end-diastole", "end-systolic": "end-systole"}
_PARTIAL_CYCLE_CAPTIONS = {"end-diastolic": "largest cavity", "end-systolic": "smallest cavity"}


def render_cardiac_cycle(
    image: MedicalImage, mask: np.ndarray, classes: Sequence[str], rows: Sequence[MeasurementRow]
) -> Image.Image | None:
    """Render end-diastole above end-systole, each from base to apex, and the volume curves below them.

    Args:
        image: cine of shape (X, Y, Z, T).
        mask: class indices on the grid of `image`.
        classes: class names, starting with the background.
        rows: the measurements of `mask`.

    Returns:
        The montage, or None unless `rows` give the frame number of both phases.
    """
    phase_frames = {row["measure"].split()[0]: row["frame"] for row in rows if row["measure"].startswith("end-")}
    if not phase_frames or not all(phase_frames.values()):
        return None
    orientation = SliceOrientation.from_image(image, "mri")
    frames = orientation.view_slices(image.array)
    mask_frames = orientation.view_slices(restore_shear(mask, image))
    end_diastolic_mask = mask_frames[phase_frames["end-diastolic"] - 1]
    slice_indices = _select_slices_from_base_to_apex(end_diastolic_mask, classes.index(LEFT_VENTRICLE))
    crop = _compute_square_crop(end_diastolic_mask.any(0))
    window = compute_mri_range(frames[0][:, *crop])
    is_partial_cycle = any(row["flag"] == PARTIAL_CYCLE for row in rows)
    captions = _PARTIAL_CYCLE_CAPTIONS if is_partial_cycle else _PHASE_CAPTIONS

    montages = []
    for phase, frame_number in phase_frames.items():
        tiles = []
        for slice_index in slice_indices:
            index = (frame_number - 1, slice_index, *crop)
            pixels = apply_window(frames[index], *window)
            tiles.append(render_panel(pixels, mask_frames[index], orientation.spacing[1:], _TILE_SIZE))
        montage = stack_horizontally(tiles)
        draw_caption(montage, f"{captions[phase]}, frame {frame_number}, base to apex", (4, 2), 13, "la")
        montages.append(montage)
    plot = _plot_volume_curves(rows, classes, list(phase_frames.values()), max(montages[0].width, PANEL_SIZE))
    return stack_vertically([*montages, plot])


def _select_slices_from_base_to_apex(mask: np.ndarray, cavity_class_index: int) -> np.ndarray:
    """Return evenly spaced indices of the slices that have foreground in a mask of shape (slice, H, W)."""
    foreground_indices = np.flatnonzero(mask.any((1, 2)))
    tile_count = min(len(foreground_indices), _MAX_TILE_COUNT)
    slice_indices = foreground_indices[np.linspace(0, len(foreground_indices) - 1, tile_count).round().astype(int)]
    cavity_areas = np.count_nonzero(mask == cavity_class_index, axis=(1, 2))
    cavity_centroid = np.average(np.arange(len(mask)), weights=cavity_areas)
    # The cavity is widest near the base.
    return slice_indices[::-1] if cavity_centroid > slice_indices.mean() else slice_indices


def _compute_square_crop(foreground: np.ndarray) -> BoundingBox:
    """Return a square around the nonempty 2D `foreground`, clipped to the array."""
    bounding_box = compute_bounding_box(foreground)
    assert bounding_box is not None
    half_size = round(_CROP_SCALE / 2 * max(interval.stop - interval.start for interval in bounding_box))
    center = [(interval.start + interval.stop - 1) // 2 for interval in bounding_box]
    return tuple(slice(max(index - half_size, 0), index + half_size) for index in center)


def _plot_volume_curves(
    rows: Sequence[MeasurementRow], classes: Sequence[str], phase_frames: Sequence[int], width: int
) -> Image.Image:
    """Plot the volume of each structure against the frame number, with a vertical line at each phase."""
    volume_rows = [row for row in rows if row["measure"] == "volume"]
    frame_count = max(row["frame"] for row in volume_rows)
    max_volume_ml = max(row["value"] or 0 for row in volume_rows)
    axis_limit_ml = _VOLUME_AXIS_STEP_ML * (1 + max_volume_ml // _VOLUME_AXIS_STEP_ML)
    plot = Image.new("RGB", (width, 190))
    draw = ImageDraw.Draw(plot)

    def compute_position(frame_number: int, volume_ml: float) -> tuple[float, float]:
        return 60 + (width - 90) * (frame_number - 1) / (frame_count - 1), 165 - 150 * volume_ml / axis_limit_ml

    for volume_ml in (0, axis_limit_ml / 2, axis_limit_ml):
        start = compute_position(1, volume_ml)
        draw.line([start, compute_position(frame_count, volume_ml)], "#333333")
        draw.text((52, start[1]), f"{volume_ml:.0f} ml", "white", get_font(12), "rm")
    for frame_number in phase_frames:
        start = compute_position(frame_number, 0)
        draw.line([start, compute_position(frame_number, axis_limit_ml)], "#777777")
        draw.text((start[0], 170), f"frame {frame_number}", "white", get_font(12), "mt")
    for class_index, name in enumerate(classes[1:], 1):
        measured_rows = [row for row in volume_rows if row["structure"] == name and row["value"] is not None]
        points = [compute_position(row["frame"], row["value"]) for row in measured_rows]
        draw.line(points, get_class_color(class_index), 2, "curve")
    return plot
