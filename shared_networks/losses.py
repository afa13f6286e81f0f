"""The losses of FIF-UNet and FM-Unet."""

from collections.abc import Sequence
from itertools import combinations
from typing import Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DICE_SMOOTHING = 1e-5
IGNORE_INDEX = 255  # target value of pixels that are excluded from every loss


class MutationLoss(nn.Module):
    """FIF-UNet's loss (Eq. 20-23): Dice plus cross-entropy, summed over the output and over sums of stage logits.

    Dice is TransUNet's: softmax, background included, squared denominators, pooled over the batch.

    Args:
        lambda_dice: weight of the Dice loss in Eq. 20.
        lambda_ce: weight of the cross-entropy in Eq. 20.
        subsets: `"all"` adds a term for every non-empty subset of the stages, which gives the paper's 16 terms.
            `"whole"` adds one term, for the sum of all stages.

    Raises:
        ValueError: if `subsets` has another value.
    """

    def __init__(
        self, lambda_dice: float = 0.7, lambda_ce: float = 0.3, subsets: Literal["all", "whole"] = "all"
    ) -> None:
        super().__init__()
        if subsets not in ("all", "whole"):
            raise ValueError(f"subsets must be 'all' or 'whole', got {subsets!r}.")
        self.lambda_dice = lambda_dice
        self.lambda_ce = lambda_ce
        self.subsets = subsets

    def forward(self, logits: Tensor | Sequence[Tensor], target: Tensor) -> Tensor:
        """Compute the loss as a scalar, in at least float32.

        Args:
            logits: the list that `FIFUNet` returns in training mode, or one tensor, which gives one term. Every tensor
                has shape (B, C, H, W).
            target: class indices of shape (B, H, W) or (B, 1, H, W). Pixels equal to `IGNORE_INDEX` are excluded.

        Raises:
            ValueError: if `target` has another shape.
        """
        output, *stages = [logits] if isinstance(logits, Tensor) else logits
        batch_size, _, *spatial_size = output.shape
        if list(target.shape) not in ([batch_size, *spatial_size], [batch_size, 1, *spatial_size]):
            raise ValueError(
                f"target must contain class indices of shape {(batch_size, 1, *spatial_size)}, "
                f"got shape {tuple(target.shape)}."
            )
        if self.subsets == "whole" and stages:
            stages = [sum(stages[1:], stages[0])]
        with torch.autocast(target.device.type, enabled=False):
            return self.sum_terms(output, stages, target.reshape(batch_size, *spatial_size).long())

    def sum_terms(self, output: Tensor, stages: list[Tensor], target: Tensor) -> Tensor:
        """Sum Eq. 20 over `output` and over every non-empty subset of `stages`.

        Args:
            output: fused logits of shape (B, C, H, W).
            stages: logits of each stage, of the same shape.
            target: int64 class indices of shape (B, H, W).
        """
        loss = self._compute_dice_ce(_promote_to_float32(output), target)
        for subset_size in range(1, len(stages) + 1):
            for subset in combinations(stages, subset_size):  # Eq. 21
                subset_logits = cast(Tensor, sum(map(_promote_to_float32, subset)))  # Eq. 22
                loss = loss + self._compute_dice_ce(subset_logits, target)  # Eq. 23
        return loss

    def _compute_dice_ce(self, logits: Tensor, target: Tensor) -> Tensor:
        """Compute one term of the loss (Eq. 20)."""
        valid_mask = (target != IGNORE_INDEX)[:, None]
        class_indices = torch.arange(logits.shape[1], device=target.device)
        one_hot = target[:, None] == class_indices[:, None, None]
        probabilities = logits.softmax(1) * valid_mask
        pixel_axes = (0, 2, 3)
        intersection = (probabilities * one_hot).sum(pixel_axes)
        denominator = probabilities.square().sum(pixel_axes) + one_hot.sum(pixel_axes)
        dice = (2 * intersection + DICE_SMOOTHING) / (denominator + DICE_SMOOTHING)
        cross_entropy_sum = F.cross_entropy(logits, target, ignore_index=IGNORE_INDEX, reduction="sum")
        cross_entropy = cross_entropy_sum / valid_mask.sum().clamp(min=1)
        return self.lambda_dice * (1 - dice).mean() + self.lambda_ce * cross_entropy


class BCEDiceLoss(nn.Module):
    """FM-Unet's loss: weighted binary cross-entropy plus one minus the mean soft Dice per image.

    Args:
        lambda_bce: weight of the binary cross-entropy.
        lambda_dice: weight of the Dice loss.
        batch: pool Dice over the batch. Per-image Dice does not penalize false positives where the target is empty.
        pos_weight: weight of foreground pixels in the cross-entropy, relative to background pixels.
    """

    def __init__(
        self, lambda_bce: float = 0.5, lambda_dice: float = 1.0, batch: bool = False, pos_weight: float = 1.0
    ) -> None:
        super().__init__()
        self.lambda_bce = lambda_bce
        self.lambda_dice = lambda_dice
        self.batch = batch
        self.pos_weight = pos_weight

    def forward(self, logits: Tensor | Sequence[Tensor], target: Tensor) -> Tensor:
        """Compute the loss as a scalar, in at least float32.

        Args:
            logits: tensor of shape (B, C, H, W), or the list that an `FMUnet` with a presence head returns in training
                mode. For the list, the head's cross-entropy is added, and Dice covers only non-empty targets.
            target: values in [0, 1] of shape (B, C, H, W). Pixels equal to `IGNORE_INDEX` are excluded. An image with
                such pixels and no foreground is also excluded from the presence head's cross-entropy.
        """
        presence_logits = None
        if not isinstance(logits, Tensor):
            logits, presence_logits = logits
        logits = _promote_to_float32(logits)
        valid_mask = (target != IGNORE_INDEX).to(logits.dtype)
        target = target * valid_mask
        bce = _compute_masked_bce(logits, target, valid_mask, logits.new_full((), self.pos_weight))

        group_count = 1 if self.batch else len(logits)
        probabilities = (logits.sigmoid() * valid_mask).reshape(group_count, -1)
        flat_target = target.reshape(group_count, -1)
        intersection = (probabilities * flat_target).sum(1)
        dice = (2 * intersection + DICE_SMOOTHING) / (probabilities.sum(1) + flat_target.sum(1) + DICE_SMOOTHING)
        if presence_logits is None:
            return self.lambda_bce * bce + self.lambda_dice * (1 - dice.mean())

        presence_target = target.amax((2, 3), keepdim=True).to(bce)
        is_presence_known = presence_target.maximum(valid_mask.amin((2, 3), keepdim=True))
        bce = bce + _compute_masked_bce(presence_logits.to(bce), presence_target, is_presence_known)
        has_foreground = flat_target.amax(1) > 0.5
        dice_loss_sum = ((1 - dice) * has_foreground).sum()
        return self.lambda_bce * bce + self.lambda_dice * dice_loss_sum / has_foreground.sum().clamp(min=1)


def _compute_masked_bce(logits: Tensor, target: Tensor, valid_mask: Tensor, pos_weight: Tensor | None = None) -> Tensor:
    """Average the binary cross-entropy over the elements where `valid_mask` is 1."""
    bce_sum = F.binary_cross_entropy_with_logits(logits, target, valid_mask, reduction="sum", pos_weight=pos_weight)
    return bce_sum / valid_mask.sum().clamp(min=1)


def _promote_to_float32(logits: Tensor) -> Tensor:
    """Convert half-precision logits to float32, and leave float64 unchanged."""
    return logits.to(torch.promote_types(logits.dtype, torch.float32))
