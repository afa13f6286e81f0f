"""Windowing, resizing, tiling and annotating raster images."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont


def apply_window(intensities: np.ndarray, minimum: float, maximum: float) -> np.ndarray:
    """Map `intensities` from [minimum, maximum] to uint8, and clip the values outside that range."""
    scaled = intensities - np.float32(minimum)
    scaled *= 255 / max(maximum - minimum, 1e-9)
    return scaled.clip(0, 255, out=scaled).astype(np.uint8)


def resize_pixels(pixels: np.ndarray, height: int, width: int) -> Image.Image:
    """Resize uint8 `pixels` of shape (H, W) or (H, W, 3) by antialiased bilinear interpolation."""
    stride = max(min(pixels.shape[0] // height, pixels.shape[1] // width) // 2, 1)
    subsampled = np.ascontiguousarray(np.atleast_3d(pixels[::stride, ::stride]))
    batch = torch.from_numpy(subsampled[None]).movedim(-1, 1)
    resized = F.interpolate(batch, (height, width), mode="bilinear", antialias=True)  # six times as fast as Pillow
    return Image.fromarray(resized[0].movedim(0, -1).squeeze(-1).numpy())


def resize_mask(mask: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize a label map of shape (H, W) by nearest-neighbor interpolation."""
    row_indices = ((np.arange(height) + 0.5) * mask.shape[0] / height).astype(int)
    column_indices = ((np.arange(width) + 0.5) * mask.shape[1] / width).astype(int)
    return mask[row_indices].take(column_indices, 1)


def stack_horizontally(images: Sequence[Image.Image]) -> Image.Image:
    """Return `images` in one row, vertically centered on a black background."""
    montage = Image.new("RGB", (sum(image.width for image in images), max(image.height for image in images)))
    left = 0
    for image in images:
        montage.paste(image, (left, (montage.height - image.height) // 2))
        left += image.width
    return montage


def stack_vertically(images: Sequence[Image.Image]) -> Image.Image:
    """Return `images` in one column, horizontally centered on a black background."""
    transposed_images = [image.transpose(Image.Transpose.TRANSPOSE) for image in images]
    return stack_horizontally(transposed_images).transpose(Image.Transpose.TRANSPOSE)


def draw_caption(image: Image.Image, text: str, position: tuple[float, float], font_size: int, anchor: str) -> None:
    """Draw white `text` with a black outline on `image`, in place. `anchor` is one of Pillow's text anchors."""
    draw = ImageDraw.Draw(image)
    draw.text(position, text, "white", get_font(font_size), anchor, stroke_width=2, stroke_fill="black")


@cache
def get_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Return Pillow's default font at `size` pixels."""
    return ImageFont.load_default(size)
