"""Using any loss function with these networks and labels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bundles.io.labels import IGNORE_INDEX
from bundles.utils.errors import UserError
from bundles.utils.logits import get_primary_logits
from shared_networks import BCEDiceLoss, MutationLoss

type LossFunction = Callable[[Any, Tensor], Tensor]

_SATURATED_LOGIT = 20.0


def adapt_loss(loss: LossFunction, sigmoid_output: bool) -> LossFunction:
    """Return a loss that accepts all outputs of a network, and labels with `IGNORE_INDEX`.

    The losses of `shared_networks` do so already. Any other one receives the primary logits in float32.

    Args:
        loss: maps a prediction and labels of shape (batch, 1, row, column) to a scalar.
        sigmoid_output: whether the network has a single output channel.

    Raises:
        UserError: if the loss is known to need another number of output channels.
    """
    modules = list(loss.modules()) if isinstance(loss, nn.Module) else []
    needs_softmax = isinstance(loss, MutationLoss | nn.CrossEntropyLoss) or any(
        getattr(module, "softmax", False) is True for module in modules
    )
    if needs_softmax if sigmoid_output else isinstance(loss, BCEDiceLoss):
        channels = "one output channel" if sigmoid_output else "an output channel for each class"
        raise UserError(
            f"{type(loss).__name__} cannot train a network with {channels}. "
            f"Set the preset's `sigmoid_output` to {not sigmoid_output}."
        )
    return loss if isinstance(loss, MutationLoss | BCEDiceLoss) else partial(_compute_masked_loss, loss)


def _compute_masked_loss(loss: LossFunction, output: Any, labels: Tensor) -> Tensor:
    """Replace ignored pixels by background in both the labels and the logits, so that they have no gradient."""
    logits = get_primary_logits(output).float()
    is_ignored = labels == IGNORE_INDEX
    background_logits = logits.new_full((logits.shape[1], 1, 1), -_SATURATED_LOGIT)
    if logits.shape[1] > 1:
        background_logits[0] = _SATURATED_LOGIT
    logits = torch.where(is_ignored, background_logits, logits)
    labels = labels.masked_fill(is_ignored, 0)
    return loss(logits, labels[:, 0].long() if isinstance(loss, nn.CrossEntropyLoss) else labels)
