"""Reader for 2D DICOM images and the frames of clips, such as ultrasound."""

import threading
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import pydicom

from bundles.io.bit_depth import convert_legacy_pixels, convert_to_rgb, convert_to_uint8
from bundles.io.dicom.headers import DicomHeader, read_image_header
from bundles.io.dicom.pixels import (
    apply_rescale,
    decode_stored_values,
    decode_with_itk,
    find_padding,
    get_padding_range,
    get_rescale,
    is_high_bit_depth_color,
    is_inverted,
    read_dicom_pixels,
)
from bundles.io.image import MAX_PIXELS, DicomImage, ImageSource, MedicalImage, check_size, get_file_version
from bundles.utils.errors import InputError, wrap_read_errors

Box = tuple[slice, slice]  # rows and columns
PixelSpacing = tuple[float, float]  # height and width in mm

_SPATIAL_FORMAT_2D = 1  # value of RegionSpatialFormat
_UNIT_CENTIMETERS = 3  # value of PhysicalUnitsXDirection and PhysicalUnitsYDirection
_clip_cache_lock = threading.Lock()


def read_dicom_frame(source: ImageSource) -> MedicalImage:
    """Read a 2D DICOM image, or the frame of a clip that `source.frames` selects, as 8-bit RGB.

    If the header defines ultrasound regions, the pixels outside them are set to 0.

    Raises:
        InputError: if the file is unreadable, is a CT or MR slice, or is a clip of which no frame is selected.
    """
    path = source.files[0]
    header = read_image_header(path)
    if not header.is_2d:
        raise InputError(path, "is a slice of a CT or MRI volume, but this bundle segments 2D images.")
    if header.frame_count > 1 and not source.frames:
        raise InputError(path, f"is a clip of {header.frame_count} frames, expected a single 2D image.")
    shape = (header.tags["Rows"], header.tags["Columns"])
    check_size(path, shape[::-1], MAX_PIXELS)
    frame_index = max(source.frames, default=0)
    if header.frame_count > 1:
        with _clip_cache_lock:
            pixels = _decode_clip(path, get_file_version(path))[frame_index]
    else:
        pixels = convert_to_uint8(path, _decode_frames(header)[0], is_inverted(header.tags))
    with wrap_read_errors(path, "DICOM"):
        boxes, pixel_mm = _read_ultrasound_regions(header, shape)
    return MedicalImage(
        source.path,
        _mask_regions(convert_to_rgb(path, pixels), boxes),
        shape,
        dicom_images=((DicomImage(path, frame_index),),),
        region=_merge_boxes(boxes) if boxes else None,
        pixel_mm=pixel_mm,
        legacy_decoder=_select_legacy_decoder(header, frame_index, boxes),
    )


@lru_cache(1)
def _decode_clip(path: Path, _file_version: tuple[int, int]) -> np.ndarray:
    """Return all frames as uint8 on one intensity scale. The cache serves consecutive reads of single frames."""
    header = read_image_header(path)
    return convert_to_uint8(path, _decode_frames(header), is_inverted(header.tags))


def _decode_frames(header: DicomHeader) -> np.ndarray:
    """Return the frames with black padding. MONOCHROME1 is not yet inverted: ITK would invert unused bits too."""
    is_monochrome1 = is_inverted(header.tags)
    padding_range = get_padding_range(header.tags)
    has_nonzero_padding = padding_range is not None and padding_range.any()
    if not (is_monochrome1 or has_nonzero_padding or is_high_bit_depth_color(header)):
        return decode_with_itk(header)
    frames = decode_stored_values(header)
    padding = find_padding(frames, header.tags)
    if padding.any() and not padding.all():
        frames[padding] = frames[~padding].max() if is_monochrome1 else frames[~padding].min()
    if is_monochrome1 or get_rescale(header.tags) == (1, 0):
        return frames
    return apply_rescale(frames, header.tags)


