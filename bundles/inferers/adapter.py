"""Using any of MONAI's inferers with a 2D network."""

from functools import partial

import torch
from monai.inferers import Inferer, SliceInferer
from monai.utils import ensure_tuple
from torch import Tensor, nn

from bundles.inferers.slice_inferer import BatchedSliceInferer
from bundles.utils.errors import UserError
from bundles.utils.logits import get_primary_logits

_SLICE_BATCH_SIZE = 8


class SliceWiseAdapter(Inferer):
    """Lets an inferer for 2D or 3D networks run a 2D network on a volume whose last axis holds the slices.

    Args:
        inferer: such as `SlidingWindowInferer` with a 2D or 3D window, `SliceInferer` or `SimpleInferer`.
    """

    def __init__(self, inferer: Inferer) -> None:
        self.inferer = inferer

    def __call__(self, inputs: Tensor, network: nn.Module) -> Tensor:  # type: ignore[override]
        images = inputs.as_subclass(Tensor)
        predict = partial(_predict_slice_wise, network)
        is_slice_inferer = isinstance(self.inferer, SliceInferer)
        if isinstance(self.inferer, SliceInferer) and images.ndim == 5 and self.inferer.spatial_dim != 2:
            raise UserError(
                f"SliceInferer has spatial_dim {self.inferer.spatial_dim}, but the slices are on axis 2 of the image."
            )
        has_3d_window = len(ensure_tuple(getattr(self.inferer, "roi_size", ()))) == 3
        if images.ndim == 4 or has_3d_window or is_slice_inferer:
            return self.inferer(images, predict)
        batches = _flatten_slices(images).split(_SLICE_BATCH_SIZE)
        return _unflatten_slices(torch.cat([self.inferer(batch, predict) for batch in batches]), len(images))


def adapt_inferer(inferer: Inferer) -> Inferer:
    """Return an inferer that runs a 2D network on volumes: `inferer` itself, or a `SliceWiseAdapter` around it."""
    return inferer if isinstance(inferer, BatchedSliceInferer | SliceWiseAdapter) else SliceWiseAdapter(inferer)


def _predict_slice_wise(network: nn.Module, images: Tensor) -> Tensor:
    if images.ndim == 4:
        return get_primary_logits(network(images))
    return _unflatten_slices(get_primary_logits(network(_flatten_slices(images))), len(images))


def _flatten_slices(volumes: Tensor) -> Tensor:
    return volumes.movedim(4, 1).flatten(0, 1)


def _unflatten_slices(slices: Tensor, volume_count: int) -> Tensor:
    return slices.unflatten(0, (volume_count, -1)).movedim(1, 4)
