"""The start and the end of a training run."""

import logging
from dataclasses import asdict
from typing import Any

from ignite.engine import Events
from torch import nn
from torch.backends import cudnn

from bundles.config.context import WorkflowContext
from bundles.config.provenance import describe_custom_components
from bundles.data.case_transforms import get_case, get_fingerprints
from bundles.data.dataset import CompressedCacheDataset
from bundles.data.patch_loader import CaseIndex
from bundles.engines.initialization import create_initial_weights
from bundles.engines.run_config import RunConfig
from bundles.engines.run_directory import CONFIG_FILE, RUN_FILE, SPLIT_FILE, RunDirectory
from bundles.handlers.base import TrainingEvents, TrainingHandler
from bundles.utils import distributed
from bundles.utils.errors import UserError
from bundles.utils.files import exists, write_json

log = logging.getLogger(__name__)


class TrainingRunHandler(TrainingHandler):
    """Check the split, hold the run directory, and fire the events that start and end a run.

    Args:
        run_config: what `run.json` stores.
        run_directory: the directory to lock and to write to.
        context: the config's `@context`, whose content `config.json` stores.
        training_cases: the training cases, none of which may be a validation case.
        validator: the evaluator whose dataset holds the validation cases.
    """

    def __init__(
        self,
        run_config: RunConfig,
        run_directory: RunDirectory,
        context: WorkflowContext,
        training_cases: CaseIndex,
        validator: Any,
    ) -> None:
        self.run_config = run_config
        self.run_directory = run_directory
        self.context = context
        self.training_cases = training_cases
        self.validator = validator

    def add_event_handlers(self, trainer: Any) -> None:
        trainer.add_event_handler(Events.STARTED, self._start_run)
        trainer.add_event_handler(Events.COMPLETED, self._finish_run)
        trainer.add_event_handler(Events.EXCEPTION_RAISED, self._abort_run)

    def _start_run(self, trainer: Any) -> None:
        self._check_training_cases()
        split = {
            "train": [cached.case.name for cached in self.training_cases.cases],
            "val": self._list_validation_cases(),
        }
        if split["val"]:
            self._check_validation_preprocessing()
        log.info("Training on %d cases and validating on %d.", len(split["train"]), len(split["val"]))

        self.resources.enter_context(self.run_directory.acquire())
        if distributed.is_main_process():
            run_dir = self.run_directory.path
            metadata = self.run_config.metadata.model_dump(mode="json")
            write_json(run_dir / RUN_FILE, asdict(self.run_config.options) | {"record": metadata})
            write_json(run_dir / CONFIG_FILE, self.context.config)
            write_json(run_dir / SPLIT_FILE, split)
        # All batches have one shape, so the search for the fastest kernels pays off.
        self.resources.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        cudnn.benchmark = True
        trainer.fire_event(TrainingEvents.RUN_STARTED)

    def _finish_run(self, trainer: Any) -> None:
        trainer.fire_event(TrainingEvents.TRAINING_FINISHED)
        for event in (TrainingEvents.MODEL_SAVED, TrainingEvents.MODEL_CALIBRATED):
            distributed.barrier()  # rank 0 writes the model that the handlers of these events read
            trainer.fire_event(event)
        trainer.fire_event(TrainingEvents.RUN_ENDED)

    def _abort_run(self, trainer: Any, error: BaseException) -> None:
        trainer.fire_event(TrainingEvents.RUN_ENDED)
        raise error

    def _check_training_cases(self) -> None:
        cases = self.training_cases.cases
        if not cases:
            raise UserError("There are no training cases. Name labelled data with `--dataset_dir`.")
        if not any(case.slice_labels and any(case.slice_labels.slice_classes) for case in cases):
            raise UserError("Every training label is empty, so there is nothing to learn.")

    def _list_validation_cases(self) -> list[str]:
        """Return the names of the validation cases, after checking that the model is trained on none of them."""
        dataset = self.validator.data_loader.dataset
        if isinstance(dataset, CompressedCacheDataset):
            entries = [(cached.case.name, cached.fingerprints) for cached in dataset.cases]
        else:
            items = (dataset[index] for index in range(len(dataset)))
            entries = [(get_case(item).name, get_fingerprints(item)) for item in items]
        if leaked_names := [name for name, digests in entries if digests & self.training_cases.fingerprints]:
            raise UserError(
                f"The model's training data has the same images as the validation cases {', '.join(leaked_names)}. "
                "Remove these, or use bundles.CompressedCacheDataset with `excluded_fingerprints` as the dataset."
            )
        return [name for name, _ in entries]

    def _check_validation_preprocessing(self) -> None:
        validation_steps = describe_custom_components(self.context.config, "validate").get("preprocessing")
        if validation_steps != self.run_config.metadata.components.get("preprocessing"):
            log.warning(
                "Validation and training preprocess images differently. A change to `preprocessing` applies to both."
            )


class WeightInitializationHandler(TrainingHandler):
    """Load the initial weights into the network, unless the run has a checkpoint.

    Args:
        run_config: gives the seed, and the pretrained encoder or the model to fine-tune.
        run_directory: where the checkpoint would be.
        context: the config's `@context`, from which a custom network is instantiated again after seeding.
        network: the network being trained.
    """

    def __init__(
        self, run_config: RunConfig, run_directory: RunDirectory, context: WorkflowContext, network: nn.Module
    ) -> None:
        self.run_config = run_config
        self.run_directory = run_directory
        self.context = context
        self.network = network

    def add_event_handlers(self, trainer: Any) -> None:
        trainer.add_event_handler(TrainingEvents.RUN_STARTED, self._initialize_weights)

    def _initialize_weights(self) -> None:
        if not exists(self.run_directory.checkpoint_path):
            self.network.load_state_dict(create_initial_weights(self.run_config, self.context))
