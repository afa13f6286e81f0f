"""Decoding of DICOM pixel data. SimpleITK does most of it, because it includes the common codecs."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np
import pydicom

from bundles.io.dicom.codecs import convert_for_itk, decode_video, is_video_syntax
from bundles.io.dicom.headers import DicomHeader, Tags, read_frame_tags, read_header
from bundles.io.itk import read_pixels
from bundles.io.itk_paths import create_itk_directory
from bundles.utils.errors import InputError, wrap_read_errors

_SPACING_KEYWORDS = ("PlanePositionSequence", "PixelMeasuresSequence", "SpacingBetweenSlices")
_RESCALE_KEYWORDS = ("PixelValueTransformationSequence", "RescaleSlope", "RescaleIntercept")


def read_dicom_pixels(path: Path) -> np.ndarray:
    """Return `decode_with_itk` of the file at `path`."""
    return decode_with_itk(read_header(path))


def decode_with_itk(header: DicomHeader, all_frame_tags: Sequence[Tags] = ()) -> np.ndarray:
    """Return the frames as ITK decodes them. Image digests are computed from these values.

    ITK applies the first frame's rescale to all frames, inverts MONOCHROME1, and ignores PixelPaddingValue.

    Args:
        header: header of the file.
        all_frame_tags: result of `read_frame_tags(header)`, if the caller has it.

    Returns:
        Array of shape (frames, rows, columns), with a last axis of RGB for color.
    """
    if is_video_syntax(header.transfer_syntax):
        return decode_video(header.path)
    if _has_valid_slice_spacing(all_frame_tags or read_frame_tags(header)):
        with suppress(InputError):  # the copy gets a SOP class and a transfer syntax that ITK supports
            return read_pixels(header.path, "DICOM", "GDCMImageIO")
    return _decode_stripped_copy(header.path, _SPACING_KEYWORDS)


def decode_stored_values(header: DicomHeader) -> np.ndarray:
    """Return the frames without rescale or inversion, in the shape that `decode_with_itk` returns."""
    is_monochrome_rle = header.transfer_syntax == pydicom.uid.RLELossless and header.tags.get("SamplesPerPixel") == 1
    if not (is_monochrome_rle or is_high_bit_depth_color(header)):
        return _decode_stripped_copy(header.path, _SPACING_KEYWORDS + _RESCALE_KEYWORDS, disable_inversion=True)
    with wrap_read_errors(header.path, "DICOM"):
        dataset = pydicom.dcmread(header.path, force=True)
        frame_shape = (dataset.Rows, dataset.Columns) if is_monochrome_rle else (dataset.Rows, dataset.Columns, 3)
        return dataset.pixel_array.reshape(-1, *frame_shape)


def is_inverted(tags: Tags) -> bool:
    """Return whether the lowest value is displayed as white."""
    return tags.get("PhotometricInterpretation") == "MONOCHROME1"


def is_high_bit_depth_color(header: DicomHeader) -> bool:
    """Return whether the file holds native or RLE RGB of more than 8 bits, whose samples ITK can misorder."""
    is_rgb = header.tags.get("PhotometricInterpretation") == "RGB"
    is_native_or_rle = not header.is_compressed or header.transfer_syntax == pydicom.uid.RLELossless
    return is_rgb and is_native_or_rle and header.tags.get("BitsAllocated", 8) > 8


def get_rescale(tags: Tags) -> tuple[float, float]:
    """Return RescaleSlope and RescaleIntercept, by default 1 and 0."""
    return tags.get("RescaleSlope") or 1.0, tags.get("RescaleIntercept", 0.0)


def apply_rescale(stored_values: np.ndarray, tags: Tags) -> np.ndarray:
    """Convert stored values to the modality's units. The result is an integer array if the rescale allows it."""
    slope, intercept = get_rescale(tags)
    if slope.is_integer() and intercept.is_integer() and stored_values.dtype.kind != "f":
        return stored_values.astype(np.int64) * int(slope) + int(intercept)
    return stored_values * slope + intercept


def get_padding_range(tags: Tags) -> np.ndarray | None:
    """Return the lowest and highest stored value that denotes padding, or None without PixelPaddingValue."""
    value = tags.get("PixelPaddingValue")
    limit = tags.get("PixelPaddingRangeLimit", value)
    if not isinstance(value, int) or not isinstance(limit, int) or tags.get("SamplesPerPixel", 1) > 1:
        return None
    # Writers confuse the value representations US and SS, so PixelRepresentation sets the sign.
    dtype = np.int16 if tags.get("PixelRepresentation") else np.uint16
    return np.sort(np.array([value, limit]).astype(dtype))


def find_padding(stored_values: np.ndarray, tags: Tags) -> np.ndarray:
    """Return the boolean mask of the `stored_values` that are padding."""
    padding_range = get_padding_range(tags)
    if padding_range is None:
        return np.zeros(stored_values.shape, bool)
    return np.asarray((stored_values >= padding_range[0]) & (stored_values <= padding_range[1]))


def _has_valid_slice_spacing(all_frame_tags: Sequence[Tags]) -> bool:
    """Return whether ITK accepts the file. It rejects a slice spacing of 0, as in a cine at one position."""
    if any(tags.get("SpacingBetweenSlices") == 0 for tags in all_frame_tags):
        return False
    positions = [tags["ImagePositionPatient"] for tags in all_frame_tags if "ImagePositionPatient" in tags]
    if len(positions) < 2:
        return True
    steps = np.diff(positions, axis=0)
    return bool(np.abs(steps[0]).max() > 0.01 and np.allclose(steps, steps[0], atol=0.005))


def _decode_stripped_copy(path: Path, removed_keywords: Sequence[str], disable_inversion: bool = False) -> np.ndarray:
    """Decode a temporary copy of `path` that lacks `removed_keywords`, also in its functional groups."""
    with create_itk_directory() as directory, wrap_read_errors(path, "DICOM"):
        dataset = pydicom.dcmread(path, force=True)
        shared_groups = dataset.get("SharedFunctionalGroupsSequence") or ()
        frame_groups = dataset.get("PerFrameFunctionalGroupsSequence") or ()
        for item, keyword in product((dataset, *shared_groups, *frame_groups), removed_keywords):
            item.pop(keyword, None)
        if disable_inversion and dataset.get("PhotometricInterpretation") == "MONOCHROME1":
            dataset.PhotometricInterpretation = "MONOCHROME2"
        copy_path = Path(directory, "pixels.dcm")
        with suppress(InputError, ValueError):  # pydicom cannot write a transfer syntax that it does not know
            dataset.save_as(copy_path)
            return read_pixels(copy_path, "DICOM", "GDCMImageIO")
        convert_for_itk(path, dataset)
        dataset.save_as(copy_path)
        try:
            return read_pixels(copy_path, "DICOM", "GDCMImageIO")
        except InputError as error:
            raise InputError(path, error.args[1]) from error.__cause__
