"""Unoptimized transcriptions of the papers' equations, evaluated with the parameters of `shared_networks` modules.

The tests compare the modules with these functions, and the benchmarks time them as the "literal" baseline.
Variables have the papers' names. All feature maps have shape (B, C, H, W).
"""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shared_networks import FMUnet

_DICE_SMOOTHING = 1e-5


def upsample_bilinear(x: Tensor, factor: int, align_corners: bool = False) -> Tensor:
    """Upsample the height and width of `x` by `factor`."""
    return F.interpolate(x, scale_factor=factor, mode="bilinear", align_corners=align_corners)


def forward_csi(module: Any, x: Tensor, y: Tensor) -> Tensor:
    """Evaluate FIF-UNet's Eq. 1-11 with the layers of a `CSI`, on encoder features `x` and decoder features `y`."""
    ciu = module.ciu
    siu = module.siu
    w_x = torch.sigmoid(F.adaptive_avg_pool2d(ciu.weights_x.mix(x), 1))  # Eq. 1
    w_y = torch.sigmoid(F.adaptive_avg_pool2d(ciu.weights_y.mix(y), 1))  # Eq. 2
    x1 = ciu.conv_x(x)  # Eq. 3
    x2 = w_y * x1  # Eq. 4
    y1 = ciu.conv_y(y)  # Eq. 5
    y2 = w_x * y1  # Eq. 6
    x = x1 + x2  # Eq. 7
    y = y1 + y2  # Eq. 8
    q = torch.cat([siu.squeeze_x(x), siu.squeeze_y(y)], 1)  # Eq. 9
    p = siu.mix(q)  # Eq. 10
    return x * torch.sigmoid(p) + y * torch.sigmoid(p)  # Eq. 11


def forward_cose(module: Any, z: Tensor) -> Tensor:
    """Evaluate FIF-UNet's Eq. 12-15 with the layers of a `CoSE`."""
    z3 = module.block[1](module.block[0](z)) + module.shortcut(z)  # Eq. 12-14
    return z3 * torch.sigmoid(module.excite(F.adaptive_avg_pool2d(z3, 1))) + z3  # Eq. 15


def forward_mlf(module: Any, stages: Sequence[Tensor]) -> list[Tensor]:
    """Evaluate FIF-UNet's Eq. 16-19 with the layers of an `MLF`. Return the fused logits, then each stage's."""
    stage_logits = [
        head(upsample_bilinear(stage, factor))  # Eq. 16
        for head, stage, factor in zip(module.heads, stages, module.factors, strict=True)
    ]
    class_count = stage_logits[0].shape[1]
    y_c = torch.cat([y[:, c : c + 1] for c in range(class_count) for y in stage_logits], 1)  # Eq. 17
    return [module.inter(F.relu(module.norm(module.intra(y_c)))), *stage_logits]  # Eq. 18-19


def forward_fif_unet(network: Any, image: Tensor) -> list[Tensor]:
    """Evaluate a `FIFUNet` that has CSI, CoSE and MLF. Return the fused logits, then each stage's."""
    *skips, coarsest_features = network.encoder(network.adapter(image))
    d = forward_cose(network.bottleneck[1], network.bottleneck[0](coarsest_features))
    stages: list[Tensor] = []
    for stage in network.decoder.stages:
        d = stage.up.conv(upsample_bilinear(d, 2))
        if stage.fuse is not None:
            d = forward_csi(stage.fuse, skips.pop(), d)
        d = forward_cose(stage.block, d)
        stages.insert(0, d)
    return forward_mlf(network.decoder.head, stages)


