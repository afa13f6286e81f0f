"""MONAI's evaluator for cases that differ in size and can fail."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from ignite.engine import Events
from monai.data import MetaTensor, decollate_batch
from monai.engines import IterationEvents, SupervisedEvaluator
from monai.inferers import Inferer
from torch import Tensor, nn

from bundles.inferers.adapter import adapt_inferer
from bundles.inferers.slice_inferer import BatchedSliceInferer
from bundles.quality.class_sizes import measure_class_sizes
from bundles.quality.statistics import StatisticsCollector
from bundles.transforms.geometry import get_geometry
from bundles.transforms.restore import convert_tensor_to_mask
from bundles.utils.reference import Item


class CaseEvaluator(SupervisedEvaluator):
    """A `SupervisedEvaluator` whose batches are lists of items, so that images and labels are never collated.

    After each iteration, `state.batch` and `state.output` are lists with a dictionary for each case, as in a
    decollating engine. An output has "image", "pred" and, for a labelled case, "label".

    Args:
        device: the device for the network.
        val_data_loader: a `CaseDataLoader`, or a MONAI `DataLoader`.
        network: a 2D network.
        inferer: a `BatchedSliceInferer`, or any of MONAI's inferers.
        postprocessing: the transforms for each output.
        collect_statistics: add the `PredictionStatistics` of each case to its output as "statistics". This needs a
            `BatchedSliceInferer`.
        options: further arguments of `SupervisedEvaluator`.
    """

    def __init__(
        self,
        device: torch.device | str,
        val_data_loader: Any,
        network: nn.Module,
        inferer: Inferer,
        postprocessing: Any = None,
        collect_statistics: bool = False,
        **options: Any,
    ) -> None:
        self.collect_statistics = collect_statistics and isinstance(inferer, BatchedSliceInferer)
        self._collector: StatisticsCollector | None = None
        super().__init__(
            torch.device(device),
            val_data_loader,
            network.to(device),
            prepare_batch=self._prepare_batch,
            inferer=adapt_inferer(inferer),
            postprocessing=postprocessing,
            decollate=False,
            **options,
        )
        self.add_event_handler(Events.GET_BATCH_COMPLETED, self._decollate_input)
        self.add_event_handler(IterationEvents.FORWARD_COMPLETED, self._decollate_output)
        self.add_event_handler(IterationEvents.MODEL_COMPLETED, self._add_statistics)

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        """Evaluate all cases once."""
        # ignite would repeat cases until it has as many batches as in the previous run.
        self.state.epoch_length = None
        super().run(global_epoch)

    def _decollate_input(self) -> None:
        if isinstance(self.state.batch, Mapping):
            self.state.batch = decollate_batch(self.state.batch)

    def _prepare_batch(self, items: list[Item], device: Any = None, non_blocking: bool = False, **_: Any) -> Any:
        """Return the images, no labels, and the further arguments and keyword arguments of the inferer."""
        self._collector = StatisticsCollector() if self.collect_statistics else None
        inferer_args = (self._collector,) if self._collector else ()
        return stack_images(items).to(device, non_blocking=non_blocking), None, inferer_args, {}

    def _decollate_output(self) -> None:
        self.state.output = [
            {key: item[key] for key in ("image", "label") if key in item}
            | {"pred": ensure_metadata(prediction, item["image"])}
            for item, prediction in zip(self.state.batch, self.state.output["pred"], strict=True)
        ]

    def _add_statistics(self) -> None:
        if self._collector is not None:
            add_prediction_statistics(self._collector, self.state.output)


def stack_images(items: Sequence[Item]) -> Tensor:
    """Return the images of `items` as a batch. A single image keeps its metadata, which the inferer uses."""
    images = [item["image"] for item in items]
    return images[0][None] if len(images) == 1 else torch.stack([image.as_tensor() for image in images])


def ensure_metadata(prediction: Tensor, image: MetaTensor) -> MetaTensor:
    """Return `prediction` as a `MetaTensor`. A plain tensor lies on the grid of `image`, and receives its metadata."""
    return prediction if isinstance(prediction, MetaTensor) else MetaTensor(prediction, meta=dict(image.meta))


def add_prediction_statistics(collector: StatisticsCollector, outputs: list[Item]) -> None:
    """Store each case's `PredictionStatistics` under "statistics" in its postprocessed output."""
    geometries = [get_geometry(output["image"]) for output in outputs]
    all_statistics = collector.compute_statistics([geometry.is_fundus for geometry in geometries])
    for output, geometry, statistics in zip(outputs, geometries, all_statistics, strict=True):
        mask = convert_tensor_to_mask(output["pred"])
        class_sizes = measure_class_sizes(mask, geometry.voxel_ml, len(statistics.class_fractions))
        output["statistics"] = replace(statistics, class_sizes=class_sizes)
