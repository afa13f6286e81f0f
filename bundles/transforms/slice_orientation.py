"""The mapping from an image's array axes to a stack of slices in a standard orientation."""

from dataclasses import dataclass

import numpy as np

from bundles.io.image import MedicalImage
from bundles.io.orientation import get_axis_directions

_MAX_ISOTROPIC_SPACING_RATIO = 1.3  # largest to smallest voxel spacing
_SUPERIOR_AXIS = 2  # in RAS coordinates


@dataclass(frozen=True)
class SliceOrientation:
    """Axis permutation and flips that map an image's array to (slice, row, column).

    Axial slices are in radiological convention: anterior is at the top, and the patient's left is on the right.
    No inverse is needed, because a mask is allocated on the image's grid and written through the same view.

    Attributes:
        axes: the array axes that become the slice, row and column axis. Empty for a 2D image.
        flips: the array axes that are reversed.
        spacing: voxel spacing in mm along (slice, row, column).
    """

    axes: tuple[int, ...] = ()
    flips: tuple[int, ...] = ()
    spacing: tuple[float, ...] = (1.0, 1.0, 1.0)

    @classmethod
    def from_image(cls, image: MedicalImage, modality: str, header_only: bool = False) -> SliceOrientation:
        """Determine the orientation of an image.

        Args:
            image: 2D image or volume.
            modality: `"mri"` selects the acquired slices, at any obliquity. Other modalities select axial slices.
            header_only: select the slice axis of an MRI from only its spacing and shape. Image digests depend on the
                resulting axis order.
        """
        if image.affine is None:
            return cls()
        world_axes, directions = get_axis_directions(image, modality).T
        axes = np.argsort(-world_axes).tolist()  # superior, anterior, right
        if modality == "mri":
            slice_axis = _find_slice_axis(image, header_only)
            axes.remove(slice_axis)
            axes.insert(0, slice_axis)
        # Indices increase toward superior, posterior and left.
        expected_directions = np.where(world_axes == _SUPERIOR_AXIS, 1, -1)
        flips = [axis for axis in axes if directions[axis] != expected_directions[axis]]
        return cls(tuple(axes), tuple(flips), tuple(image.spacing[axis] for axis in axes))

    def view_slices(self, array: np.ndarray) -> np.ndarray:
        """Return a view of `array` with axes (frame, slice, row, column).

        Args:
            array: array on the image's grid. A volume's optional fourth axis is the frame. A 2D image's optional
                channel axis stays last.
        """
        if not self.axes:
            return array[None, None]
        frames = array if array.ndim == 4 else array[..., None]
        return np.flip(frames, self.flips).transpose(3, *self.axes)


def _find_slice_axis(image: MedicalImage, header_only: bool) -> int:
    """Return the array axis along which the slices of an MRI were acquired."""
    if 1 in image.shape[:3]:
        return image.shape.index(1)
    if max(image.spacing) > _MAX_ISOTROPIC_SPACING_RATIO * min(image.spacing):
        return int(np.argmax(image.spacing))
    shortest_axis = 2 - int(np.argmin(image.shape[2::-1]))  # reversed, so that the last axis wins a tie
    if header_only:
        return shortest_axis
    return _find_isotropic_slice_axis(image, shortest_axis)


def _find_isotropic_slice_axis(image: MedicalImage, shortest_axis: int) -> int:
    """Return the slice axis that the file declares, or else the axis along which slices were interpolated."""
    if image.slice_axis is not None:
        return image.slice_axis
    smallest_size, middle_size, _ = sorted(image.shape[:3])
    if smallest_size < max(middle_size / 4, 16):
        return shortest_axis
    volume = image.array if image.array.ndim == 3 else image.array[..., 0]
    roughness = [_compute_roughness(volume, axis) for axis in range(3)]
    smoothest_axis, second_smoothest_axis, _ = np.argsort(roughness).tolist()
    if roughness[smoothest_axis] < 0.6 * roughness[second_smoothest_axis]:
        return smoothest_axis
    if image.shape[0] == image.shape[1]:  # slices are usually square, and stored along the last axis
        return 2
    return shortest_axis if smallest_size < 0.75 * middle_size else 2


def _compute_roughness(volume: np.ndarray, axis: int) -> float:
    """Return the median absolute second difference along `axis`, over a sample of the voxels brighter than the mean."""
    profiles = np.moveaxis(volume, axis, -1)
    row_stride, column_stride = (max(size // 24, 1) for size in profiles.shape[:2])
    profiles = profiles[::row_stride, ::column_stride].astype(np.float32)
    is_tissue = profiles[..., 1:-1] >= profiles.mean()
    second_differences = np.abs(np.diff(profiles, 2))[is_tissue]
    return float(np.median(second_differences)) if second_differences.size else 0.0
