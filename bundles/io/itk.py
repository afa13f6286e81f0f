"""SimpleITK-based I/O: NRRD and MetaImage volumes, and pixel decoding for other readers."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from bundles.io.image import LPS_TO_RAS, MAX_VOXELS, MedicalImage, check_size, create_volume
from bundles.io.itk_paths import create_itk_directory, open_itk_path
from bundles.io.raster import create_2d_image
from bundles.utils.errors import InputError, wrap_read_errors

_HEADER_BYTES = 2**18
_MM_PER_UNIT = {
    **dict.fromkeys(("", "?", "mm", "millimeter", "millimetre"), 1.0),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 10.0),
    **dict.fromkeys(("m", "meter", "metre"), 1000.0),
    **dict.fromkeys(("um", "µm", "μm", "micron", "micrometer", "micrometre"), 0.001),
}


def read_sitk_image(path: Path, format_name: str, max_voxel_count: int = MAX_VOXELS, image_io: str = "") -> Any:
    """Read a file as a `SimpleITK.Image`, after checking the size in its header.

    Args:
        path: file to read.
        format_name: name of the format in error messages.
        max_voxel_count: maximum number of voxels or pixels.
        image_io: name of the ITK ImageIO class, or "" to detect it.

    Raises:
        InputError: if the file is too large or cannot be decoded.
    """
    with wrap_read_errors(path, format_name), open_itk_path(path) as file_name:
        reader = sitk.ImageFileReader()
        reader.SetImageIO(image_io)
        reader.SetFileName(file_name)
        reader.ReadImageInformation()
        check_size(path, reader.GetSize(), max_voxel_count)
        check_size(path, (*reader.GetSize(), reader.GetNumberOfComponents()), MAX_VOXELS)
        return reader.Execute()


def read_itk_header(path: Path) -> Any:
    """Return a `SimpleITK.ImageFileReader` that has read the size and geometry of a file, but not its pixels.

    Raises:
        InputError: if ITK cannot read the header.
    """
    with wrap_read_errors(path, "an image"), open_itk_path(path) as file_name:
        reader = sitk.ImageFileReader()
        reader.SetFileName(file_name)
        reader.ReadImageInformation()
        return reader


def read_itk_plane_affine(path: Path) -> np.ndarray:
    """Return the 4x4 matrix from (column, row, frame) to RAS at which ITK places a 2D image or a clip.

    Raises:
        InputError: if ITK cannot read the header.
    """
    header = read_itk_header(path)
    affine = LPS_TO_RAS @ _create_affine(_get_axis_vectors(header), header.GetOrigin())
    is_singleton = np.equal((*header.GetSize(), 1)[:3], 1)  # a volume format can have its slice axis first
    affine[:, :3] = affine[:, np.argsort(is_singleton, kind="stable")]
    return affine


def read_pixels(path: Path, format_name: str, image_io: str, max_voxel_count: int = MAX_VOXELS) -> np.ndarray:
    """Return the result of `read_sitk_image` as an array, in SimpleITK's axis order (Z, Y, X)."""
    return sitk.GetArrayFromImage(read_sitk_image(path, format_name, max_voxel_count, image_io))


def encode_nrrd(array: np.ndarray, affine: np.ndarray, fields: dict[str, str]) -> bytes:
    """Encode a volume as a compressed NRRD file. ITK preserves a sheared affine in NRRD, but not in NIfTI.

    Args:
        array: voxels, with shape (X, Y, Z) or (X, Y, Z, T).
        affine: 4x4 matrix from voxel indices to RAS in mm.
        fields: key-value pairs for the header.
    """
    itk_image = sitk.GetImageFromArray(array.T, isVector=False)
    lps_affine = LPS_TO_RAS @ affine
    axis_vectors = np.eye(array.ndim)
    axis_vectors[:3, :3] = lps_affine[:3, :3]
    spacing = np.linalg.norm(axis_vectors, axis=0)
    itk_image.SetSpacing(spacing.tolist())
    itk_image.SetDirection((axis_vectors / spacing).ravel().tolist())
    itk_image.SetOrigin([*lps_affine[:3, 3].tolist(), 0][: array.ndim])
    for key, value in fields.items():
        itk_image.SetMetaData(key, value)
    with create_itk_directory() as directory:
        path = Path(directory, "volume.nrrd")
        sitk.WriteImage(itk_image, str(path), useCompression=True, compressionLevel=1)
        return path.read_bytes()


def read_itk(path: Path) -> MedicalImage:
    """Read a NRRD or MetaImage volume, and convert its geometry to RAS in mm.

    Raises:
        InputError: if the file cannot be decoded, is too large or has color voxels.
    """
    is_nrrd = path.suffix.lower() in (".nrrd", ".nhdr")
    if is_nrrd:
        itk_image = read_sitk_image(path, "NRRD", image_io="NrrdImageIO")
    else:
        itk_image = read_sitk_image(path, "MetaImage", image_io="MetaImageIO")
    array, affine = _extract_array_and_affine(path, itk_image)

    fields = _read_header_fields(path)
    spatial_dims = min(itk_image.GetDimension(), 3)
    has_spacing = _count_spacing_values(fields, is_nrrd) >= spatial_dims
    unit_scales = _parse_unit_scales(fields)[:spatial_dims]
    if None in unit_scales:
        has_spacing = False
    elif unit_scales:
        affine[:3] *= np.resize(np.array(unit_scales, float), 3)[:, None]
    ras_affine = _get_space_to_ras(itk_image) @ affine
    has_orientation = _has_orientation(fields, is_nrrd)
    return create_volume(path, array, ras_affine, has_orientation=has_orientation, has_spacing=has_spacing)


