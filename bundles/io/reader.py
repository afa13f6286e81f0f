"""Entry point for reading images, which selects a format reader by the file suffix.

The modules for less common formats are imported on first use, because their libraries are slow to load.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from bundles.io.archive import ArchiveSource
from bundles.io.image import (
    DICOM_SUFFIXES,
    ITK_SUFFIXES,
    NIFTI_SUFFIXES,
    RASTER_SUFFIXES,
    TRANSUNET_SUFFIXES,
    VOLUME_SUFFIXES,
    ImageSource,
    MedicalImage,
    get_suffix,
    is_video,
)
from bundles.io.nifti import read_nifti
from bundles.io.orientation import set_orientation
from bundles.io.raster import read_raster_image
from bundles.io.single_slice import is_single_slice, read_single_slice
from bundles.utils.errors import InputError
from bundles.utils.files import is_file

_DICOM_PREAMBLE_BYTES = 128
# Little-endian tags (0008,0000), (0008,0005) and (0008,0008), with which a file without a preamble starts.
_DICOM_FIRST_TAGS = (b"\x08\0\0\0", b"\x08\0\x05\0", b"\x08\0\x08\0")


def read_image(source: ImageSource, is_2d: bool, min_size: int | None = None, channels: int = 1) -> MedicalImage:
    """Read a 2D image or a volume in any supported format.

    Args:
        source: files of the image.
        is_2d: whether a 2D image rather than a volume is expected.
        min_size: minimum resolution at which to decode a JPEG. See `open_raster_image`.
        channels: expected channel count of a volume, stored in separate files or along the fourth axis.

    Raises:
        InputError: if the image is unreadable, or does not match `is_2d` or `channels`.
    """
    if source.error_message:
        raise InputError(source.path, source.error_message)
    if source.channels:
        image = _read_channel_files(source, channels)
    else:
        image = assign_channel_axis(_read_by_format(source, is_2d, min_size), channels)
    return set_orientation(image, source.orientation)


def assign_channel_axis(image: MedicalImage, channels: int) -> MedicalImage:
    """Interpret the fourth axis of a volume as channels if `channels` > 1. Otherwise that axis is time.

    Raises:
        InputError: if `channels` > 1 and the fourth axis has another size.
    """
    if channels == 1 or image.is_2d:
        return image
    actual_count = image.shape[3] if len(image.shape) > 3 else 1
    if actual_count != channels:
        noun = "channels" if actual_count > 1 else "channel"
        raise InputError(
            image.path,
            f"has {actual_count} {noun}, but this model takes {channels}. Store them along a fourth axis, "
            f"or as files whose names end in _0000 to _{channels - 1:04}.",
        )
    return replace(image, shape=image.shape[:3], channels=channels)


def check_file(path: Path) -> None:
    """Raise `InputError` unless `path` is a readable, non-empty file."""
    try:
        if not is_file(path):
            raise InputError(path, "does not exist, or is not a file.")
        path.open("rb").close()
    except OSError as error:
        raise InputError(path, format_read_error(error)) from error
    if not path.stat().st_size:
        raise InputError(path, "is empty. Copy or download it again.")


def format_read_error(error: OSError) -> str:
    """Return the `InputError` message for a path that the operating system could not read."""
    return f"cannot be read ({error.strerror}). Check its permissions, and that its disk is mounted."


def is_dicom(path: Path) -> bool:
    """Return whether a file is DICOM, by its suffix or, without a known suffix, by its magic number or first tag."""
    if suffix := get_suffix(path):
        return suffix in DICOM_SUFFIXES
    if not is_file(path):
        return False
    with path.open("rb") as file:
        prefix = file.read(_DICOM_PREAMBLE_BYTES + 4)
    return prefix[_DICOM_PREAMBLE_BYTES:] == b"DICM" or prefix.startswith(_DICOM_FIRST_TAGS)


def is_dicom_source(source: ImageSource) -> bool:
    """Return whether `source` is read from DICOM files, which may be in an archive."""
    return isinstance(source, ArchiveSource) or is_dicom(source.files[0])


def _read_channel_files(source: ImageSource, channel_count: int) -> MedicalImage:
    """Read one volume for each channel of `source`, and stack them along the last axis."""
    if len(source.channels) != channel_count:
        raise InputError(source.path, f"has {len(source.channels)} channels, but this model takes {channel_count}.")
    images = [read_image(channel_source, is_2d=False) for channel_source in source.channels]
    reference = images[0]
    for image in images:
        if image.array.ndim != 3:
            raise InputError(image.path, f"has the shape {image.shape}, expected three axes for one channel.")
        has_same_affine = np.allclose(np.array(image.affine), np.array(reference.affine), atol=0.01)
        if image.shape != reference.shape or not has_same_affine:
            raise InputError(
                image.path, f"is on a different grid than {reference.path.name}. Resample it to that channel."
            )
    array = np.stack([image.array.T for image in images]).T if len(images) > 1 else reference.array
    return replace(reference, path=source.path, array=array, channels=channel_count)


def _read_by_format(source: ImageSource, is_2d: bool, min_size: int | None) -> MedicalImage:
    """Dispatch to the reader for the format of the first file of `source`."""
    path = source.files[0]
    check_file(path)
    suffix = get_suffix(path)
    if isinstance(source, ArchiveSource):
        from bundles.io.dicom.archived_images import read_archived_image

        return read_archived_image(source, is_2d)
    if is_2d and is_video(path):
        from bundles.io.video import read_video_frame

        return read_video_frame(source)
    if is_2d and suffix in VOLUME_SUFFIXES:
        if is_single_slice(path):
            return read_single_slice(path)
        raise InputError(path, "is a volume, but this bundle segments 2D images, such as PNG and JPEG.")
    if not is_2d and suffix in RASTER_SUFFIXES:
        raise InputError(path, "is a 2D image, but this bundle segments volumes: NIfTI, NRRD, MHA or DICOM.")
    if suffix in RASTER_SUFFIXES:
        return read_raster_image(path, min_size)
    if suffix in NIFTI_SUFFIXES:
        return read_nifti(path)
    if suffix in ITK_SUFFIXES:
        from bundles.io.itk import read_itk

        return read_itk(path)
    if suffix in TRANSUNET_SUFFIXES:
        from bundles.io.transunet import read_transunet

        return replace(read_transunet(source), has_default_spacing=True)
    if is_dicom(path):
        from bundles.io.dicom.frames import read_dicom_frame
        from bundles.io.dicom.volume import read_dicom_volume

        return read_dicom_frame(source) if is_2d else read_dicom_volume(source)
    supported_suffixes = RASTER_SUFFIXES if is_2d else VOLUME_SUFFIXES
    raise InputError(path, f"is in no known format. Use DICOM, or {' '.join(supported_suffixes)}.")
