"""Knowledge distillation from a larger model or an ensemble."""

import numpy as np
import torch
from torch import Tensor

from bundles.inferers.optimization import optimize_network
from bundles.io.labels import IGNORE_INDEX
from bundles.models.metadata import ModelMetadata
from bundles.models.store import Model
from bundles.utils.device import select_dtype
from bundles.utils.errors import UserError


class Teacher:
    """Apply mixup to the first half of a batch, and replace its labels by the teacher's predictions.

    A teacher reproduces the labels of its training images, so it adds more information on mixed images. With a
    sigmoid output, the second half receives the mean of its labels and the teacher's probabilities.

    Args:
        model: the teacher.
        device: the training device.
        precision: "auto" or "fp32".
    """

    def __init__(self, model: Model, device: torch.device | str, precision: str = "auto") -> None:
        device = torch.device(device)
        network = model.network.to(device).to(memory_format=torch.channels_last)
        self._predict = optimize_network(network, device, select_dtype(device, precision)).predict

    @torch.no_grad()
    def __call__(self, images: Tensor, labels: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Return the batch with mixed images and pseudo-labels. Both tensors are (batch, channel, row, column)."""
        mixed_count = len(images) // 2
        weights = torch.from_numpy(rng.uniform(0, 0.5, (mixed_count, 1, 1, 1))).float()
        images[:mixed_count].lerp_(images.flip(0)[:mixed_count], weights.to(images.device, non_blocking=True))
        logits = self._predict(images).float()
        if logits.shape[1] == 1:
            pseudo_labels = logits.sigmoid()
            labels = torch.where(labels == IGNORE_INDEX, labels, (labels + pseudo_labels) / 2)
        else:
            pseudo_labels = logits.argmax(1, keepdim=True)
        labels[:mixed_count] = pseudo_labels[:mixed_count]
        return images, labels


def build_teacher(model: Model | None, device: torch.device | str, precision: str = "auto") -> Teacher | None:
    """Return a `Teacher` for `model`, or None if there is no model."""
    return Teacher(model, device, precision) if model else None


def merge_teacher_fingerprints(student: ModelMetadata, teacher: ModelMetadata) -> ModelMetadata:
    """Return `student` with the teacher's training cases added to `trained_on`, since their labels reach it.

    Raises:
        UserError: if the two models differ in their classes, outputs or preprocessing.
    """
    requirements = {
        "has other classes": student.classes == teacher.classes,
        "differs in `sigmoid_output`": student.recipe.sigmoid_output == teacher.recipe.sigmoid_output,
        "has other preprocessing": student.has_same_preprocessing(teacher),
    }
    for difference, is_met in requirements.items():
        if not is_met:
            raise UserError(f"The teacher does not match this run: it {difference}. Train it with the same preset.")
    return student.model_copy(update={"trained_on": tuple(sorted({*student.trained_on, *teacher.trained_on}))})
