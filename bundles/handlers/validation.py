"""Validation during training, and the metric by which a model is selected."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from ignite.engine import Events
from monai.handlers import ValidationHandler
from torch import nn

from bundles.data.case_transforms import get_case
from bundles.data.frames import iterate_labeled_frames
from bundles.engines.scorer import ClassDice
from bundles.handlers.base import TrainingEvents, is_training_finished
from bundles.metrics.segmentation import compare_masks
from bundles.transforms.restore import convert_tensor_to_mask
from bundles.utils import distributed


class SiteAveragedDice:
    """The mean Dice of the default protocol on each image's original grid, with equal weight for each site.

    The scores by class and by site are stored as the metric "validation". MONAI's `MeanDice` does not count a
    false-positive structure, and supports neither sites nor ignored labels.

    Args:
        classes: the class names by label value, starting with the background.
    """

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = classes
        self._rows: list[tuple[str, ClassDice]] = []

    def attach(self, evaluator: Any, name: str) -> None:
        """Compute the metric in each run of `evaluator`, and store it under `name`."""
        evaluator.add_event_handler(Events.ITERATION_COMPLETED, self._add_batch)
        evaluator.add_event_handler(Events.EPOCH_COMPLETED, self._compute_metric, name)

    def _add_batch(self, evaluator: Any) -> None:
        for item, output in zip(evaluator.state.batch, evaluator.state.output, strict=True):
            masks = (convert_tensor_to_mask(output[key]) for key in ("pred", "label"))
            for _, mask, label in iterate_labeled_frames(*masks):
                dice = [result.dice for result in compare_masks(mask, label, len(self.classes))]
                self._rows.append((get_case(item).site, dice))

    def _compute_metric(self, evaluator: Any, name: str) -> None:
        rows = distributed.all_gather_items(self._rows)
        self._rows = []
        rows_by_site = defaultdict(list)
        for site, dice in rows:
            rows_by_site[site].append(dice)
        class_means_by_site = {site: self._average_classes(rows_by_site[site]) for site in sorted(rows_by_site)}
        per_site = {site: fmean(means.values()) for site, means in class_means_by_site.items() if means}
        site_rows = [[means.get(name) for name in self.classes[1:]] for means in class_means_by_site.values()]
        mean_dice = fmean(per_site.values()) if per_site else 0.0
        details = {"cases": len(rows), "dice": mean_dice, "per_class": self._average_classes(site_rows)}
        if len(rows_by_site) > 1:
            details["per_site"] = per_site
        evaluator.state.metrics |= {name: mean_dice, "validation": details}

    def _average_classes(self, rows: Sequence[ClassDice]) -> dict[str, float]:
        """Return the mean of each class that has a score in any row, by name."""
        means = {}
        for index, name in enumerate(self.classes[1:]):
            if scores := [score for row in rows if (score := row[index]) is not None]:
                means[name] = fmean(scores)
        return means


class FinalValidationHandler(ValidationHandler):
    """A `ValidationHandler` that also validates the final weights, and publishes the metrics to the other handlers.

    Args:
        validator: the evaluator to run.
        interval: the number of epochs between validations.
        network: the network being trained, whose buffers are synchronized across ranks first.
        classes: the class names by label value.
        key_metric: the validator's key metrics. Unless a `SiteAveragedDice` is among them, one is added as "dice",
            since every model's metadata reports it.
    """

    def __init__(
        self,
        validator: Any,
        interval: int,
        network: nn.Module,
        classes: Sequence[str],
        key_metric: Mapping[str, Any] | None,
    ) -> None:
        super().__init__(interval, validator)
        self.network = network
        self._validated_iteration = 0
        if not any(isinstance(metric, SiteAveragedDice) for metric in (key_metric or {}).values()):
            SiteAveragedDice(classes).attach(validator, "dice")

    def attach(self, engine: Any) -> None:
        """Register this handler with the trainer `engine`."""
        engine.register_events(*TrainingEvents)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._evaluate_epoch)
        engine.add_event_handler(Events.TERMINATE, self)

    def __call__(self, engine: Any) -> None:
        """Validate the current weights, unless that has been done, and fire `VALIDATION_COMPLETED`."""
        if self._validated_iteration == engine.state.iteration:
            return
        self._validated_iteration = engine.state.iteration
        engine.state.validation_metrics = {}
        validator: Any = self.validator
        if len(validator.data_loader.dataset):
            distributed.broadcast_buffers(self.network)
            super().__call__(engine)
            engine.state.validation_metrics = dict(validator.state.metrics)
        engine.fire_event(TrainingEvents.VALIDATION_COMPLETED)

    def _evaluate_epoch(self, trainer: Any) -> None:
        trainer.state.validation_metrics = {}
        if trainer.state.epoch % self.interval == 0 or is_training_finished(trainer):
            self(trainer)
        trainer.fire_event(TrainingEvents.EPOCH_EVALUATED)
