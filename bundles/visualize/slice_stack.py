"""Encode every slice of an image and its mask for the viewer of the review page."""

import io
from base64 import b64encode
from typing import Any

import numpy as np
from isal import isal_zlib
from PIL import Image

from bundles.io.gantry_tilt import restore_shear
from bundles.io.image import MedicalImage
from bundles.models.recipe import Preprocessing
from bundles.transforms.modality import compute_mri_range
from bundles.transforms.slice_orientation import SliceOrientation
from bundles.visualize.overlay import get_display_region, select_representative_slice
from bundles.visualize.raster import apply_window, resize_mask, resize_pixels

_JPEG_QUALITY = 80
_MAX_2D_SIZE = 768  # longer edge, in pixels
# The slices of a larger volume are subsampled, which bounds the time and the file size.
_MAX_VOXEL_COUNT = 160 * 512**2
_MIN_SUBSAMPLED_SIZE = 256

type SliceStack = dict[str, Any]


def encode_slice_stack(
    image: MedicalImage, mask: np.ndarray, settings: Preprocessing, slice_uncertainty: np.ndarray | None = None
) -> SliceStack:
    """Encode the slices of all frames in standard orientation.

    Args:
        image: 2D image or volume. Only its first channel is encoded.
        mask: class indices on the grid of `image`.
        settings: provides the modality and the CT window.
        slice_uncertainty: a value for each slice of each frame, in the order of `SliceOrientation.view_slices`.

    Returns:
        A JSON-serializable dictionary. "frames" has a list of slices for each frame, and each slice has a JPEG "image"
        and a zlib-compressed uint8 "mask" of "maskShape", both in Base64. "sliceNumbers" count from 1 along the
        file's axis. "start" is the frame index and the slice index with the highest uncertainty, or else with the
        most classes. "aspectRatio" is the physical width divided by the height.
    """
    if image.is_2d:
        return _encode_2d_image(image, mask)
    orientation = SliceOrientation.from_image(image, settings.modality)
    frames = orientation.view_slices(image.first_channel)
    mask_frames = orientation.view_slices(restore_shear(mask, image))
    frame_count, slice_count, height, width = frames.shape
    _, row_spacing, column_spacing = orientation.spacing
    stride = _select_stride(frames.shape)
    frames = frames[..., ::stride, ::stride]
    mask_frames = mask_frames[..., ::stride, ::stride]
    window = settings.window or compute_mri_range(frames[0, :, ::2, ::2])

    encoded_frames = []
    for frame, mask_frame in zip(frames, mask_frames, strict=True):
        slice_images = (Image.fromarray(apply_window(intensities, *window)) for intensities in frame)
        encoded_frames.append(list(map(_encode_slice, slice_images, mask_frame, strict=True)))
    slice_numbers = list(range(1, slice_count + 1))
    if orientation.axes[0] in orientation.flips:
        slice_numbers.reverse()
    if slice_uncertainty is not None and slice_uncertainty.size == frame_count * slice_count:
        start = divmod(int(slice_uncertainty.argmax()), slice_count)
    else:
        start = (0, select_representative_slice(mask_frames[0, :, ::4, ::4]))
    return {
        "frames": encoded_frames,
        "maskShape": mask_frames.shape[2:],
        "sliceNumbers": slice_numbers,
        "start": start,
        "aspectRatio": width * column_spacing / (height * row_spacing),
        "hasLateralityLabels": settings.modality == "ct",
    }


def _encode_2d_image(image: MedicalImage, mask: np.ndarray) -> SliceStack:
    """Encode the display region of a 2D image as a stack with one slice."""
    region = get_display_region(image)
    pixels = image.array[region]
    mask = mask[region]
    pixel_height, pixel_width = image.pixel_mm or (1, 1)
    aspect_ratio = mask.shape[1] * pixel_width / (mask.shape[0] * pixel_height)
    scale = _MAX_2D_SIZE / max(mask.shape)
    if scale < 1:
        height, width = (max(round(length * scale), 1) for length in mask.shape)
        mask = resize_mask(mask, height, width)
    if max(pixels.shape[:2]) > _MAX_2D_SIZE:
        slice_image = resize_pixels(pixels, *mask.shape)
    else:
        slice_image = Image.fromarray(pixels)
    return {
        "frames": [[_encode_slice(slice_image, mask)]],
        "maskShape": mask.shape,
        "sliceNumbers": [1],
        "start": (0, 0),
        "aspectRatio": aspect_ratio,
        "hasLateralityLabels": False,
    }


def _select_stride(shape: tuple[int, ...]) -> int:
    """Return the in-plane stride for a volume of shape (frame, slice, H, W)."""
    required_stride = int(np.ceil(np.sqrt(np.prod(shape) / _MAX_VOXEL_COUNT)))
    max_stride = max(max(shape[2:]) // _MIN_SUBSAMPLED_SIZE, 1)
    return min(required_stride, max_stride)


def _encode_slice(slice_image: Image.Image, mask: np.ndarray) -> dict[str, str]:
    """Encode one slice. The mask is no PNG, because browsers may alter the pixels that a script reads from a canvas."""
    jpeg = io.BytesIO()
    slice_image.save(jpeg, "JPEG", quality=_JPEG_QUALITY)
    compressed_mask = isal_zlib.compress(np.ascontiguousarray(mask, np.uint8).data, 1)
    return {"image": b64encode(jpeg.getvalue()).decode(), "mask": b64encode(compressed_mask).decode()}
