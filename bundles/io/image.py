"""The in-memory image type, its source files and its digest."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bundles.utils.errors import InputError

MAX_VOXELS = 2**30
MAX_PIXELS = 120_000_000
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])

NIFTI_SUFFIXES = (".nii.gz", ".nii")
ITK_SUFFIXES = (".nrrd", ".nhdr", ".mha", ".mhd")
TRANSUNET_SUFFIXES = (".npy.h5", ".h5", ".npz")
DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
VIDEO_SUFFIXES = (".avi", ".mp4", ".m4v", ".mov")
VOLUME_SUFFIXES = NIFTI_SUFFIXES + ITK_SUFFIXES + TRANSUNET_SUFFIXES
RASTER_SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".bmp",
    ".tif",
    ".tiff",
    ".ppm.gz",
    ".pgm.gz",
    ".ppm",
    ".pgm",
    ".gif",
    ".webp",
)


def get_suffix(path: Path) -> str:
    """Return the lowercase suffix that identifies a supported format, or "". Other dots are part of the stem."""
    name = path.name.lower()
    return next((suffix for suffix in VOLUME_SUFFIXES + RASTER_SUFFIXES + DICOM_SUFFIXES if name.endswith(suffix)), "")


def get_stem(path: Path) -> str:
    """Return the file name without the suffix that `get_suffix` identifies."""
    return path.name[: len(path.name) - len(get_suffix(path))]


def get_file_version(path: Path) -> tuple[int, int]:
    """Return the modification time and size of a file, as a cache key."""
    file_status = path.stat()
    return file_status.st_mtime_ns, file_status.st_size


def is_video(path: Path) -> bool:
    """Return whether `path` has the extension of a supported video format."""
    return path.suffix.lower() in VIDEO_SUFFIXES


@dataclass(frozen=True)
class ImageSource:
    """The files that store one image.

    Attributes:
        path: the image file. If `members` or `channels` is set, it only names the image and need not exist.
        members: the files of an image that is stored slice by slice.
        channels: one source for each channel, if the channels are stored separately.
        frames: indices of the image's frames in the concatenated frames of its files. Empty selects all.
        error_message: reason why the image is unreadable, if discovery found one. `read_image` raises it.
        orientation: axis codes such as "LAS", which apply if the header has no orientation.
    """

    path: Path
    members: tuple[Path, ...] = ()
    channels: tuple[ImageSource, ...] = ()
    frames: tuple[int, ...] = ()
    error_message: str = ""
    orientation: str | None = None

    @property
    def files(self) -> tuple[Path, ...]:
        """All files to read."""
        return self.members or tuple(file for channel in self.channels for file in channel.files) or (self.path,)


def create_frame_sources(path: Path, stem: str, frame_count: int) -> list[ImageSource]:
    """Return a source for each frame of the clip at `path`, named `stem`_frame001 and so on."""
    return [
        ImageSource(path.with_name(f"{stem}_frame{index + 1:03}"), (path,), frames=(index,))
        for index in range(frame_count)
    ]


class DicomImage(NamedTuple):
    """One frame of a DICOM file. `frame` is 0-based, and `position` is ImagePositionPatient (LPS, in mm)."""

    path: Path
    frame: int
    position: tuple[float, ...] = ()


class QualityFlag(NamedTuple):
    """A warning about a measurement: `flag` is an identifier for tables, and `note` is the explanation."""

    flag: str
    note: str


@dataclass(frozen=True, eq=False)
class MedicalImage:
    """A volume or a 2D image, with its geometry and metadata.

    Attributes:
        path: name of the image in messages.
        array: a volume in the file's axis order, with shape (X, Y, Z), (X, Y, Z, T) or, if `channels` > 1,
            (X, Y, Z, C); or a 2D image in display orientation, uint8 with shape (H, W, 3). A large JPEG may be
            decoded at a lower resolution than `shape`.
        shape: shape of the mask.
        affine: 4x4 matrix from voxel indices to RAS in mm. None for a 2D image.
        header: NIfTI header, whose geometry the mask inherits. None for other formats.
        has_orientation: whether the header defines the anatomical directions of the axes.
        orientation: specified or assumed axis codes, if `has_orientation` is false. `affine` does not reflect them.
        has_spacing: whether the header defines the voxel spacing.
        has_default_spacing: whether `affine` holds a typical spacing for the format, which suffices for segmentation
            although `has_spacing` is false.
        channels: number of channels of a volume.
        modality: "ct" or "mri", if the header defines it.
        slice_axis: acquisition axis, if the header defines it.
        acquired_positions: position of each acquired slice along the third axis in voxels, if the slices were
            resampled to a regular grid.
        dicom_images: DICOM file and frame of each slice, indexed by time point and then by slice.
        quality_flags: defects that the reader compensated for, such as a missing slice.
        region: rows and columns of the ultrasound region within a scanner screenshot.
        pixel_mm: pixel height and width of a 2D image in mm, if the header defines them.
        legacy_decoder: returns the pixels as earlier releases decoded them, if that can differ from `array`. Models
            and masks store pixel digests, which must stay valid when a reader changes.
    """

    path: Path
    array: np.ndarray
    shape: tuple[int, ...]
    affine: np.ndarray | None = None
    header: Any = None
    has_orientation: bool = True
    orientation: str | None = None
    has_spacing: bool = True
    has_default_spacing: bool = False
    channels: int = 1
    modality: str | None = None
    slice_axis: int | None = None
    acquired_positions: tuple[float, ...] = ()
    dicom_images: tuple[tuple[DicomImage, ...], ...] = ()
    quality_flags: tuple[QualityFlag, ...] = ()
    region: tuple[slice, slice] | None = None
    pixel_mm: tuple[float, float] | None = None
    legacy_decoder: Callable[[], np.ndarray] | None = None

    @property
    def is_2d(self) -> bool:
        """Whether this is a 2D image rather than a volume."""
        return self.affine is None

    @property
    def spacing(self) -> tuple[float, ...]:
        """Voxel size along each spatial axis in mm, or (1, 1) for a 2D image."""
        if self.affine is None:
            return (1.0, 1.0)
        return tuple(np.linalg.norm(self.affine[:3, :3], axis=0).tolist())

    @property
    def voxel_ml(self) -> float:
        """Volume of one voxel in ml. Undefined for a 2D image."""
        assert self.affine is not None
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000

    @property
    def digest_array(self) -> np.ndarray:
        """The array from which digests are computed."""
        if self.legacy_decoder:
            with suppress(InputError):  # earlier releases could not read the file, so they stored no digest of it
                return self.legacy_decoder()
        return self.array

    @property
    def first_channel(self) -> np.ndarray:
        """`array` without the channel axis of a multichannel volume."""
        return self.array[..., 0] if self.channels > 1 else self.array

    @cached_property
    def digest(self) -> str:
        """Hash of the voxel values and the grid."""
        affine_rows = None if self.affine is None else self.affine.tolist()
        return compute_digest(self.digest_array, self.shape, affine_rows)


def compute_digest(array: np.ndarray, *metadata: object) -> str:
    """Return a 12-digit hexadecimal hash of `array` and of the `repr` of `metadata`, independent of memory layout."""
    digest = sha256(repr((array.shape, metadata)).encode())
    is_2d = array.ndim == 2 or (array.shape[-1] == 3 and array.dtype == np.uint8)
    # 2D images are usually in C order and volumes in Fortran order, so neither is usually copied.
    chunks = [array] if is_2d else array.T
    for chunk in chunks:
        digest.update(np.ascontiguousarray(chunk).data)
    return digest.hexdigest()[:12]


def check_size(path: Path, shape: Sequence[int], max_element_count: int) -> None:
    """Validate the shape in a header before memory is allocated for the image.

    Raises:
        InputError: if `shape` is empty or has more than `max_element_count` elements. The message names `path`.
    """
    shape_text = "x".join(str(size) for size in shape)
    if min(shape, default=0) < 1:
        raise InputError(path, f"contains no image: the shape in its header is {shape_text}.")
    if math.prod(int(size) for size in shape) > max_element_count:
        raise InputError(
            path,
            f"is too large: the shape in its header is {shape_text}, and the limit is {max_element_count:,} voxels "
            "or pixels.",
        )


def create_volume(path: Path, array: np.ndarray, affine: np.ndarray, **attributes: Any) -> MedicalImage:
    """Validate a decoded volume and reshape it to three or four axes.

    Args:
        path: name of the image in messages.
        array: voxels. Missing spatial axes are appended, and singleton axes after the third are removed.
        affine: 4x4 matrix from voxel indices to RAS in mm.
        **attributes: other attributes of `MedicalImage`.

    Raises:
        InputError: if `array` has more than four axes or non-finite values, or `affine` is singular or not finite.
    """
    spatial_shape = (*array.shape, 1, 1)[:3]
    shape = spatial_shape + tuple(size for size in array.shape[3:] if size > 1)
    if len(shape) > 4:
        raise InputError(path, f"has the shape {array.shape}, expected three axes, or four with time.")
    if array.dtype.kind == "f" and not np.isfinite([array.min(), array.max()]).all():
        raise InputError(path, "has NaN or infinite voxels. Replace them, for example with the background value.")
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise InputError(path, "has a header whose spacing or direction is zero or not a number. Repair the header.")
    return MedicalImage(path, array.reshape(shape), shape, affine, **attributes)
