"""The events by which the training handlers cooperate, whatever their order in the config."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from ignite.engine import EventEnum
from torch import Tensor

_SYNC_INTERVAL = 50  # iterations


class TrainingEvents(EventEnum):
    """The events that this package adds to a trainer, in the order in which a run first fires them."""

    RUN_STARTED = "run_started"
    """The run directory is locked, and its `run.json` is written."""
    CHECKPOINT_LOADED = "checkpoint_loaded"
    """`state.checkpoint` holds the checkpoint of a resumed run."""
    PROGRESS_UPDATED = "progress_updated"
    """An iteration has ended, and `state.progress` and `state.training_seconds` include it."""
    CHECKPOINT_SAVING = "checkpoint_saving"
    """`state.checkpoint` is about to be written, and handlers add their state to it."""
    VALIDATION_COMPLETED = "validation_completed"
    """`state.validation_metrics` holds the scores of the current weights. It is empty without validation cases."""
    EPOCH_EVALUATED = "epoch_evaluated"
    """An epoch has ended, with its validation if one was due."""
    TRAINING_FINISHED = "training_finished"
    """The network has its final weights."""
    MODEL_SAVED = "model_saved"
    """The run directory holds the selected model, and every rank can read it."""
    MODEL_CALIBRATED = "model_calibrated"
    """That model has its calibration, if it can have one."""
    RUN_ENDED = "run_ended"
    """The run has ended or failed, and handlers release their resources."""


class TrainingHandler:
    """The base of the training handlers.

    A subclass implements `add_event_handlers`. One with state that a resumed run needs also implements `state_dict`
    and `load_state_dict`.

    Attributes:
        resources: closed when the run ends.
    """

    resources: ExitStack

    def attach(self, trainer: Any) -> None:
        """Register this handler with `trainer`."""
        self.resources = ExitStack()
        trainer.register_events(*TrainingEvents)
        trainer.add_event_handler(TrainingEvents.CHECKPOINT_SAVING, self._save_state)
        trainer.add_event_handler(TrainingEvents.CHECKPOINT_LOADED, self._load_state)
        trainer.add_event_handler(TrainingEvents.RUN_ENDED, self.resources.close)
        self.add_event_handlers(trainer)

    def add_event_handlers(self, trainer: Any) -> None:
        """Add the subclass's methods to the events of `trainer`."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """Return this handler's entries for the "state" section of a checkpoint."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore this handler from the "state" section of a checkpoint."""

    def _save_state(self, trainer: Any) -> None:
        trainer.state.checkpoint["state"].update(self.state_dict())

    def _load_state(self, trainer: Any) -> None:
        self.load_state_dict(trainer.state.checkpoint["state"])


def is_training_finished(trainer: Any) -> bool:
    """Return whether the last iteration of the run has ended."""
    return trainer.state.progress >= 1


def should_read_tensor(value: Tensor, iteration: int) -> bool:
    """Return whether to read `value` in this iteration. Reading from a GPU waits for all of its queued work."""
    return value.is_cpu or iteration % _SYNC_INTERVAL == 0
