"""Ensembles that average the probabilities of several models, such as the folds of a cross-validation."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any, TypedDict

import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from bundles.models.factory import get_size_multiple
from bundles.models.metadata import ModelMetadata
from bundles.models.recipe import CUSTOM
from bundles.models.store import Model, load_model
from bundles.utils.errors import InputError, UserError
from bundles.utils.files import exists, read_json
from bundles.utils.logits import expand_binary_logits

CROSSVAL_FILE = "crossval.json"
_CROSSVAL_REPORT = "report.html"  # written after the last fold has finished

type ModelDirectories = str | Path | Sequence[str | Path]


class CrossvalState(TypedDict):
    """The content of `crossval.json`: the options, the finished runs, and the name and fold of each case."""

    format_version: int
    options: dict[str, Any]
    finished: list[str]
    cases: list[list[Any]]


class EnsembleNetwork(nn.Module):
    """A network that returns the logits of its members' mean probabilities.

    Args:
        members: networks in eval mode, with equal input and output channels.
    """

    def __init__(self, members: Sequence[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.size_multiple = math.lcm(*(get_size_multiple(member) for member in members))
        fixed_sizes = [getattr(member, "only_size", None) for member in members]
        self.only_size = next((size for size in fixed_sizes if size), None)

    def forward(self, images: Tensor) -> Tensor:
        """Map images of shape (B, C, H, W) to logits with the shape of each member's output."""
        return average_predictions(member(images) for member in self.members)


@dataclass(frozen=True)
class Ensemble(Model):
    """A model with several `members`. Its metadata is the first member's, with the training cases of all members."""

    members: tuple[Model, ...]

    @cached_property
    def network(self) -> nn.Module:
        """The `EnsembleNetwork` of the members, on the CPU and in eval mode."""
        return EnsembleNetwork([member.network for member in self.members]).eval()


def average_predictions(logits: Iterable[Tensor]) -> Tensor:
    """Return logits of the mean probabilities of several predictions.

    Only a running sum is kept in memory. It is in log space, so that saturated probabilities give finite logits.

    Args:
        logits: at least one tensor of shape (B, C, H, W). C is 1 for a sigmoid output.
    """
    log_sum = None
    is_binary = False
    for member_logits in map(Tensor.float, logits):
        is_binary = member_logits.shape[1] == 1
        log_probabilities = expand_binary_logits(member_logits).log_softmax(1)
        log_sum = log_probabilities if log_sum is None else torch.logaddexp(log_sum, log_probabilities)
    assert log_sum is not None
    return log_sum[:, 1:] - log_sum[:, :1] if is_binary else log_sum


def is_crossval_directory(directory: Path) -> bool:
    """Return whether `directory` contains `crossval.json`."""
    return exists(directory / CROSSVAL_FILE)


def read_crossval_state(directory: Path) -> CrossvalState | None:
    """Return the content of `crossval.json` in `directory`, or None if the file is missing or damaged."""
    try:
        state = TypeAdapter(CrossvalState).validate_python(read_json(directory / CROSSVAL_FILE))
    except FileNotFoundError, ValueError:
        return None
    run_names = [f"fold_{fold}" for fold in range(len(state["finished"]))]
    is_valid = isinstance(state["options"].get("folds"), int) and state["finished"] == run_names
    return state if is_valid else None


def load_models(model_dirs: ModelDirectories) -> Model:
    """Load one model, or an `Ensemble` of several.

    Args:
        model_dirs: one or more model directories. A cross-validation's directory expands to all its folds.

    Raises:
        UserError: if there is no model, a cross-validation is unfinished, or the models are incompatible.
    """
    if isinstance(model_dirs, str | Path):
        model_dirs = [model_dirs]
    member_dirs = []
    for directory in map(Path, model_dirs):
        member_dirs += _list_fold_directories(directory) if is_crossval_directory(directory) else [directory]
    if not member_dirs:
        raise UserError("`--model_dir` is an empty list. Name at least one model.")
    members = tuple(map(load_model, member_dirs))
    if len(members) == 1:
        return members[0]

    for member_dir, member in zip(member_dirs, members, strict=True):
        if incompatibility := _find_incompatibility(member.metadata, members[0].metadata):
            raise InputError(member_dir, f"cannot be in an ensemble with {member_dirs[0]}: {incompatibility}.")
    merged_fields = {
        "sha256": sha256("".join(member.metadata.sha256 for member in members).encode()).hexdigest(),
        "trained_on": tuple(sorted({digest for member in members for digest in member.metadata.trained_on})),
    }
    return Ensemble(members[0].metadata.model_copy(update=merged_fields), weights=b"", members=members)


def _find_incompatibility(metadata: ModelMetadata, reference: ModelMetadata) -> str | None:
    """Return the reason why two models cannot form an ensemble, or None."""
    if metadata.classes != reference.classes:
        return f"it has other classes ({', '.join(metadata.classes[1:])})"
    if metadata.recipe.network["name"] == CUSTOM:
        return "its network comes from a config"
    if not metadata.has_same_preprocessing(reference):
        return "its preprocessing differs"
    if metadata.recipe.sigmoid_output != reference.recipe.sigmoid_output:
        return "only one of them has `sigmoid_output`"
    return None


def _list_fold_directories(crossval_dir: Path) -> list[Path]:
    """Return the model directory of each fold, or raise `InputError` unless all folds have finished."""
    state = read_crossval_state(crossval_dir)
    if state is None:
        if exists(crossval_dir / _CROSSVAL_REPORT):
            fold_count = sum(path.name.removeprefix("fold_").isdecimal() for path in crossval_dir.glob("fold_*"))
            return [crossval_dir / f"fold_{fold}" for fold in range(fold_count)]
        raise InputError(
            crossval_dir / CROSSVAL_FILE, "is empty or damaged. Repeat the `medseg crossval` command to rebuild it."
        )
    if len(state["finished"]) < state["options"]["folds"]:
        raise InputError(crossval_dir, "is a cross-validation that has not finished. Run `medseg crossval` again.")
    return [crossval_dir / name for name in state["finished"]]
