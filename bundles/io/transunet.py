"""Reader for TransUNet's preprocessed Synapse files: `.npz` slices and `.h5` volumes."""

import zipfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from bundles.io.image import LPS_TO_RAS, MAX_VOXELS, ImageSource, MedicalImage, check_size, create_volume, get_suffix
from bundles.utils.errors import InputError, wrap_read_errors

# These files map this range of Hounsfield units to [0, 1].
_MIN_HU = -125
_MAX_HU = 275
# The files store no spacing. These values are typical of the Synapse dataset.
_FIELD_OF_VIEW_MM = 390.0
_SLICE_SPACING_MM = 3.0


def read_transunet(source: ImageSource, key: str = "image") -> MedicalImage:
    """Read a volume from one `.h5` file or from one `.npz` file for each slice.

    Args:
        source: files of the volume, in slice order.
        key: "image", which is converted to Hounsfield units, or "label".

    Raises:
        InputError: if a file is unreadable, the slices differ in shape, or image values are outside [0, 1].
    """
    chunks = [_read_array(path, key) for path in source.files]
    if len({chunk.shape[1:] for chunk in chunks}) > 1:
        raise InputError(source.path, "has slices of different sizes.")
    array = np.moveaxis(np.concatenate(chunks), 0, -1)
    if key == "image":
        if array.min() < -0.01 or array.max() > 1.01:
            raise InputError(
                source.path,
                f"has values from {array.min():g} to {array.max():g}, expected 0 to 1 in a TransUNet file.",
            )
        array = array * (_MAX_HU - _MIN_HU) + _MIN_HU
    pixel_mm = _FIELD_OF_VIEW_MM / array.shape[0]
    affine = LPS_TO_RAS @ np.diag([pixel_mm, pixel_mm, _SLICE_SPACING_MM, 1])
    return create_volume(source.path, array, affine, has_spacing=False)


def _read_array(path: Path, key: str) -> np.ndarray:
    """Return the array `key` of one file as float32, with shape (slices, X, Y)."""
    with wrap_read_errors(path, "a TransUNet file"):
        if get_suffix(path) == ".npz":
            with zipfile.ZipFile(path) as archive:
                check_size(path, [archive.getinfo(f"{key}.npy").file_size // 4], MAX_VOXELS)
            with np.load(path) as arrays:
                array = arrays[key]
        elif not find_spec("h5py"):
            raise InputError(path, "requires h5py, which has no build for Python 3.15. Use Python 3.14.")
        else:
            import h5py

            with h5py.File(path) as file:
                check_size(path, file[key].shape, MAX_VOXELS)
                array = file[key][()]
        return array.reshape(-1, *array.shape[-2:]).astype(np.float32, copy=False)
