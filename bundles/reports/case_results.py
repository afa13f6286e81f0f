"""The values that pass between `OutputDirectory` and its callers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from bundles.quality.statistics import PredictionStatistics
from bundles.transforms.probabilities import CompressedProbabilities

type OutcomeStatus = Literal["written", "finished", "corrected", "external"]


@dataclass(frozen=True)
class OutputPaths:
    """The name of a case, the common prefix of its files below the output directory, and the path of its mask."""

    case: str
    stem: str
    mask: Path


@dataclass(frozen=True)
class CaseOutcome:
    """The result of processing one case.

    Attributes:
        status: whether its mask was written, was already finished, was corrected by the user, or has no record.
        paths: the location of its files.
        replaced_model: the weights of the replaced mask, if other weights or options had made it. Empty if they are
            not recorded, and None if no such mask was replaced.
    """

    status: OutcomeStatus
    paths: OutputPaths
    replaced_model: str | None = None


@dataclass(frozen=True)
class Prediction:
    """Class indices on the grid of an image, with the network's further outputs if they were collected."""

    mask: np.ndarray
    statistics: PredictionStatistics | None = None
    probabilities: CompressedProbabilities | None = None


@dataclass(frozen=True)
class OutputOptions:
    """The files to write besides the mask."""

    previews: bool
    probabilities: bool
    formats: Sequence[str]
