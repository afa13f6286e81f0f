"""Calibrating the model of a run."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from bundles.data.dataset import get_cached_cases
from bundles.data.patch_loader import CaseIndex
from bundles.engines.calibration import (
    DEGRADED_COPY_COUNT,
    MAX_CASE_COUNT,
    MIN_CASE_COUNT,
    CalibrationCases,
    calibrate_model,
    find_unmet_precondition,
    sample_cases,
)
from bundles.engines.run_config import RunConfig
from bundles.engines.run_directory import RunDirectory
from bundles.engines.scorer import CaseScorer
from bundles.handlers.base import TrainingEvents, TrainingHandler
from bundles.models.store import Model, has_model, load_model

log = logging.getLogger(__name__)

# The pixels that calibration may segment for each pixel that was trained on. That takes a tenth of the training time.
_BUDGET_FRACTION = 0.3
_MIN_TRAINING_CASE_COUNT = 8
_MIN_DRIFT_SLICE_COUNT = 32  # to measure how fine-tuning has shifted the features


class ConfidenceCalibrationHandler(TrainingHandler):
    """Add a calibration to the saved model when training has finished.

    Args:
        run_config: names the parent model, whose calibration a fine-tuned model extends.
        run_directory: where the model is.
        training_cases: the run's training cases.
        validation_dataset: the run's validation cases.
        scorer: runs the network.
    """

    def __init__(
        self,
        run_config: RunConfig,
        run_directory: RunDirectory,
        training_cases: CaseIndex,
        validation_dataset: Any,
        scorer: CaseScorer,
    ) -> None:
        self.parent_dir = run_config.options.finetune
        self.run_directory = run_directory
        self.training_cases = training_cases.cases
        self.validation_dataset = validation_dataset
        self.scorer = scorer

    def add_event_handlers(self, trainer: Any) -> None:
        trainer.add_event_handler(TrainingEvents.MODEL_SAVED, self._calibrate_model)

    def _calibrate_model(self, trainer: Any) -> None:
        model = load_model(self.run_directory.path)
        if model.metadata.calibration:  # a resumed run has kept its earlier model
            return
        parent = self._load_parent(model)
        training = self.training_cases
        validation = get_cached_cases(self.validation_dataset, model.preprocessing.mean, model.preprocessing.std)
        if precondition := find_unmet_precondition(self.scorer, len(training), len(validation), parent is not None):
            log.info("The model will give no confidence: %s", precondition)
            return
        case_count = self._compute_case_count(model, trainer.state.iteration, parent is not None)
        drift_case_count = _MIN_DRIFT_SLICE_COUNT // len(training[0].image.intensities) if parent else 0
        cases = CalibrationCases(
            training=sample_cases(training, max(case_count, drift_case_count, _MIN_TRAINING_CASE_COUNT)),
            validation=sample_cases(validation, case_count),
            labeled=sample_cases(training, MAX_CASE_COUNT),
        )
        calibrate_model(model, self.run_directory.path, cases, self.scorer, parent)

    def _compute_case_count(self, model: Model, iteration_count: int, has_parent: bool) -> int:
        """Return the number of validation cases that the budget allows."""
        recipe = model.metadata.recipe
        budget_pixels = _BUDGET_FRACTION * iteration_count * recipe.batch_size * recipe.sample_size**2
        case_pixels = np.mean([cached.image.intensities[:, 0].numel() for cached in self.training_cases])
        pass_count = 2 + DEGRADED_COPY_COUNT + has_parent  # the parent segments the training cases too
        return int(np.clip(budget_pixels / (pass_count * case_pixels), MIN_CASE_COUNT, MAX_CASE_COUNT))

    def _load_parent(self, model: Model) -> Model | None:
        """Return the model that was fine-tuned, if it has a calibration for the same classes and preprocessing."""
        if not self.parent_dir:
            return None
        if not has_model(Path(str(self.parent_dir))):
            log.warning("%s no longer holds the parent model, so its calibration is not kept.", self.parent_dir)
            return None
        parent = load_model(str(self.parent_dir))
        has_same_classes = parent.metadata.classes == model.metadata.classes
        is_same_task = has_same_classes and parent.metadata.has_same_preprocessing(model.metadata)
        return parent if is_same_task and parent.metadata.calibration else None