def convert_sitk_image(path: Path, itk_image: sitk.Image, is_2d: bool) -> MedicalImage:
    """Convert a SimpleITK image in memory. `path` names it in messages, and `is_2d` selects a 2D result."""
    if is_2d and itk_image.GetDimension() == 2:
        return create_2d_image(path, sitk.GetArrayFromImage(itk_image))
    array, affine = _extract_array_and_affine(path, itk_image)
    return create_volume(path, array, _get_space_to_ras(itk_image) @ affine)


def _extract_array_and_affine(path: Path, itk_image: sitk.Image) -> tuple[np.ndarray, np.ndarray]:
    """Return the voxels with the time axis last, and the affine in ITK's coordinates and the file's units."""
    dimension_count = itk_image.GetDimension()
    array = sitk.GetArrayFromImage(itk_image)
    if array.ndim > dimension_count:  # ITK reads a sequence of frames as a vector image
        if dimension_count != 3 or (array.shape[-1] in (3, 4) and array.dtype == np.uint8):
            raise InputError(path, "has color voxels, expected one real value per voxel.")
        array = np.moveaxis(array, -1, 0)
    array = array.T
    axis_vectors = _get_axis_vectors(itk_image)
    if dimension_count == 4 and not axis_vectors[:3, :3].any(axis=0).all():  # the time axis is not the last
        axis_order = np.argsort(~axis_vectors[:3].any(axis=0), kind="stable")
        axis_vectors = axis_vectors[:, axis_order]
        array = array.transpose(axis_order)
    return array, _create_affine(axis_vectors, itk_image.GetOrigin())


def _get_axis_vectors(itk_image: Any) -> np.ndarray:
    """Return the step along each axis of an ITK image or header, as the columns of a square matrix."""
    dimension_count = itk_image.GetDimension()
    return np.reshape(itk_image.GetDirection(), (dimension_count, dimension_count)) * itk_image.GetSpacing()


def _create_affine(axis_vectors: np.ndarray, origin: tuple[float, ...]) -> np.ndarray:
    """Return the 4x4 matrix for the spatial axes of a geometry with two to four dimensions."""
    spatial_dims = min(len(origin), 3)
    affine = np.eye(4)
    affine[:spatial_dims, :spatial_dims] = axis_vectors[:spatial_dims, :spatial_dims]
    affine[:spatial_dims, 3] = origin[:spatial_dims]
    return affine


def _has_orientation(fields: dict[str, str], is_nrrd: bool) -> bool:
    """Return whether the header fields define anatomical axis directions."""
    if is_nrrd:
        # Without an anatomical `space`, the directions have no anatomical meaning.
        return "space directions" in fields and fields.get("space", "").startswith(("r", "l"))
    has_direction_matrix = bool(fields.keys() & {"transformmatrix", "rotation", "orientation"})
    return has_direction_matrix or fields.get("anatomicalorientation") == "rai"


def _count_spacing_values(fields: dict[str, str], is_nrrd: bool) -> int:
    """Return the number of axes for which the header fields define a spacing or a direction vector."""
    if is_nrrd:
        spacing_text = fields.get("space directions") or fields.get("spacings", "")
    else:
        spacing_text = fields.get("elementspacing") or fields.get("elementsize", "")
    return len(re.findall(r"\(.*?\)|[-+.\de]*\d", spacing_text))


def _parse_unit_scales(fields: dict[str, str]) -> list[float | None]:
    """Return the length in mm of each unit in the header fields, or None for an unknown unit."""
    units_text = fields.get("space units") or fields.get("units") or fields.get("distanceunits", "")
    return [_MM_PER_UNIT.get(unit.removesuffix("s")) for unit in re.findall(r'[^\s"]+', units_text)]


def _get_space_to_ras(image: sitk.Image) -> np.ndarray:
    """Return the 4x4 matrix from the coordinates of `image` to RAS. ITK converts no NRRD space with time to LPS."""
    space = image.GetMetaData("NRRD_space") if image.HasMetaDataKey("NRRD_space") else ""
    if space == "right-anterior-superior-time":
        return np.eye(4)
    if space == "left-anterior-superior-time":
        return np.diag([-1.0, 1.0, 1.0, 1.0])
    return LPS_TO_RAS


def _read_header_fields(path: Path) -> dict[str, str]:
    """Parse the header into lowercase fields. ITK substitutes defaults for missing fields and ignores units."""
    with path.open("rb") as file:
        header = re.split(rb"\r?\n\r?\n|ElementDataFile", file.read(_HEADER_BYTES), maxsplit=1)[0]
    text = header.decode(errors="replace").lower()
    return {name.strip(): value.strip() for name, value in re.findall(r"^([a-z ]+)(?:: |=)(.*)$", text, re.MULTILINE)}
