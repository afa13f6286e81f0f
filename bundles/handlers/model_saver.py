"""Selecting and saving the model of a run."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from bundles.data.patch_loader import CaseIndex
from bundles.engines.run_config import RunConfig
from bundles.engines.run_directory import RunDirectory
from bundles.handlers.base import TrainingEvents, TrainingHandler
from bundles.handlers.validation import SiteAveragedDice
from bundles.models.metadata import ModelMetadata
from bundles.models.recipe import CUSTOM, Recipe
from bundles.models.store import Model, has_model, load_model
from bundles.utils import distributed
from bundles.utils.device import describe_device

log = logging.getLogger(__name__)


class BestModelSaver(TrainingHandler):
    """Save the model after each validation, unless the recipe selects by validation and the saved one is better.

    The best score is read from the saved model's metadata, so it always belongs to the saved weights. MONAI's
    `CheckpointSaver` forgets it when a run is resumed, and saves nothing without validation cases.

    Args:
        run_config: gives the metadata, to which the run's results are added.
        run_directory: where the model is saved.
        network: the network being trained.
        training_cases: the cases that the metadata lists as trained on.
        validator: the evaluator, whose `metric_cmp_fn` compares the values of a custom key metric.
        key_metric: the validator's key metrics. The first one selects the model.
        val_interval: the number of epochs between validations, for the metadata.
    """

    def __init__(
        self,
        run_config: RunConfig,
        run_directory: RunDirectory,
        network: nn.Module,
        training_cases: CaseIndex,
        validator: Any,
        key_metric: Mapping[str, Any] | None,
        val_interval: int,
    ) -> None:
        self.run_config = run_config
        self.run_directory = run_directory
        self.network = network
        self.training_cases = training_cases
        self.validator = validator
        self.val_interval = val_interval
        metric_name, metric = next(iter((key_metric or {}).items()), (None, None))
        self._custom_metric_name = None if isinstance(metric, SiteAveragedDice) else metric_name

    def add_event_handlers(self, trainer: Any) -> None:
        self._max_epochs = trainer.state.max_epochs  # which a time budget reduces later
        if distributed.is_main_process():
            trainer.add_event_handler(TrainingEvents.VALIDATION_COMPLETED, self._save_if_best)
            trainer.add_event_handler(TrainingEvents.MODEL_SAVED, self._log_model)

    def _save_if_best(self, trainer: Any) -> None:
        run_dir = self.run_directory.path
        metrics = trainer.state.validation_metrics
        scores = dict(metrics["validation"]) if metrics else None
        if scores and self._custom_metric_name:
            scores["chosen_by"] = {self._custom_metric_name: float(metrics[self._custom_metric_name])}
        if scores and self.run_config.metadata.recipe.selects_by_validation and has_model(run_dir):
            saved_scores = load_model(run_dir).metadata.validation
            if saved_scores and self._is_better(saved_scores, scores):
                return
        Model.from_network(self.network, self._create_metadata(trainer, scores)).save_to_directory(run_dir)

    def _is_better(self, scores: Mapping[str, Any], other_scores: Mapping[str, Any]) -> bool:
        if name := self._custom_metric_name:
            return self.validator.metric_cmp_fn(scores["chosen_by"][name], other_scores["chosen_by"][name])
        return scores["dice"] > other_scores["dice"]

    def _create_metadata(self, trainer: Any, scores: dict[str, Any] | None) -> ModelMetadata:
        state = trainer.state
        results = {
            "recipe": self._get_effective_recipe(trainer),
            "training": {
                "epochs": state.epoch,
                "steps": state.iteration,
                "minutes": round(state.training_seconds / 60, 2),
                "cases": len(self.training_cases.cases),
                "hardware": f"{distributed.get_world_size()} x {describe_device(state.device)}",
                "torch": str(torch.__version__),
            },
            "validation": scores,
            "trained_on": tuple(sorted(self.training_cases.fingerprints)),
        }
        return self.run_config.metadata.model_copy(update=results)

    def _get_effective_recipe(self, trainer: Any) -> Recipe:
        """Return the recipe with the values that overrides of the config have replaced."""
        metadata = self.run_config.metadata
        values: dict[str, Any] = {key: CUSTOM for key in ("loss", "optimizer") if key in metadata.components}
        values["val_interval"] = self.val_interval
        if "optimizer" in metadata.components:
            values["learning_rate"] = trainer.optimizer.defaults.get("lr", 0)
            values["weight_decay"] = trainer.optimizer.defaults.get("weight_decay", 0)
        if self._max_epochs != self.run_config.max_epochs:
            values["epochs"] = self._max_epochs
        return metadata.recipe.model_copy(update=values)

    def _log_model(self) -> None:
        scores = load_model(self.run_directory.path).metadata.validation
        suffix = f", with validation Dice {scores['dice']:.4f}" if scores else ""
        log.info("The model is in %s%s.", self.run_directory.path, suffix)
