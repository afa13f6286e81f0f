"""Reader for raster images such as PNG, JPEG and TIFF, based on Pillow."""

import gzip
import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from bundles.io.bit_depth import convert_legacy_pixels, convert_to_rgb, convert_to_uint8
from bundles.io.image import MAX_PIXELS, MedicalImage, check_size
from bundles.utils.errors import InputError, wrap_read_errors

# EXIF orientations by the operations that display them. The flips follow the transposition.
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_VERTICAL_FLIP_ORIENTATIONS = (3, 4, 7, 8)
_HORIZONTAL_FLIP_ORIENTATIONS = (2, 3, 6, 7)
_TIFF_SUFFIXES = (".tif", ".tiff")
_TIFF_WHITE_IS_ZERO = 0
_FORMAT_NAME = "a raster image"


class _SampleFormat(NamedTuple):
    """Whether a file stores more than 8 bits per sample, and whether it displays 0 as white."""

    is_high_bit_depth: bool
    is_inverted: bool = False


class _GzipStream(gzip.GzipFile):
    """A gzip file without a descriptor, from which Pillow would read the compressed length or even the pixels."""

    def fileno(self) -> int:
        raise io.UnsupportedOperation("fileno")


def open_raster_image(path: Path, min_size: int | None = None) -> tuple[Image.Image, tuple[int, int]]:
    """Decode a raster image with Pillow and apply its EXIF orientation.

    Args:
        path: file to read. It may be gzip-compressed.
        min_size: if set, a JPEG is decoded at a reduced resolution of at least this many pixels along both axes.

    Returns:
        The Pillow image, and its (height, width) at full resolution.

    Raises:
        InputError: if the file cannot be decoded, is too large or has several frames.
    """
    open_file: Callable[..., Any] = _GzipStream if path.suffix.lower() == ".gz" else open
    with wrap_read_errors(path, _FORMAT_NAME), open_file(path, "rb") as file:
        try:
            pil_image = Image.open(file)
        except Image.DecompressionBombError as error:
            raise InputError(path, f"is too large: the limit is {MAX_PIXELS:,} pixels.") from error
        check_size(path, pil_image.size, MAX_PIXELS)
        frame_count = getattr(pil_image, "n_frames", 1)
        if pil_image.format != "MPO" and frame_count > 1:  # MPO is a camera JPEG with an embedded preview
            raise InputError(path, f"has {frame_count} pages or frames, expected 1. Save each as a separate file.")
        width, height = pil_image.size
        if min_size:
            pil_image.draft(None, (min_size, min_size))
        is_downscaled = pil_image.size != (width, height)
        pil_image.load()
        is_transposed = pil_image.getexif().get(ExifTags.Base.Orientation) in _TRANSPOSED_ORIENTATIONS
        ImageOps.exif_transpose(pil_image, in_place=True)
    if not is_downscaled:
        return pil_image, (pil_image.height, pil_image.width)
    full_shape = (width, height) if is_transposed else (height, width)
    return pil_image, full_shape


def read_raster_image(path: Path, min_size: int | None = None) -> MedicalImage:
    """Read a raster image of any bit depth as 8-bit RGB. For the arguments and errors, see `open_raster_image`."""
    suffix = path.suffix.lower()
    try:
        pil_image, shape = open_raster_image(path, min_size)
    except InputError as error:
        if suffix not in _TIFF_SUFFIXES or not isinstance(error.__cause__, UnidentifiedImageError):
            raise
        return create_2d_image(path, _read_high_bit_depth_pixels(path))  # Pillow cannot open floating-point color
    if pil_image.mode.startswith(("I", "F")):  # `Image.convert` would clip these modes at 255
        pixels = np.array(pil_image)
        is_inverted = suffix in _TIFF_SUFFIXES and _read_sample_format(path).is_inverted
        array = convert_to_rgb(path, convert_to_uint8(path, pixels, is_inverted))
        return MedicalImage(path, array, shape, legacy_decoder=partial(convert_legacy_pixels, path, pixels))
    pil_image.info.pop("transparency", None)
    array = np.array(pil_image if pil_image.mode == "RGB" else pil_image.convert("RGB"))
    # Pillow keeps the upper 8 bits of 16-bit color, of which a 12-bit camera uses only four.
    may_have_lost_bits = suffix in (".png", ".ppm", *_TIFF_SUFFIXES) and array[::8, ::8].max() <= 64
    if may_have_lost_bits and _read_sample_format(path).is_high_bit_depth:
        rescaled_array = create_2d_image(path, _read_high_bit_depth_pixels(path)).array
        return MedicalImage(path, rescaled_array, shape, legacy_decoder=array.view)
    return MedicalImage(path, array, shape)


