"""Scoring protocols: the default one, and those of the two papers' result tables."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import batched
from typing import Any

import numpy as np

from bundles.io.image import MedicalImage
from bundles.metrics.segmentation import (
    SURFACE_DICE_TOLERANCE,
    MaskComparison,
    compare_masks,
    compute_default_scores,
    compute_transunet_scores,
)
from bundles.metrics.statistics import METRIC_NAMES
from bundles.utils.errors import create_unknown_name_error

type ScoreRow = dict[str, Any]

_FM_UNET_BATCH_SIZE = 4


@dataclass(frozen=True)
class ScoringProtocol:
    """A convention for computing and pooling scores.

    Attributes:
        description: text for the report. It is stored in `summary.json`, and `medseg compare` requires equal texts.
        metrics: names of the metrics in the final rows.
        score_case: takes a mask, its label, their image and the number of classes including the background, and
            returns one row for each foreground class.
        pool_rows: converts the rows of all cases to the final rows.
    """

    description: str
    metrics: tuple[str, ...]
    score_case: Callable[[np.ndarray, np.ndarray, MedicalImage, int], list[ScoreRow]]
    pool_rows: Callable[[list[ScoreRow]], list[ScoreRow]] = list


def find_protocol(name: str, is_2d: bool) -> ScoringProtocol:
    """Return the protocol with the given name.

    Args:
        name: "default" or "paper".
        is_2d: whether the bundle segments 2D images, for which "paper" is FM-Unet's protocol and not TransUNet's.

    Raises:
        UserError: if `name` is unknown.
    """
    protocols = {"default": DEFAULT_PROTOCOL, "paper": FM_UNET_PROTOCOL if is_2d else TRANSUNET_PROTOCOL}
    if name not in protocols:
        raise create_unknown_name_error("protocol", name, protocols)
    return protocols[name]


def _get_size_columns(comparison: MaskComparison) -> ScoreRow:
    """Return the voxel counts that every protocol reports."""
    return {"predicted_size": comparison.predicted_count, "true_size": comparison.true_count}


def _get_distance_unit(image: MedicalImage) -> str:
    """Return the unit of the default protocol's distances."""
    if image.is_2d:
        return "pixels"
    return "mm" if image.has_spacing else "voxels"


def _score_default_case(mask: np.ndarray, label: np.ndarray, image: MedicalImage, class_count: int) -> list[ScoreRow]:
    """Compute all metrics, with the image's diagonal as the HD95 of a class that only one mask contains."""
    spacing = image.spacing if image.has_spacing else (1.0,) * len(image.spacing)
    unit = _get_distance_unit(image)
    diagonal = math.hypot(*np.multiply(mask.shape, spacing))
    volume_columns = {"voxel_ml": image.voxel_ml} if unit == "mm" else {}
    return [
        {
            **compute_default_scores(comparison, diagonal),
            "distance_unit": unit,
            **_get_size_columns(comparison),
            **volume_columns,
        }
        for comparison in compare_masks(mask, label, class_count, spacing)
    ]


def _score_transunet_case(mask: np.ndarray, label: np.ndarray, image: MedicalImage, class_count: int) -> list[ScoreRow]:
    """Compute Dice, and HD95 in voxels."""
    return [
        {**compute_transunet_scores(comparison), "distance_unit": "voxels", **_get_size_columns(comparison)}
        for comparison in compare_masks(mask, label, class_count, (1.0,) * mask.ndim)
    ]


def _score_fm_unet_case(mask: np.ndarray, label: np.ndarray, image: MedicalImage, class_count: int) -> list[ScoreRow]:
    """Compute intersection and union as fractions of the image, so that images have equal weight, as after resizing."""
    return [
        {
            "intersection": comparison.intersection_count / mask.size,
            "union": comparison.union_count / mask.size,
            **_get_size_columns(comparison),
        }
        for comparison in compare_masks(mask, label, class_count)
    ]


def _pool_fm_unet_batches(rows: list[ScoreRow]) -> list[ScoreRow]:
    """Replace intersection and union by the scores of each row's batch, and drop the rows with an empty label."""
    rows_by_class_and_site = defaultdict(list)
    for row in rows:
        rows_by_class_and_site[row["class"], row.get("site")].append(row)
    pooled_rows = []
    for subset_rows in rows_by_class_and_site.values():
        positive_rows = [row for row in subset_rows if row["true_size"]]
        for batch in batched(positive_rows, _FM_UNET_BATCH_SIZE, strict=False):
            iou = sum(row.pop("intersection") for row in batch) / sum(row.pop("union") for row in batch)
            pooled_rows += [{**row, "dice": 2 * iou / (1 + iou), "iou": iou} for row in batch]
    return pooled_rows


DEFAULT_PROTOCOL = ScoringProtocol(
    "Per case and class on the original grid, averaged over cases and then classes. A class absent from both label "
    "and mask is left out. A missed or false one scores 0, and the image's diagonal for HD95. HD95 is the larger of "
    f"the two directed percentiles. Surface Dice has a tolerance of {SURFACE_DICE_TOLERANCE:g} mm or pixels.",
    METRIC_NAMES,
    _score_default_case,
)
TRANSUNET_PROTOCOL = ScoringProtocol(
    "The convention of FIF-UNet's tables (TransUNet's). A false organ scores Dice 1, one absent from both masks 0, "
    "and a missed one HD95 0. HD95 pools both directions and is in voxels.",
    ("dice", "hd95"),
    _score_transunet_case,
)
FM_UNET_PROTOCOL = ScoringProtocol(
    f"The convention inferred for FM-Unet's tables. IoU is pooled over batches of {_FM_UNET_BATCH_SIZE} pictures, "
    "Dice is 2 IoU / (1 + IoU), and each picture gets its batch's value. Pictures with an empty label are left out.",
    ("dice", "iou"),
    _score_fm_unet_case,
    _pool_fm_unet_batches,
)
