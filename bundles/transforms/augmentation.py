"""Random augmentation of a whole batch on the training device.

MONAI's random transforms process one sample at a time and resample for each spatial transform. Here all spatial
transforms are composed into one resampling.

A resumed run repeats the sequence of random numbers, so the number and order of calls to `rng` must not change.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bundles.io.labels import IGNORE_INDEX
from bundles.models.recipe import Augmentation, Recipe

_ELASTIC_GRID_SIZE = 5  # control points of the elastic deformation along each axis
_INTENSITY_SHIFT_GRID_SIZE = 16  # control points of the organ intensity shift along each axis of a slice
_INTENSITY_SHIFT_RANGE = (-0.15, 0.4)  # -60 to 160 HU in an abdominal window
_UNENHANCED_INTENSITY_RANGE = (0.38, 0.48)  # about 30 to 70 HU in an abdominal window: soft tissue without contrast


def augment_batch(images: Tensor, labels: Tensor, recipe: Recipe, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Apply the recipe's spatial and intensity augmentation, and crop the center of each sample.

    Args:
        images: square patches of shape (B, C, S, S), with intensities in [0, 1].
        labels: class indices or `IGNORE_INDEX`, of shape (B, 1, S, S).
        recipe: provides `augmentation` and the output size, `sample_size`.
        rng: source of all random parameters.

    Returns:
        The images and the floating-point labels, with a height and width of `recipe.sample_size`.
    """
    settings = recipe.augmentation
    grid = _sample_grid(images, recipe.sample_size, settings, rng)
    images = F.grid_sample(images, grid, "nearest" if settings.transunet_policy else "bilinear", align_corners=False)
    labels = _resample_labels(labels, grid, interpolate=recipe.sigmoid_output)
    if settings.cutmix_prob:
        images, labels = _apply_cutmix(images, labels, settings.cutmix_prob, rng)
    images = augment_intensity(images, settings, recipe.preprocessing.is_2d, rng)
    for image, label in zip(images, labels, strict=True):
        if rng.random() < settings.edge_cutout_prob:
            _apply_edge_cutout(image, label, rng)
    return images, labels


def augment_intensity(images: Tensor, settings: Augmentation, has_color: bool, rng: np.random.Generator) -> Tensor:
    """Return `images` with random contrast washout, blur, color jitter, gamma, contrast, brightness and noise.

    Args:
        images: shape (B, C, H, W), with intensities in [0, 1]. This tensor may be overwritten.
        settings: probability or magnitude of each transform.
        has_color: whether the channels are RGB, to which color jitter applies.
        rng: source of all random parameters.
    """

    def sample_uniform(magnitude: float, channel_count: int = 1) -> Tensor:
        return _copy_to_device(magnitude * rng.uniform(-1, 1, (len(images), channel_count, 1, 1)), images)

    is_background = images == 0  # air and padding, which are 0 in any preprocessed image
    for image in images:
        if settings.contrast_washout_prob and rng.random() < settings.contrast_washout_prob:
            _apply_contrast_washout(image, rng)
        if rng.random() < settings.blur_prob:
            _blur_or_sharpen_image(image, rng)
    if settings.color_jitter and has_color:
        saturation = 1 + sample_uniform(2 * settings.color_jitter)
        channel_gains = sample_uniform(settings.color_jitter, channel_count=3).exp()
        images = images.mean(1, keepdim=True).lerp(images, saturation) * channel_gains
    if settings.gamma:
        gamma = sample_uniform(settings.gamma).exp()
        images = images.clamp(min=1e-4).log_().mul_(gamma).exp_()
    gain = sample_uniform(settings.contrast).exp()
    offset = 0.5 - 0.5 * gain + sample_uniform(settings.brightness)
    images = torch.addcmul(offset, images, gain)
    if settings.noise_std:
        generator = torch.Generator(images.device).manual_seed(int(rng.integers(2**62)))
        noise = torch.randn(images.shape[1:], generator=generator, device=images.device)
        images.addcmul_(noise, sample_uniform(settings.noise_std) * sample_uniform(1))
    return images.clamp_(0, 1).masked_fill_(is_background, 0)


def shift_organ_intensity(image: Tensor, organ_mask: Tensor, rng: np.random.Generator) -> Tensor:
    """Return `image` with a random, smoothly varying intensity offset inside an organ.

    Args:
        image: uint8 intensities of shape (C, H, W).
        organ_mask: Boolean mask of shape (C, H, W) or (1, H, W).
        rng: source of all random parameters.
    """
    relative_offsets = rng.uniform(0.3, 1.3, (1, 1, _INTENSITY_SHIFT_GRID_SIZE, _INTENSITY_SHIFT_GRID_SIZE))
    control_points = torch.from_numpy(relative_offsets * rng.uniform(*_INTENSITY_SHIFT_RANGE)).float()
    smoothed_mask = F.avg_pool2d(organ_mask.float(), kernel_size=3, stride=1, padding=1)
    offsets = F.interpolate(control_points, image.shape[1:], mode="bilinear")[0] * smoothed_mask
    return offsets.mul_(255).add(image).round_().clamp_(0, 255).to(torch.uint8)


def _copy_to_device(values: np.ndarray, reference: Tensor) -> Tensor:
    """Convert `values` to the dtype and device of `reference`, without synchronizing the device."""
    return torch.from_numpy(values).to(reference.dtype).to(reference.device, non_blocking=True)


