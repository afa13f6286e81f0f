"""The progress bar, the log, the TensorBoard events and the history of a run."""

import logging
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import torch
from monai.engines import IterationEvents
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from bundles.engines.run_directory import RunDirectory
from bundles.handlers.base import TrainingEvents, TrainingHandler, should_read_tensor
from bundles.utils import distributed
from bundles.utils.files import write_csv
from bundles.utils.logits import get_primary_logits
from bundles.visualize.curves import draw_curves
from bundles.visualize.overlay import render_sample_overlays

log = logging.getLogger(__name__)


class TrainingStatsHandler(TrainingHandler):
    """Report each epoch on rank 0, and write `train.log`, `history.csv`, `curves.png` and `tensorboard/`.

    MONAI's `StatsHandler` prints a line for each iteration, and cannot show the progress of a time budget.

    Args:
        run_directory: where the files are written.

    Attributes:
        history: one row of scalars for each epoch.
    """

    def __init__(self, run_directory: RunDirectory) -> None:
        self.run_directory = run_directory
        self.history: list[dict[str, Any]] = []
        self._epoch_losses: list[torch.Tensor] = []

    def add_event_handlers(self, trainer: Any) -> None:
        if distributed.is_main_process():
            trainer.add_event_handler(TrainingEvents.RUN_STARTED, self._open_writers)
            trainer.add_event_handler(IterationEvents.LOSS_COMPLETED, self._record_output)
            trainer.add_event_handler(TrainingEvents.PROGRESS_UPDATED, self._update_progress_bar)
            trainer.add_event_handler(TrainingEvents.EPOCH_EVALUATED, self._report_epoch)
            trainer.add_event_handler(TrainingEvents.MODEL_SAVED, self._draw_curves)

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.history = state["history"]

    def _open_writers(self) -> None:
        run_dir = self.run_directory.path
        log.info("Writing to %s.", run_dir)
        package_logger = logging.getLogger("bundles")
        file_handler = self.resources.enter_context(
            closing(logging.FileHandler(run_dir / "train.log", encoding="utf-8"))
        )
        package_logger.addHandler(file_handler)
        self.resources.callback(package_logger.removeHandler, file_handler)
        self._writer = self.resources.enter_context(SummaryWriter(run_dir / "tensorboard"))
        self._progress_bar = self.resources.enter_context(
            tqdm(total=1.0, bar_format="{percentage:3.0f}%|{bar}| {desc}", leave=False, disable=None)
        )

    def _record_output(self, trainer: Any) -> None:
        output = trainer.state.output
        self._epoch_losses.append(output["loss"].detach())
        self._last_batch = output["image"], output["label"], get_primary_logits(output["pred"]).detach()

    def _update_progress_bar(self, trainer: Any) -> None:
        state = trainer.state
        loss = self._epoch_losses[-1]
        if should_read_tensor(loss, state.iteration):
            description = f"epoch {state.epoch}, loss {loss:.3f}, {_format_remaining_time(state)}"
            self._progress_bar.set_description_str(description, refresh=False)
            self._progress_bar.update(state.progress - self._progress_bar.n)

    def _report_epoch(self, trainer: Any) -> None:
        state = trainer.state
        loss = torch.stack(self._epoch_losses).mean().item()
        self._epoch_losses.clear()
        all_metrics = state.metrics | state.validation_metrics
        metrics = {name: value for name, value in all_metrics.items() if isinstance(value, float)}
        scalars = {"loss": loss, "learning_rate": trainer.optimizer.param_groups[0]["lr"], **metrics}
        if details := state.validation_metrics.get("validation"):
            scalars |= {f"val_dice/{name}": dice for name, dice in details["per_class"].items()}
            overlays = render_sample_overlays(*self._last_batch)
            self._writer.add_image("label_above_prediction", overlays, state.iteration, dataformats="HWC")
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, state.iteration)

        row = {"epoch": state.epoch, "step": state.iteration, "minutes": state.training_seconds / 60}
        self.history.append(row | {name: float(value) for name, value in scalars.items()})
        write_csv(self.run_directory.path / "history.csv", self.history)
        scores = "".join(
            f", {name.replace('val_dice', 'validation Dice')} {value:.4f}" for name, value in metrics.items()
        )
        with logging_redirect_tqdm():
            log.info("Epoch %d: loss %.4f%s, %s.", state.epoch, loss, scores, _format_remaining_time(state))

    def _draw_curves(self) -> None:
        draw_curves(self.run_directory.path / "curves.png", self.history)


def _format_remaining_time(state: Any) -> str:
    return f"{tqdm.format_interval(state.training_seconds * (1 - state.progress) / state.progress)} left"
