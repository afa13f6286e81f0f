"""Scoring a model on cached cases, after its training has ended."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from ignite.engine import Events
from monai.data import Dataset
from monai.inferers import Inferer
from torch import nn

from bundles.data.case import Case
from bundles.data.case_loader import CaseDataLoader, get_case_batch_size
from bundles.data.case_transforms import get_case
from bundles.engines.evaluator import CaseEvaluator
from bundles.metrics.segmentation import compare_masks
from bundles.models.store import Model
from bundles.quality.statistics import PredictionStatistics
from bundles.transforms.restore import convert_tensor_to_mask, ensure_restored
from bundles.utils import distributed

type ClassDice = list[float | None]  # for each foreground class; None if neither mask has it


@dataclass(frozen=True)
class CaseScore:
    """The result of one case.

    Attributes:
        index: the case's position among the scored ones.
        dice: the Dice of each class, over all labelled frames.
        statistics: what confidence is estimated from, if it was requested.
    """

    index: int
    case: Case
    dice: ClassDice
    statistics: PredictionStatistics | None


@dataclass(frozen=True)
class CaseScorer:
    """Runs a config's validation components with the weights of any model.

    Attributes:
        network: the config's network, whose weights are replaced.
        inferer: the validation inferer.
        postprocessing: the validation postprocessing.
        device: the device for the network.
    """

    network: nn.Module
    inferer: Inferer
    postprocessing: Any
    device: torch.device | str

    def score_cases(
        self, model: Model, entries: Sequence[Any], load_item: Any, description: str, collect_statistics: bool = False
    ) -> list[CaseScore]:
        """Return the scores of all `entries` in their order, on every rank.

        Args:
            model: gives the weights and the classes.
            entries: one value for each case.
            load_item: converts an entry to a preprocessed item with a "label" on the original grid.
            description: the label of the progress bar.
            collect_statistics: also collect each case's `PredictionStatistics`.
        """
        if not entries:
            return []
        scores = []

        def add_scores(evaluator: CaseEvaluator) -> None:
            for item, output in zip(evaluator.state.batch, evaluator.state.output, strict=True):
                mask, label = (convert_tensor_to_mask(output[key]) for key in ("pred", "label"))
                dice = [result.dice for result in compare_masks(mask, label, len(model.metadata.classes))]
                scores.append(CaseScore(item["index"], get_case(item), dice, output.get("statistics")))

        dataset = Dataset(range(len(entries)), lambda index: {**load_item(entries[index]), "index": index})
        loader = CaseDataLoader(dataset, get_case_batch_size(model.preprocessing, self.device), description=description)
        network = model.load_weights_into(self.network)
        postprocessing = ensure_restored(self.postprocessing)
        evaluator = CaseEvaluator(self.device, loader, network, self.inferer, postprocessing, collect_statistics)
        evaluator.add_event_handler(Events.ITERATION_COMPLETED, add_scores)
        evaluator.run()
        loader.failure_log.raise_failures()
        return sorted(distributed.all_gather_items(scores), key=lambda score: score.index)
