"""Streaming reader and writer for NIfTI-1 and NIfTI-2 files."""

import gzip
import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import nibabel as nib
import numpy as np
from isal import igzip

from bundles.io.image import MAX_VOXELS, MedicalImage, check_size, create_volume
from bundles.utils.errors import InputError, wrap_read_errors

_CHUNK_VOXEL_COUNT = 2**22  # decoding in chunks avoids a second copy of the volume and a float64 copy
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # NIfTI's unit codes for meters and microns
_SPATIAL_UNIT_BITS = 0b111
_GEOMETRY_FIELDS = (
    *("dim", "pixdim", "xyzt_units", "toffset", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


def read_nifti(path: Path) -> MedicalImage:
    """Read a `.nii` or `.nii.gz` file.

    Returns:
        The volume, as float32 if it is scaled or stored in more than 16 bits, and otherwise in the stored dtype.

    Raises:
        InputError: if the file cannot be decoded, is too large, or has color or complex voxels.
    """
    with wrap_read_errors(path, "NIfTI"), _open_nifti(path) as file:
        prefix = file.read(nib.Nifti2Header.sizeof_hdr)
        raw_header = _parse_raw_header(prefix)
        has_pixdim = _has_nonzero_pixdim(raw_header)  # nibabel's checks replace a zero with 1
        header: Any = type(raw_header)(raw_header.binaryblock, raw_header.endianness)
        check_size(path, header.get_data_shape(), MAX_VOXELS)
        if header.get_data_dtype().kind not in "iuf":
            raise InputError(path, "has color or complex voxels, expected one real value per voxel.")
        array = _read_voxels(file, prefix, header)
        file.read(1)  # gzip verifies its checksum at the end of the stream
    return _create_image(path, array, header, has_pixdim)


def read_nifti_header(path: Path) -> Any:
    """Read the nibabel header of a `.nii` or `.nii.gz` file, without extensions.

    Raises:
        InputError: if the header cannot be decoded.
    """
    with wrap_read_errors(path, "NIfTI"), _open_nifti(path) as file:
        raw_header = _parse_raw_header(file.read(nib.Nifti2Header.sizeof_hdr))
        raw_header.check_fix()
        return raw_header


def compute_affine(header: Any) -> np.ndarray:
    """Return the affine from voxel indices to RAS in mm."""
    affine = header.get_best_affine()
    if np.allclose(np.linalg.norm(affine[:3, :3], axis=0), 1, atol=1e-4):
        affine[:3, :3] *= header["pixdim"][1:4]  # ACDC's affines hold only unit direction vectors
    affine[:3] *= _MM_PER_UNIT.get(int(header["xyzt_units"]) & _SPATIAL_UNIT_BITS, 1.0)
    return affine


def convert_nibabel_image(nibabel_image: nib.Nifti1Pair) -> MedicalImage:
    """Convert a nibabel image, with the geometry that `read_nifti` would derive from its header."""
    path = Path(nibabel_image.get_filename() or "image")
    with wrap_read_errors(path, "NIfTI"):
        return _create_image(path, np.asanyarray(nibabel_image.dataobj), nibabel_image.header, has_pixdim=True)


def write_nifti(file: IO[bytes], mask: np.ndarray, image: MedicalImage, description: str) -> None:
    """Write a mask as gzip-compressed NIfTI.

    Args:
        file: binary file to write to.
        mask: uint8 array with the shape `image.shape`.
        image: source of the geometry. Its other header fields are not copied, because they can identify a patient.
        description: text for the `descrip` field, at most 80 bytes.
    """
    _write_volumes(file, _create_output_header(image, description, slope=1), [mask])


def write_nifti_probabilities(
    file: IO[bytes], volumes: Iterable[np.ndarray], volume_count: int, image: MedicalImage, description: str
) -> None:
    """Write quantized probability maps along an additional axis. The header scales them to [0, 1].

    Args:
        file: binary file to write to.
        volumes: uint8 arrays with the shape `image.shape`, in which 255 is probability 1.
        volume_count: number of `volumes`.
        image: source of the geometry.
        description: text for the `descrip` field, at most 80 bytes.
    """
    header = _create_output_header(image, description, slope=1 / 255)
    zooms = (*header.get_zooms(), 1, 1)[: len(image.shape)]
    header.set_data_shape((*image.shape, volume_count))
    header.set_zooms((*zooms, 1))
    _write_volumes(file, header, volumes)


def _open_nifti(path: Path) -> IO[bytes] | gzip.GzipFile:
    """Open a file for reading, with decompression if its name ends in `.gz`."""
    return igzip.open(path) if path.name.lower().endswith(".gz") else path.open("rb")


def _parse_raw_header(prefix: bytes) -> Any:
    """Parse the first bytes of a file as a NIfTI-1 or NIfTI-2 header, without nibabel's checks and repairs."""
    header_class = nib.Nifti2Header if nib.Nifti2Header.may_contain_header(prefix) else nib.Nifti1Header
    return header_class(prefix[: header_class.sizeof_hdr], check=False)


def _has_nonzero_pixdim(header: Any) -> bool:
    """Return whether `pixdim` defines the in-plane spacing and, for several slices, the slice spacing."""
    has_multiple_slices = header["dim"][0] > 2 and header["dim"][3] > 1
    spatial_dims = 3 if has_multiple_slices else 2
    return bool((header["pixdim"][1 : 1 + spatial_dims] != 0).all())


def _create_image(path: Path, array: np.ndarray, header: Any, has_pixdim: bool) -> MedicalImage:
    """Combine voxels with the geometry of their header."""
    with wrap_read_errors(path, "NIfTI"):
        affine = compute_affine(header)
    return create_volume(
        path,
        array,
        affine,
        header=header,
        has_orientation=bool(header["sform_code"] or header["qform_code"]),
        has_spacing=has_pixdim or bool(header["sform_code"]),
        slice_axis=header.get_dim_info()[2],
    )


def _read_voxels(file: IO[bytes] | gzip.GzipFile, prefix: bytes, header: Any) -> np.ndarray:
    """Decode and scale the voxels. `prefix` holds the bytes that were already read from `file`."""
    stored_dtype = header.get_data_dtype()
    shape = header.get_data_shape()
    slope, intercept = header.get_slope_inter()
    is_scaled = slope is not None and (slope, intercept) != (1, 0)
    dtype = np.float32 if is_scaled or stored_dtype.itemsize > 2 else stored_dtype.newbyteorder("=")
    voxels = np.empty(math.prod(shape), dtype)

    data_offset = max(header.get_data_offset(), header.single_vox_offset)
    file.read(max(data_offset - len(prefix), 0))

    def read_chunk(start: int) -> np.ndarray:
        buffered_bytes = b"" if start else prefix[data_offset:]
        voxel_count = min(_CHUNK_VOXEL_COUNT, len(voxels) - start)
        byte_count = max(voxel_count * stored_dtype.itemsize - len(buffered_bytes), 0)
        return np.frombuffer(buffered_bytes + file.read(byte_count), stored_dtype, voxel_count)

    # A single thread decompresses the chunks in order, while this one converts them.
    starts = range(0, len(voxels), _CHUNK_VOXEL_COUNT)
    with ThreadPoolExecutor(1) as executor:
        for start, chunk in zip(starts, executor.map(read_chunk, starts, buffersize=2), strict=True):
            voxels[start : start + len(chunk)] = chunk * slope + intercept if is_scaled else chunk
    return voxels.reshape(shape, order="F")


def _write_volumes(file: IO[bytes], header: Any, volumes: Iterable[np.ndarray]) -> None:
    """Write `header` and `volumes` in Fortran order as one gzip stream."""
    with igzip.IGzipFile("", "wb", 1, file, mtime=0) as gzip_file:
        header.write_to(gzip_file)
        for volume in volumes:
            for chunk in volume.T:
                gzip_file.write(chunk.tobytes())


def _create_output_header(image: MedicalImage, description: str, slope: float) -> Any:
    """Return a header for uint8 data on the grid of `image`."""
    header = _create_geometry_header(image) if image.header is None else _copy_geometry_fields(image)
    header.set_data_dtype(np.uint8)
    header.set_slope_inter(slope, 0)
    header.set_data_offset(header.single_vox_offset)
    header["descrip"] = description.encode()
    return header


def _copy_geometry_fields(image: MedicalImage) -> Any:
    """Return a new header with only the geometry fields of `image.header`."""
    header = type(image.header)()
    for field_name in _GEOMETRY_FIELDS:
        header[field_name] = image.header[field_name]
    if image.channels > 1:
        header.set_data_shape(image.shape)
    return header


def _create_geometry_header(image: MedicalImage) -> Any:
    """Return a NIfTI-1 header with the shape and affine of `image`."""
    header: Any = nib.Nifti1Header()
    header.set_data_shape(image.shape)
    header.set_qform(image.affine, "scanner")
    header.set_sform(image.affine, "scanner")
    header.set_xyzt_units("mm")
    return header
