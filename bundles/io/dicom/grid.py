"""Fitting of a regular grid to DICOM slices with non-uniform spacing, gantry tilt or in-plane shifts."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bundles.io.image import LPS_TO_RAS, MAX_VOXELS, MedicalImage, QualityFlag, check_size
from bundles.utils.errors import InputError

_MAX_GAP_MM = 15.0  # widest gap that is interpolated, unless a single missing slice leaves a wider one
_SNAP_FRACTION = 0.2  # a slice within this fraction of the spacing from a grid plane is copied, not interpolated


@dataclass(frozen=True)
class RegularGrid:
    """A regular grid through a stack of slices. Gantry tilt shears the grid, so that no slice needs resampling.

    Attributes:
        affine: 4x4 matrix from voxel indices to RAS in mm.
        source_indices: slice index for each grid plane. A fractional index interpolates two adjacent slices.
        shifts: integer offset of each slice from the grid, as (columns, rows), with shape (slices, 2).
        acquired_positions: see `MedicalImage`.
        quality_flags: warnings about interpolated gaps.
    """

    affine: np.ndarray
    source_indices: np.ndarray
    shifts: np.ndarray
    acquired_positions: tuple[float, ...]
    quality_flags: tuple[QualityFlag, ...]

    def resample_slices(self, path: Path, slices: np.ndarray) -> np.ndarray:
        """Resample acquired slices to the grid.

        Args:
            path: name of the volume in error messages.
            slices: array with shape (frames, slices, rows, columns). It may be modified in place.

        Returns:
            Array of the same dtype, with shape (frames, grid planes, rows, columns).

        Raises:
            InputError: if the result would be too large.
        """
        frame_count, slice_count, row_count, column_count = slices.shape
        for slice_index in np.flatnonzero(self.shifts.any(1)).tolist():
            column_shift, row_shift = self.shifts[slice_index]
            rows = (np.arange(row_count) - row_shift).clip(0, row_count - 1)
            columns = (np.arange(column_count) - column_shift).clip(0, column_count - 1)
            slices[:, slice_index] = slices[:, slice_index][:, rows][:, :, columns]
        if np.array_equal(self.source_indices, np.arange(slice_count)):
            return slices

        shape = (frame_count, len(self.source_indices), row_count, column_count)
        check_size(path, shape[::-1], MAX_VOXELS)
        resampled_slices = np.empty(shape, slices.dtype)
        for plane_index, source_index in enumerate(self.source_indices):
            lower_index = int(source_index)
            weight = np.float32(source_index % 1)
            plane = slices[:, lower_index]
            if weight:
                plane = plane * (1 - weight) + slices[:, lower_index + 1] * weight
                if slices.dtype.kind != "f":
                    plane = plane.round()
            resampled_slices[:, plane_index] = plane
        return resampled_slices


def fit_grid(path: Path, origins: np.ndarray, axes: np.ndarray, thickness: float) -> RegularGrid:
    """Fit a regular grid to slice positions.

    Args:
        path: name of the volume in error messages.
        origins: ImagePositionPatient of each slice (LPS, in mm), ascending along the normal, with shape (slices, 3).
        axes: 3x3 matrix whose columns are the step to the next column and to the next row in mm, and the unit normal.
        thickness: slice spacing in mm if there is only one slice.

    Raises:
        InputError: if a gap between slices is too wide to interpolate.
    """
    in_plane_offsets = np.linalg.solve(axes, (origins - origins[0]).T).T[:, :2]
    locations = origins @ axes[:, 2]
    distances = locations - locations[0]
    is_uniform = is_uniformly_spaced(locations)
    quality_flags: tuple[QualityFlag, ...] = ()
    if is_uniform:
        spacing = float(np.diff(locations).mean()) if len(locations) > 1 else thickness
        start = 0.0
        source_indices = np.arange(len(locations))
    else:
        gaps = np.diff(distances)
        regular_indices = _find_regular_gaps(gaps)
        quality_flags = _check_gaps(path, locations, gaps, regular_indices)
        start, spacing, source_indices = _fit_planes(distances, regular_indices)

    slope, intercept = _fit_tilt(in_plane_offsets, distances)
    shifts = np.rint(in_plane_offsets - intercept - distances[:, None] * slope).astype(int)
    affine = np.eye(4)
    affine[:3] = np.c_[axes * [1, 1, spacing], origins[0]]
    if slope.any() or intercept.any() or start:
        affine[:3, 2] += axes[:, :2] @ slope * spacing
        affine[:3, 3] += axes @ [*(intercept + slope * start), start]
    is_resampled = not is_uniform or shifts.any()
    acquired_positions = tuple(((distances - start) / spacing).tolist()) if is_resampled else ()
    return RegularGrid(LPS_TO_RAS @ affine, source_indices, shifts, acquired_positions, quality_flags)


def compute_plane_affines(affine: np.ndarray, image: MedicalImage) -> list[np.ndarray]:
    """Map the label of one acquired slice to the planes of a resampled volume.

    Args:
        affine: 4x4 matrix from the label's voxel indices to RAS in mm.
        image: volume that the label belongs to.

    Returns:
        `affine` translated to each grid plane whose nearest acquired slice is the label's. `[affine]` if `image` was
        not resampled or the label is not on an acquired slice.
    """
    if not image.acquired_positions or image.affine is None:
        return [affine]
    x, y, z, _ = np.linalg.solve(image.affine, affine[:, 3])
    acquired_positions = np.array(image.acquired_positions)
    label_distances = np.abs(acquired_positions - z)
    if label_distances.min() > 0.05:
        return [affine]
    nearest_slice_indices = np.abs(np.arange(image.shape[2])[:, None] - acquired_positions).argmin(1)
    plane_indices = np.flatnonzero(nearest_slice_indices == label_distances.argmin())
    return [np.c_[affine[:, :3], image.affine @ [round(x), round(y), plane_index, 1]] for plane_index in plane_indices]


def is_uniformly_spaced(locations: np.ndarray) -> bool:
    """Return whether the ascending `locations` deviate from a uniform grid by at most 10% of its spacing."""
    gaps = np.diff(locations)
    return len(gaps) < 2 or bool(np.abs(np.cumsum(gaps - gaps.mean())).max() <= 0.1 * gaps.mean())


def _find_regular_gaps(gaps: np.ndarray) -> np.ndarray:
    """Return the indices of the gaps in runs of three equal gaps, or the index of the median gap if there is no run."""
    equals_next = np.isclose(gaps[1:], gaps[:-1], rtol=0.05)
    # Two equal gaps can be two missing slices, but three indicate the slice spacing.
    starts_run = equals_next[1:] & equals_next[:-1]
    if starts_run.any():
        return np.flatnonzero(np.convolve(starts_run, [1, 1, 1]))
    return np.argsort(gaps)[[(len(gaps) - 1) // 2]]


def _check_gaps(
    path: Path, locations: np.ndarray, gaps: np.ndarray, regular_indices: np.ndarray
) -> tuple[QualityFlag, ...]:
    """Return a quality flag if slices are missing, and raise `InputError` if a gap is too wide to interpolate."""
    insertion_indices = np.searchsorted(regular_indices, np.arange(len(gaps)))
    previous_spacings = gaps[regular_indices.take(insertion_indices - 1, mode="clip")]
    next_spacings = gaps[regular_indices.take(insertion_indices, mode="clip")]
    expected_gaps = np.maximum(previous_spacings, next_spacings)

    def format_gap(index: np.integer) -> str:
        return f"{gaps[index]:.3g} mm between the slices at {locations[index]:.1f} and {locations[index + 1]:.1f} mm"

    wide_indices = np.flatnonzero(gaps > np.maximum(_MAX_GAP_MM + 0.1, 2.2 * expected_gaps))
    if len(wide_indices):
        raise InputError(
            path, f"has a gap of {format_gap(wide_indices[0])}, too wide to interpolate. Add the missing slices."
        )
    missing_indices = np.flatnonzero(gaps > 1.6 * expected_gaps)
    if not len(missing_indices):
        return ()
    subject = f"{len(missing_indices)} gaps were" if len(missing_indices) > 1 else "A gap was"
    widest_index = missing_indices[gaps[missing_indices].argmax()]
    return (QualityFlag("gaps", f"{subject} interpolated from the adjacent slices, up to {format_gap(widest_index)}."),)


def _fit_planes(distances: np.ndarray, regular_indices: np.ndarray) -> tuple[float, float, np.ndarray]:
    """Return the start and spacing in mm, and the source indices, of a grid aligned with the finest run of slices."""
    gaps = np.diff(distances)
    finest_indices = regular_indices[gaps[regular_indices] <= 1.05 * gaps[regular_indices].min()]
    spacing = float(gaps[finest_indices].mean())
    anchor = distances[finest_indices[0]]
    first_step = round(-anchor / spacing)
    last_step = round((distances[-1] - anchor) / spacing)
    plane_distances = anchor + spacing * np.arange(first_step, last_step + 1)
    source_indices = np.interp(plane_distances, distances, np.arange(len(distances)))
    nearest_indices = source_indices.round()
    is_near_slice = np.abs(plane_distances - distances[nearest_indices.astype(int)]) <= _SNAP_FRACTION * spacing + 1e-3
    return float(plane_distances[0]), spacing, np.where(is_near_slice, nearest_indices, source_indices)


def _fit_tilt(in_plane_offsets: np.ndarray, distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the slope (pixels per mm) and intercept (pixels) of a line through the offsets, robust to outliers."""
    if np.abs(in_plane_offsets).max() <= 0.5:
        return np.zeros(2), np.zeros(2)
    endpoint_slope = in_plane_offsets[-1] / distances[-1]
    if np.abs(in_plane_offsets - distances[:, None] * endpoint_slope).max() <= 0.25:
        return endpoint_slope, np.zeros(2)
    slope = np.median(np.diff(in_plane_offsets, axis=0) / np.diff(distances)[:, None], axis=0)
    residuals = in_plane_offsets - distances[:, None] * slope
    intercept = np.median(residuals, axis=0)
    is_inlier = np.abs(residuals - intercept).max(1) <= 0.25
    if is_inlier.mean() <= 0.5 or np.abs(slope * distances[-1]).max() <= 0.5:  # breath-hold shifts rather than tilt
        return np.zeros(2), np.median(in_plane_offsets, axis=0)
    return slope, intercept