def forward_fm_unet(network: Any, image: Tensor) -> Tensor:
    """Evaluate an `FMUnet` that has both feedback paths and no timm encoder, and return its logits.

    The notation is that of `shared_networks.fm_blocks`. Each primary block E_i includes its max pooling.
    """
    fx: list[Tensor] = []
    b = None
    for level in network.encoder:
        x = level.primary(fx[-1] if fx else image)
        a = level.feedback.ahead(x)
        if b is None:
            b = level.feedback.feedback.block(_upsample_features(a))
        else:
            b = _apply_block(level.feedback.feedback.block, _upsample_features(a), F.max_pool2d(b, 2))
        fx.append(_apply_block(level.feedback.update, b, x))
    assert b is not None

    fy = fx[-1]
    c = b
    for i, level in zip(range(len(fx) - 2, 0, -1), network.decoder, strict=False):
        y = _apply_block(level.primary.block, _upsample_features(fy), fx[i])
        a = _apply_block(level.feedback.ahead.block, _upsample_features(y), fx[i - 1])
        c = _apply_block(level.feedback.feedback.block, _upsample_features(c), F.max_pool2d(a, 2))
        fy = _apply_block(level.feedback.update, c, y, fx[i])
    return network.head(_apply_block(network.decoder[-1].primary.block, _upsample_features(fy), fx[0]))


def _upsample_features(x: Tensor) -> Tensor:
    """Apply FM-Unet's U: bilinear x2 upsampling with aligned corners."""
    return upsample_bilinear(x, 2, align_corners=True)


def _apply_block(block: nn.Module, *inputs: Tensor) -> Tensor:
    """Apply `block` to the concatenation of `inputs` along the channel axis."""
    return block(torch.cat(inputs, 1))


def compute_dice_ce_loss(logits: Tensor, target: Tensor) -> Tensor:
    """Compute FIF-UNet's Eq. 20 with TransUNet's Dice, for logits (B, C, H, W) and class indices (B, H, W)."""
    probabilities = logits.softmax(1)
    class_count = logits.shape[1]
    dice_loss_sum = logits.new_zeros(())
    for class_index in range(class_count):
        prediction = probabilities[:, class_index]
        label = (target == class_index).to(probabilities.dtype)
        numerator = 2 * (prediction * label).sum() + _DICE_SMOOTHING
        denominator = (prediction * prediction).sum() + (label * label).sum() + _DICE_SMOOTHING
        dice_loss_sum = dice_loss_sum + 1 - numerator / denominator
    return 0.7 * dice_loss_sum / class_count + 0.3 * F.cross_entropy(logits, target)


def compute_mutation_loss(outputs: Sequence[Tensor], target: Tensor) -> Tensor:
    """Compute FIF-UNet's Eq. 21-23, for the list that `forward_fif_unet` returns and class indices (B, H, W)."""
    output, *stage_logits = outputs
    loss = compute_dice_ce_loss(output, target)
    for subset_size in range(1, len(stage_logits) + 1):
        for subset in combinations(stage_logits, subset_size):  # Eq. 21
            loss = loss + compute_dice_ce_loss(sum(subset[1:], subset[0]), target)  # Eq. 22-23
    return loss


def compute_bce_dice_loss(logits: Tensor, target: Tensor) -> Tensor:
    """Compute FM-Unet's loss with per-image Dice, for logits and a target in [0, 1] of the same shape."""
    probabilities = logits.sigmoid()
    dice_scores = [
        (2 * (prediction * label).sum() + _DICE_SMOOTHING) / (prediction.sum() + label.sum() + _DICE_SMOOTHING)
        for prediction, label in zip(probabilities, target, strict=True)
    ]
    return 0.5 * F.binary_cross_entropy(probabilities, target) + 1 - torch.stack(dice_scores).mean()


class ReferenceNetwork(nn.Module):
    """Evaluate a network by `forward_fif_unet` or `forward_fm_unet` instead of its `forward` method.

    Args:
        network: a `FIFUNet` or an `FMUnet`.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> Any:
        """Return what the network returns in the current mode."""
        if isinstance(self.network, FMUnet):
            return forward_fm_unet(self.network, image)
        outputs = forward_fif_unet(self.network, image)
        return outputs if self.training else outputs[0]
