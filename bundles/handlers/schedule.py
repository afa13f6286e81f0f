"""The progress of a run, and the learning rate and the weight average that follow it."""

import math
import time
from collections.abc import Mapping
from typing import Any

from ignite.engine import Events
from torch import nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel, get_swa_avg_fn

from bundles.handlers.base import TrainingEvents, TrainingHandler, is_training_finished
from bundles.utils import distributed

_INITIAL_WARMUP_SCALE = 0.05


class ProgressHandler(TrainingHandler):
    """Track the completed fraction of a run, and end the run when its time budget is used up.

    This sets `trainer.state.progress` to the larger of the completed fractions of the epochs and of the time budget,
    and `trainer.state.training_seconds` to the time since the first iteration.

    Args:
        minutes: the time budget, or None.
    """

    def __init__(self, minutes: float | None = None) -> None:
        self.minutes = minutes
        self._seconds = 0.0
        self._last_time: float | None = None

    def add_event_handlers(self, trainer: Any) -> None:
        trainer.state.progress = 0.0
        trainer.state.training_seconds = 0.0
        trainer.add_event_handler(TrainingEvents.CHECKPOINT_LOADED, self._resume_progress)
        trainer.add_event_handler(Events.GET_BATCH_STARTED, self._start_timer)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._advance_progress)

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self._seconds}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._seconds = state["seconds"]

    def _start_timer(self) -> None:
        if self._last_time is None:
            self._last_time = time.monotonic()

    def _resume_progress(self, trainer: Any) -> None:
        self._update_state(trainer.state)
        if is_training_finished(trainer):
            trainer.state.max_epochs = trainer.state.epoch

    def _advance_progress(self, trainer: Any) -> None:
        assert self._last_time is not None
        now = time.monotonic()
        self._seconds += now - self._last_time
        self._last_time = now
        state = trainer.state
        self._update_state(state)
        if is_training_finished(trainer) and state.iteration < state.max_epochs * state.epoch_length:
            trainer.terminate_epoch()
            state.max_epochs = state.epoch
        trainer.fire_event(TrainingEvents.PROGRESS_UPDATED)

    def _update_state(self, state: Any) -> None:
        iteration_fraction = state.iteration / (state.max_epochs * state.epoch_length)
        time_fraction = distributed.all_reduce_max(self._seconds / 60 / self.minutes) if self.minutes else 0
        state.progress = min(max(iteration_fraction, time_fraction), 1)
        state.training_seconds = self._seconds


class WarmupCosineScheduleHandler(TrainingHandler):
    """Set the learning rates by a linear warm-up and a cosine decay over `trainer.state.progress`.

    Each parameter group follows the curve from its initial learning rate. PyTorch's schedulers count steps, so they
    cannot follow a time budget.

    Args:
        optimizer: the optimizer, with the initial learning rate of each group.
        learning_rate: the recipe's base learning rate.
        final_learning_rate: where the decay ends, if that is below `learning_rate`. None disables the decay.
        warmup_fraction: the fraction of training that the warm-up takes.
    """

    def __init__(
        self, optimizer: Optimizer, learning_rate: float, final_learning_rate: float | None, warmup_fraction: float
    ) -> None:
        self.optimizer = optimizer
        self._base_learning_rates = [group["lr"] for group in optimizer.param_groups]
        self.learning_rate = learning_rate
        self.final_learning_rate = min(
            learning_rate if final_learning_rate is None else final_learning_rate, learning_rate
        )
        self.warmup_fraction = warmup_fraction

    def add_event_handlers(self, trainer: Any) -> None:
        trainer.add_event_handler(Events.ITERATION_STARTED, self._set_learning_rates)

    def compute_learning_rate(self, progress: float) -> float:
        """Return the base learning rate at `progress`, which is in [0, 1]."""
        warmup_scale = min(_INITIAL_WARMUP_SCALE + progress / self.warmup_fraction, 1) if self.warmup_fraction else 1
        amplitude = self.learning_rate - self.final_learning_rate
        return warmup_scale * (self.final_learning_rate + amplitude * (1 + math.cos(math.pi * progress)) / 2)

    def _set_learning_rates(self, trainer: Any) -> None:
        learning_rate = self.compute_learning_rate(trainer.state.progress)
        for group, base in zip(self.optimizer.param_groups, self._base_learning_rates, strict=True):
            group["lr"] = learning_rate * (base / self.learning_rate)


class WeightAveragingHandler(TrainingHandler):
    """Average the weights over the end of training, and load the average into `network` after the last iteration.

    Args:
        network: the network being trained.
        fraction: the final fraction of training to average over, in (0, 1).
        interval: the number of iterations between updates of the average.
    """

    def __init__(self, network: nn.Module, fraction: float, interval: int = 4) -> None:
        if not 0 < fraction < 1:
            raise ValueError(f"fraction must be in (0, 1), got {fraction}.")
        self.network = network
        self.fraction = fraction
        self.interval = interval
        self._averaged_model: AveragedModel | None = None

    def add_event_handlers(self, trainer: Any) -> None:
        trainer.add_event_handler(TrainingEvents.PROGRESS_UPDATED, self._update_average)

    def state_dict(self) -> dict[str, Any]:
        model = self._averaged_model
        return {"average": {"count": int(model.n_averaged), "mean": _get_float_state(model.module)} if model else {}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if average := state.get("average"):
            model = self._get_averaged_model()
            model.module.load_state_dict(average["mean"], strict=False)
            model.n_averaged.fill_(average["count"])

    def _get_averaged_model(self) -> AveragedModel:
        if self._averaged_model is None:
            # The default multi-tensor function cannot average batch normalization's integer counters on CUDA.
            self._averaged_model = AveragedModel(self.network, avg_fn=get_swa_avg_fn(), use_buffers=True)
        return self._averaged_model

    def _update_average(self, trainer: Any) -> None:
        is_last_iteration = is_training_finished(trainer)
        is_due = is_last_iteration or trainer.state.iteration % self.interval == 0
        if trainer.state.progress < 1 - self.fraction or not is_due:
            return
        model = self._get_averaged_model()
        model.update_parameters(self.network)
        if is_last_iteration:
            self.network.load_state_dict(_get_float_state(model.module), strict=False)
            self._averaged_model = None


def _get_float_state(network: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in network.state_dict().items() if value.is_floating_point()}
