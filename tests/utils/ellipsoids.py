"""DICOM series of an ellipsoid with a known center and volume."""

import numpy as np

from tests.utils.dicom_files import write_slice

CENTER_MM = np.array([48.0, 64, 60])  # LPS
RADII_MM = np.array([30.0, 26, 45])


def write_ellipsoid_series(directory, slice_positions, tilt_degrees, subdirectory_count=1):
    """Write a series with gantry tilt, distributed over subdirectories. All slices have one SOPInstanceUID."""
    for index, z in enumerate(slice_positions):
        position = (0, np.tan(np.radians(tilt_degrees)) * (z - CENTER_MM[2]), z)
        path = f"{directory}/{index % subdirectory_count}/{index}"
        write_slice(path, _create_ellipsoid_slice(position), position, SOPInstanceUID="1.2.3.4")


def _create_ellipsoid_slice(position):
    """Return values that are positive inside the ellipsoid and cross 0 smoothly, as with partial volume effects."""
    x, y = np.indices((48, 64)) * 2.0 + np.array(position[:2])[:, None, None]
    offsets = np.stack([x, y, np.full_like(x, position[2])], -1) - CENTER_MM
    return (1000 * (1 - np.linalg.norm(offsets / RADII_MM, axis=-1))).clip(-1000)
