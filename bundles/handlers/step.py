"""The handlers that act on the output of a training step."""

from typing import Any

import torch
from monai.engines import IterationEvents

from bundles.engines.run_directory import RunDirectory
from bundles.handlers.base import TrainingHandler, should_read_tensor
from bundles.utils import distributed
from bundles.utils.errors import UserError
from bundles.utils.files import exists
from bundles.utils.logits import get_primary_logits


class DivergenceError(UserError):
    """Training has produced a value that is not finite.

    Args:
        quantity: what is not finite, such as "loss".
        iteration: the iteration in which that was detected.
        run_directory: where the last checkpoint is, if there is one.
    """

    def __init__(self, quantity: str, iteration: int, run_directory: RunDirectory) -> None:
        sentences = [f"The {quantity} is not finite at step {iteration}."]
        if exists(run_directory.checkpoint_path):
            sentences.append(f"The last valid checkpoint is {run_directory.checkpoint_path}.")
        super().__init__(" ".join([*sentences, "Try a lower `--learning_rate`."]))


class PrimaryOutputHandler(TrainingHandler):
    """Replace the network's outputs by its primary logits after the loss is computed, for metrics and transforms."""

    def add_event_handlers(self, trainer: Any) -> None:
        trainer.add_event_handler(IterationEvents.LOSS_COMPLETED, self._select_primary_output)

    def _select_primary_output(self, trainer: Any) -> None:
        output = trainer.state.output
        output["pred"] = get_primary_logits(output["pred"]).detach()


class NonFiniteLossHandler(TrainingHandler):
    """Raise `DivergenceError` on all ranks if the loss is not finite on any.

    Args:
        run_directory: where the last checkpoint is, for the error message.
    """

    def __init__(self, run_directory: RunDirectory) -> None:
        self.run_directory = run_directory
        self._loss_sum: torch.Tensor | int = 0

    def add_event_handlers(self, trainer: Any) -> None:
        trainer.add_event_handler(IterationEvents.LOSS_COMPLETED, self._check_loss)

    def _check_loss(self, trainer: Any) -> None:
        iteration = trainer.state.iteration
        loss_sum = trainer.state.output["loss"].detach() + self._loss_sum
        self._loss_sum = loss_sum
        if should_read_tensor(loss_sum, iteration) and distributed.all_reduce_max(not loss_sum.isfinite()):
            raise DivergenceError("loss", iteration, self.run_directory)