def _read_ultrasound_regions(header: DicomHeader, shape: tuple[int, int]) -> tuple[list[Box], PixelSpacing | None]:
    """Return the boxes of the 2D tissue regions, and the pixel spacing if it is unambiguous."""
    dataset = pydicom.dcmread(
        header.path, stop_before_pixels=True, force=True, specific_tags=["SequenceOfUltrasoundRegions"]
    )
    row_count, column_count = shape
    boxes = []
    spacings: set[PixelSpacing | None] = set()
    for region in dataset.get("SequenceOfUltrasoundRegions") or ():
        bounds = [region.get(f"RegionLocation{name}") for name in ("MinY0", "MaxY1", "MinX0", "MaxX1")]
        if region.get("RegionSpatialFormat", _SPATIAL_FORMAT_2D) != _SPATIAL_FORMAT_2D or None in bounds:
            continue
        top, bottom, left, right = bounds
        is_within_image = bottom <= row_count and right <= column_count
        if not is_within_image:
            # The image was resized after acquisition, so only the banner above the region can be excluded.
            left = 0
            right = column_count
        if top >= min(bottom, row_count) or left >= right:
            continue
        boxes.append((slice(top, min(bottom + 1, row_count)), slice(left, min(right + 1, column_count))))
        height_mm = _get_region_spacing(region, "Y")
        width_mm = _get_region_spacing(region, "X")
        if height_mm and width_mm:
            spacings.add((round(height_mm, 7), round(width_mm, 7)) if is_within_image else None)
    header_spacing = header.tags.get("PixelSpacing")
    if not spacings and header_spacing and min(header_spacing) > 0:
        spacings.add(header_spacing)
    pixel_mm = spacings.pop() if len(spacings) == 1 else None
    return boxes, pixel_mm


def _get_region_spacing(region: pydicom.Dataset, axis_name: str) -> float:
    """Return the pixel size of a region along "X" or "Y" in mm, or 0 if that axis is not in centimeters."""
    if region.get(f"PhysicalUnits{axis_name}Direction") != _UNIT_CENTIMETERS:
        return 0.0
    return abs(region.get(f"PhysicalDelta{axis_name}") or 0) * 10


def _merge_boxes(boxes: list[Box]) -> Box:
    """Return the bounding box of `boxes`."""
    top = min(rows.start for rows, _ in boxes)
    bottom = max(rows.stop for rows, _ in boxes)
    left = min(columns.start for _, columns in boxes)
    right = max(columns.stop for _, columns in boxes)
    return slice(top, bottom), slice(left, right)


def _mask_regions(pixels: np.ndarray, boxes: list[Box]) -> np.ndarray:
    """Return `pixels` with zeros outside `boxes`, or unchanged if `boxes` is empty."""
    if not boxes:
        return pixels
    masked_pixels = np.zeros_like(pixels)
    for box in boxes:
        masked_pixels[box] = pixels[box]
    return masked_pixels


def _select_legacy_decoder(header: DicomHeader, frame_index: int, boxes: list[Box]) -> Callable[[], np.ndarray] | None:
    """Return the `MedicalImage.legacy_decoder` of a frame, or None if earlier releases decoded it identically."""
    if header.frame_count == 1 and (boxes or is_inverted(header.tags) or header.tags.get("BitsAllocated") != 8):
        return partial(_decode_legacy_image, header.path)
    if is_high_bit_depth_color(header) or get_padding_range(header.tags) is not None:
        return partial(_decode_digest_frame, header.path, frame_index, boxes)
    return None


def _decode_legacy_image(path: Path) -> np.ndarray:
    """Return a single-frame image as version 0.2 decoded it."""
    return convert_legacy_pixels(path, read_dicom_pixels(path)[0])


def _decode_digest_frame(path: Path, frame_index: int, boxes: list[Box]) -> np.ndarray:
    """Return a frame with its padding and ITK's sample order, from which stored digests were computed."""
    with _clip_cache_lock:
        frames = _decode_digest_clip(path, get_file_version(path))
    return _mask_regions(convert_to_rgb(path, frames[frame_index]), boxes)


@lru_cache(1)
def _decode_digest_clip(path: Path, _file_version: tuple[int, int]) -> np.ndarray:
    """Return all frames for `_decode_digest_frame`."""
    header = read_image_header(path)
    is_monochrome1 = is_inverted(header.tags)
    frames = decode_stored_values(header) if is_monochrome1 else decode_with_itk(header)
    return convert_to_uint8(path, frames, is_monochrome1)