def _sample_grid(images: Tensor, output_size: int, settings: Augmentation, rng: np.random.Generator) -> Tensor:
    """Return the `grid_sample` coordinates of a random affine and elastic transform for each image."""
    batch_size = len(images)
    input_size = images.shape[-1]
    matrices = np.stack([_sample_affine_matrix(settings, rng) for _ in range(batch_size)]) * output_size / input_size
    output_shape = [batch_size, 1, output_size, output_size]
    grid = F.affine_grid(_copy_to_device(matrices, images), output_shape, align_corners=False)
    if settings.elastic_magnitude:
        control_shape = (batch_size, 2, _ELASTIC_GRID_SIZE, _ELASTIC_GRID_SIZE)
        displacements = _copy_to_device(rng.normal(0, 2 * settings.elastic_magnitude, control_shape), images)
        displacements = displacements * output_size / input_size
        grid += F.interpolate(displacements, output_size, mode="bilinear", align_corners=True).movedim(1, -1)
    return grid


def _sample_affine_matrix(settings: Augmentation, rng: np.random.Generator) -> np.ndarray:
    """Return a random 2x3 matrix from normalized output coordinates to input coordinates."""
    quarter_turns = int(rng.integers(4)) * settings.flip_and_rotate90
    flip_prob = 0.5 if settings.flip_and_rotate90 or settings.horizontal_flip else 0
    is_flipped = rng.random() < flip_prob
    degrees = rng.uniform(-settings.rotate_degrees, settings.rotate_degrees)
    if settings.large_rotation_prob and rng.random() < settings.large_rotation_prob:
        degrees += rng.uniform(-60, 60)
    if settings.transunet_policy:
        # Half of the samples get a flip and quarter turns, a quarter get a rotation, and a quarter are unchanged.
        policy_choice = rng.random()
        is_flipped = policy_choice < 0.5
        quarter_turns = quarter_turns if is_flipped else 0
        degrees = math.floor(degrees) if policy_choice >= 0.75 else 0
    log_zoom = rng.uniform(*np.log(settings.zoom_range))
    zoom = np.exp(log_zoom + rng.uniform(-1, 1, 2) * settings.anisotropic_scale)
    translation = 2 * settings.translate_fraction * rng.uniform(-1, 1, 2)

    angle = math.radians(90 * quarter_turns + degrees)
    rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    axis_signs = [-1 if is_flipped else 1, 1]
    return np.column_stack([rotation * axis_signs / zoom, translation])


def _resample_labels(labels: Tensor, grid: Tensor, interpolate: bool) -> Tensor:
    """Resample `labels`. Interpolating a binary label locates thin vessels better than nearest neighbors do."""
    resampled_labels = F.grid_sample(
        labels.float(), grid, "bilinear" if interpolate else "nearest", align_corners=False
    )
    # On a GPU, synchronizing for `max` would take longer than resampling the ignored pixels unconditionally.
    if interpolate and (not labels.is_cpu or labels.max() == IGNORE_INDEX):
        is_ignored = F.grid_sample((labels == IGNORE_INDEX).float(), grid, align_corners=False) > 0
        resampled_labels.masked_fill_(is_ignored, IGNORE_INDEX)
    return resampled_labels


def _apply_cutmix(
    images: Tensor, labels: Tensor, probability: float, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Replace a random box of each sample, with `probability`, by the same box of the previous sample."""
    batch_size = len(images)
    box_sizes = rng.uniform(0.3, 0.8, (2, batch_size, 1))  # height and width, as fractions of the sample size
    box_sizes *= rng.random((batch_size, 1)) < probability
    box_starts = rng.random((2, batch_size, 1)) * (1 - box_sizes)
    offsets = np.linspace(0, 1, images.shape[-1]) - box_starts
    is_box_row, is_box_column = _copy_to_device((offsets > 0) & (offsets < box_sizes), images).bool()
    box_mask = is_box_row[:, None, :, None] & is_box_column[:, None, None, :]
    return images.roll(1, 0).where(box_mask, images), labels.roll(1, 0).where(box_mask, labels)


def _apply_edge_cutout(image: Tensor, label: Tensor, rng: np.random.Generator) -> None:
    """Zero a band of random width along one edge of a square sample of shape (C, S, S), in place."""
    size = image.shape[-1]
    axis = int(rng.integers(1, 3))
    width = int(rng.integers(1, size // 2))
    start = 0 if rng.random() < 0.5 else size - width
    image.narrow(axis, start, width).zero_()
    label.narrow(axis, start, width).zero_()


def _apply_contrast_washout(image: Tensor, rng: np.random.Generator) -> None:
    """Reduce the intensities above unenhanced soft tissue, in place. Those near 1 are bone, and are preserved."""
    baseline = rng.uniform(*_UNENHANCED_INTENSITY_RANGE)
    washout_fraction = rng.uniform(0.3, 0.9)
    enhancement = (image - baseline).clamp_(min=0) / (1 - baseline)
    image -= washout_fraction * (1 - baseline) * (enhancement - enhancement**8)


def _blur_or_sharpen_image(image: Tensor, rng: np.random.Generator) -> None:
    """Blur `image` by downsampling or, with probability 1/3, apply an unsharp mask, in place."""
    scale_factor = rng.uniform(0.35, 0.9)
    downsampled_image = F.interpolate(image[None], scale_factor=scale_factor, mode="bilinear", antialias=True)
    blurred_image = F.interpolate(downsampled_image, image.shape[1:], mode="bilinear")[0]
    image.lerp_(blurred_image, rng.choice([1.0, 1.0, -0.7]))
