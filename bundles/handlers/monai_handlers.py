"""Connecting MONAI's handlers to a training run, which a config cannot do without circular references."""

from collections.abc import Sequence
from typing import Any

from monai.handlers import EarlyStopHandler, LrScheduleHandler

from bundles.handlers.base import TrainingEvents, TrainingHandler
from bundles.handlers.schedule import WarmupCosineScheduleHandler


class _MonaiHandlerAdapter(TrainingHandler):
    """Gives each `EarlyStopHandler` its trainer, and stores the position of each scheduler in checkpoints."""

    def __init__(self, early_stop_handlers: Sequence[EarlyStopHandler], schedulers: Sequence[Any]) -> None:
        self.early_stop_handlers = early_stop_handlers
        self.schedulers = schedulers

    def add_event_handlers(self, trainer: Any) -> None:
        for handler in self.early_stop_handlers:
            handler.set_trainer(trainer)
        trainer.add_event_handler(TrainingEvents.CHECKPOINT_SAVING, self._save_schedulers)
        trainer.add_event_handler(TrainingEvents.CHECKPOINT_LOADED, self._load_schedulers)

    def _save_schedulers(self, trainer: Any) -> None:
        # A scheduler's state can hold functions, which `torch.load(weights_only=True)` rejects.
        trainer.state.checkpoint["schedulers"] = [
            {key: value for key, value in scheduler.state_dict().items() if type(value) in (int, float)}
            for scheduler in self.schedulers
        ]

    def _load_schedulers(self, trainer: Any) -> None:
        for scheduler, stored in zip(self.schedulers, trainer.state.checkpoint.get("schedulers", ()), strict=False):
            scheduler.load_state_dict(scheduler.state_dict() | stored)


def connect_monai_handlers(train_handlers: Sequence[Any], val_handlers: Sequence[Any]) -> list[Any]:
    """Return the handlers to attach to the trainer.

    An `LrScheduleHandler` replaces the `WarmupCosineScheduleHandler`, and its scheduler is resumed with the run. An
    `EarlyStopHandler` in either list stops the trainer.

    Args:
        train_handlers: the config's `train#handlers`.
        val_handlers: the config's `validate#handlers`.
    """
    schedulers = [handler.lr_scheduler for handler in train_handlers if isinstance(handler, LrScheduleHandler)]
    early_stop_handlers = [
        handler for handler in (*train_handlers, *val_handlers) if isinstance(handler, EarlyStopHandler)
    ]
    handlers = [
        handler for handler in train_handlers if not (schedulers and isinstance(handler, WarmupCosineScheduleHandler))
    ]
    return [*handlers, _MonaiHandlerAdapter(early_stop_handlers, schedulers)]
