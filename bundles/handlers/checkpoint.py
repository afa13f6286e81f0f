"""Saving a run so that it can be resumed, and stopping it on a signal."""

import io
import logging
import signal
import threading
import time
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Events
from torch import nn

from bundles.data.patch_loader import CaseIndex
from bundles.engines.run_directory import RunDirectory
from bundles.handlers.base import TrainingEvents, TrainingHandler
from bundles.handlers.step import DivergenceError
from bundles.io.image import compute_digest
from bundles.utils import distributed
from bundles.utils.errors import InputError, wrap_read_errors
from bundles.utils.files import exists, write_bytes

log = logging.getLogger(__name__)


class ResumeCheckpointHandler(TrainingHandler):
    """Restore a run from its checkpoint, and save one periodically, at the end, and on SIGINT or SIGTERM.

    A checkpoint is saved just before an iteration starts, so it includes the work of all handlers on the previous one.
    MONAI's `CheckpointSaver` cannot resume within an epoch, and does not store the random state.

    Args:
        run_directory: where the checkpoint is.
        network: the network being trained, without a `DistributedDataParallel` wrapper.
        training_cases: the training cases, which must be the same when the run is resumed.
        interval_seconds: the time between checkpoints.
    """

    def __init__(
        self, run_directory: RunDirectory, network: nn.Module, training_cases: CaseIndex, interval_seconds: float = 60
    ) -> None:
        self.run_directory = run_directory
        self.network = network
        self.interval_seconds = interval_seconds
        self._case_digests = [
            [compute_digest(case.slice_labels.decompress().numpy().T), *sorted(case.fingerprints)]
            for case in training_cases.cases
            if case.slice_labels is not None
        ]
        self._signal_number = 0
        self._saved_iteration = 0
        self._saved_time = 0.0

    def add_event_handlers(self, trainer: Any) -> None:
        if self.run_directory.is_resumed and exists(self.run_directory.checkpoint_path):
            self._check_same_run(trainer)  # before any handler writes to the run directory
        trainer.add_event_handler(TrainingEvents.RUN_STARTED, self._start_run)
        trainer.add_event_handler(Events.GET_BATCH_STARTED, self._save_if_due)
        trainer.add_event_handler(TrainingEvents.TRAINING_FINISHED, self._finish_run)

    def _start_run(self, trainer: Any) -> None:
        if exists(self.run_directory.checkpoint_path):
            self._restore_checkpoint(trainer)
        self._saved_iteration = trainer.state.iteration
        self._saved_time = time.monotonic()
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                previous_handler = signal.signal(signal_number, self._record_signal)
                self.resources.callback(signal.signal, signal_number, previous_handler)

    def _finish_run(self, trainer: Any) -> None:
        self._save_checkpoint(trainer)
        self.resources.close()

    def _record_signal(self, signal_number: int, _frame: object) -> None:
        self._signal_number = signal_number

    def _save_if_due(self, trainer: Any) -> None:
        is_due = time.monotonic() - self._saved_time >= self.interval_seconds
        # One reduction for all ranks: 0 to continue, 1 to save, or the number of a signal to save and stop.
        request = int(distributed.all_reduce_max(self._signal_number or is_due))
        if request:
            self._save_checkpoint(trainer)
        if request > 1:
            log.warning("Stopped. Continue with `--resume %s`.", self.run_directory.path)
            raise SystemExit(128 + request)

    def _save_checkpoint(self, trainer: Any) -> None:
        state = trainer.state
        if state.iteration == self._saved_iteration:
            return
        weights = self.network.state_dict()
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise DivergenceError("network's state", state.iteration, self.run_directory)
        cuda_rng_state = torch.cuda.get_rng_state(state.device) if state.device.type == "cuda" else None
        rng_states = distributed.all_gather_items([(torch.get_rng_state(), cuda_rng_state)])
        if distributed.is_main_process():
            state.checkpoint = {
                "network": weights,
                "optimizer": trainer.optimizer.state_dict(),
                "scaler": trainer.scaler.state_dict() if trainer.scaler else None,
                "random": rng_states,
                "state": {"iteration": state.iteration},
                "data": self._case_digests,
            }
            trainer.fire_event(TrainingEvents.CHECKPOINT_SAVING)
            buffer = io.BytesIO()
            torch.save(state.checkpoint, buffer)
            state.checkpoint = None
            write_bytes(self.run_directory.checkpoint_path, buffer.getvalue())
        self._saved_iteration = state.iteration
        self._saved_time = time.monotonic()

    def _check_same_run(self, trainer: Any) -> None:
        path = self.run_directory.checkpoint_path
        checkpoint = _load_checkpoint(path)
        # A case may have more digests now than when the checkpoint was written.
        has_same_cases = len(checkpoint["data"]) == len(self._case_digests) and all(
            set(stored) <= set(current) for stored, current in zip(checkpoint["data"], self._case_digests, strict=True)
        )
        if not has_same_cases or len(checkpoint["random"]) != distributed.get_world_size():
            raise InputError(path, "is from a run on other training data, or with another number of processes.")
        completed_epochs = checkpoint["state"]["iteration"] / trainer.state.epoch_length
        if completed_epochs > trainer.state.max_epochs:
            raise InputError(path, f"is from a run that has completed {completed_epochs:.3g} epochs. Ask for more.")

    def _restore_checkpoint(self, trainer: Any) -> None:
        state = trainer.state
        checkpoint = _load_checkpoint(self.run_directory.checkpoint_path)
        self.network.load_state_dict(checkpoint["network"])
        trainer.optimizer.load_state_dict(checkpoint["optimizer"])
        if trainer.scaler and checkpoint["scaler"]:
            trainer.scaler.load_state_dict(checkpoint["scaler"])
        cpu_rng_state, cuda_rng_state = checkpoint["random"][distributed.get_rank()]
        torch.set_rng_state(cpu_rng_state)
        if cuda_rng_state is not None and state.device.type == "cuda":
            torch.cuda.set_rng_state(cuda_rng_state, state.device)
        state.iteration = checkpoint["state"]["iteration"]
        state.epoch = state.iteration // state.epoch_length
        trainer.data_loader.next_batch_index = state.iteration
        state.checkpoint = checkpoint
        trainer.fire_event(TrainingEvents.CHECKPOINT_LOADED)
        state.checkpoint = None
        log.info("Resuming at step %d.", state.iteration)


def _load_checkpoint(path: Path) -> dict[str, Any]:
    with wrap_read_errors(path, "a checkpoint"):
        return torch.load(path, map_location="cpu", weights_only=True)
