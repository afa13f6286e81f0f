"""Installing the model of a run in its bundle, if it is better than the installed one."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from bundles.config import catalog
from bundles.data.dataset import CachedCase, get_cached_cases, select_unseen_cases
from bundles.engines.pipeline import InferencePipeline
from bundles.engines.run_config import RunConfig
from bundles.engines.run_directory import RunDirectory
from bundles.engines.scorer import CaseScore, CaseScorer
from bundles.handlers.base import TrainingEvents, TrainingHandler
from bundles.metrics.paired_dice import compare_paired_dice
from bundles.models.installation import format_install_command, install_model
from bundles.models.store import Model, has_model, load_model
from bundles.utils import distributed
from bundles.utils.errors import UserError
from bundles.utils.reference import Item

log = logging.getLogger(__name__)


class ModelInstaller(TrainingHandler):
    """Install the run's model in the bundle, as the run's `install` option says.

    With "auto", the new model and the installed one are scored on the validation cases that neither was trained on.
    The new one is installed only if the 95% interval of their paired difference in Dice lies above zero.

    Args:
        run_config: gives the `install` option.
        run_directory: where the new model is.
        bundle_root: the bundle's directory.
        validation_dataset: the run's validation cases.
        scorer: scores the new model.
    """

    def __init__(
        self,
        run_config: RunConfig,
        run_directory: RunDirectory,
        bundle_root: str | Path,
        validation_dataset: Any,
        scorer: CaseScorer,
    ) -> None:
        self.install = run_config.options.install
        self.run_directory = run_directory
        self.bundle_root = Path(bundle_root)
        self.validation_dataset = validation_dataset
        self.scorer = scorer

    def add_event_handlers(self, trainer: Any) -> None:
        if self.install:
            trainer.add_event_handler(TrainingEvents.MODEL_CALIBRATED, self._install_model)

    def _install_model(self) -> None:
        run_dir = self.run_directory.path
        model = load_model(run_dir)
        if catalog.is_installed(self.bundle_root):
            log.info(
                "%s is in an installed package, so it is not changed. Use `--model_dir %s`.", self.bundle_root, run_dir
            )
        elif self.install == "auto" and not self._is_improvement(model):
            command = format_install_command(self.bundle_root, run_dir)
            log.info("The bundle keeps its model. To replace it anyway: %s", command)
        elif distributed.is_main_process():
            log.info("%s", install_model(model, self.bundle_root))

    def _is_improvement(self, model: Model) -> bool:
        if not has_model(self.bundle_root / "models"):
            return True
        try:
            baseline = load_model(self.bundle_root / "models")
            cases = self._select_unseen_cases(model, baseline)
            baseline_scores = self._score_baseline(cases)
        except UserError as error:
            log.info("The bundle's model cannot be compared with the new one: %s", error)
            return False
        new_scores = self.scorer.score_cases(model, cases, CachedCase.create_validation_item, "Scoring the new model")
        comparison = compare_paired_dice(
            (new.case.group, list(zip(old.dice, new.dice, strict=True)))
            for new, old in zip(new_scores, baseline_scores, strict=True)
        )
        interval = comparison.interval
        log.info(
            "On %d validation cases, the new model has Dice %.4f and the bundle's %.4f. The difference is %+.4f (%s).",
            comparison.case_count,
            comparison.dice_after,
            comparison.dice_before,
            comparison.difference,
            "95% interval {:+.4f} to {:+.4f}".format(*interval) if interval else "no interval from a single patient",
        )
        return comparison.outcome == "better"

    def _select_unseen_cases(self, model: Model, baseline: Model) -> list[CachedCase]:
        """Return the validation cases of the groups on which neither model was trained."""
        if baseline.metadata.classes != model.metadata.classes:
            raise UserError("it has other classes.")
        settings = model.preprocessing
        cases = get_cached_cases(self.validation_dataset, settings.mean, settings.std)
        unseen_cases = select_unseen_cases(cases, {*model.metadata.trained_on, *baseline.metadata.trained_on})
        if not unseen_cases:
            scores = baseline.metadata.validation
            suffix = f" On the validation cases of its run, it scored {scores['dice']:.4f}." if scores else ""
            raise UserError(f"there is no validation case that neither was trained on.{suffix}")
        return unseen_cases

    def _score_baseline(self, cases: Sequence[CachedCase]) -> list[CaseScore]:
        """Score the installed model. The images are read again, since it may have other preprocessing."""
        device = torch.device(self.scorer.device)
        pipeline = InferencePipeline.from_config(self.bundle_root, self.bundle_root / "models", device)

        def load_item(cached: CachedCase) -> Item:
            return pipeline.preprocessing({**cached.create_validation_item(), "image": cached.case.image})

        scorer = CaseScorer(pipeline.network, pipeline.inferer, pipeline.postprocessing, device)
        return scorer.score_cases(pipeline.model, cases, load_item, "Scoring the installed model")