def create_2d_image(path: Path, pixels: np.ndarray) -> MedicalImage:
    """Convert pixels of any bit depth to an 8-bit RGB image.

    Args:
        path: name of the image in messages.
        pixels: array with shape (H, W), (H, W, 1), (H, W, 3) or (H, W, 4). Alpha is dropped.

    Raises:
        InputError: if `pixels` has another shape or non-finite values.
    """
    has_alpha = pixels.ndim == 3 and pixels.shape[2] == 4
    array = convert_to_rgb(path, convert_to_uint8(path, pixels[..., :3] if has_alpha else pixels))
    return MedicalImage(path, array, array.shape[:2])


def _read_sample_format(path: Path) -> _SampleFormat:
    """Read the sample format from the header of a TIFF, PNG or PPM file."""
    with wrap_read_errors(path, _FORMAT_NAME), Image.open(path) as pil_image:
        if isinstance(pil_image, TiffImagePlugin.TiffImageFile):
            bits_per_sample = pil_image.tag_v2.get(ExifTags.Base.BitsPerSample) or 1
            photometric = pil_image.tag_v2.get(ExifTags.Base.PhotometricInterpretation)
            return _SampleFormat(bool(np.max(bits_per_sample) > 8), photometric == _TIFF_WHITE_IS_ZERO)
        if pil_image.format not in ("PNG", "PPM"):
            return _SampleFormat(False)
        codec_name, _, _, codec_arguments = pil_image.tile[0]
        if pil_image.format == "PNG":
            return _SampleFormat(";16" in str(codec_arguments))
        return _SampleFormat(codec_name == "ppm" and codec_arguments == ("RGB", 65535))


def _read_high_bit_depth_pixels(path: Path) -> np.ndarray:
    """Decode an image that Pillow truncates to 8 bits or cannot open, in display orientation."""
    from bundles.io.itk import read_pixels

    if path.suffix.lower() in _TIFF_SUFFIXES:
        return read_pixels(path, _FORMAT_NAME, "TIFFImageIO", MAX_PIXELS)
    with wrap_read_errors(path, _FORMAT_NAME), Image.open(path) as pil_image:
        if pil_image.format == "PPM":
            _, _, data_offset, _ = pil_image.tile[0]
            samples = np.fromfile(path, ">u2", pil_image.height * pil_image.width * 3, offset=data_offset)
            return samples.reshape(pil_image.height, pil_image.width, 3)
        orientation = pil_image.getexif().get(ExifTags.Base.Orientation, 1)
    pixels = read_pixels(path, _FORMAT_NAME, "PNGImageIO", MAX_PIXELS)
    if pixels.shape[2] == 2:  # grayscale with alpha
        pixels = pixels[..., :1]
    if orientation in _TRANSPOSED_ORIENTATIONS:
        pixels = pixels.swapaxes(0, 1)
    if orientation in _VERTICAL_FLIP_ORIENTATIONS:
        pixels = pixels[::-1]
    if orientation in _HORIZONTAL_FLIP_ORIENTATIONS:
        pixels = pixels[:, ::-1]
    return pixels
