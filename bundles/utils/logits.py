"""Conversions of a network's outputs."""

import torch
from torch import Tensor


def get_primary_logits(output: Tensor | list[Tensor] | tuple[Tensor, ...]) -> Tensor:
    """Return the prediction among a network's outputs.

    A second output of size 1x1 is FM-Unet's presence logit, which is an upper bound on the prediction.
    """
    if isinstance(output, Tensor):
        return output
    has_presence_logit = len(output) == 2 and output[1].shape[2:] == (1, 1)
    return torch.minimum(*output) if has_presence_logit else output[0]


def expand_binary_logits(logits: Tensor, dim: int = 1) -> Tensor:
    """Return logits whose softmax along `dim` gives the class probabilities.

    A single logit becomes two, for the background and the class. Several logits are returned unchanged.
    """
    return torch.cat([-logits, logits], dim) / 2 if logits.shape[dim] == 1 else logits
