"""The forward pass of a training step."""

from typing import Any

import torch
from monai.inferers import Inferer
from torch import Tensor, nn

from bundles.utils.device import select_dtype


class AutocastInferer(Inferer):
    """Call the network under autocast. The `amp` option of MONAI's trainer has no effect on a CPU.

    Args:
        device: the training device.
        precision: "auto" for the device's fastest native type, or "fp32".

    Attributes:
        needs_grad_scaler: whether gradients must be scaled, as in float16. The trainer does that if `amp` is set.
    """

    def __init__(self, device: torch.device | str, precision: str = "auto") -> None:
        self.dtype = select_dtype(device, precision)
        self.needs_grad_scaler = self.dtype == torch.float16

    def __call__(self, inputs: Tensor, network: nn.Module) -> Any:  # type: ignore[override]
        with torch.autocast(inputs.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return network(inputs)
