"""Detecting labels that number the classes differently than the predictions do."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from bundles.io.labels import IGNORE_INDEX

_SAMPLE_SIZE = 2**20  # approximate number of voxels that are compared for each case
_MIN_DICE_GAIN = 0.4  # of a class, for it to be reported as permuted


def compute_dice_matrix(mask: np.ndarray, label: np.ndarray, class_count: int) -> np.ndarray:
    """Return the Dice of each label class (row) with each predicted class (column), without the background.

    Large images are subsampled along their first two axes. The row of a class that `label` lacks is NaN.

    Args:
        mask: predicted class indices, with the shape of `label`.
        label: class indices, or `IGNORE_INDEX`.
        class_count: number of classes, including the background.
    """
    step = max(round((label.size / _SAMPLE_SIZE) ** 0.5), 1)
    mask = mask[::step, ::step]
    label = label[::step, ::step]
    is_counted = ((label != 0) | (mask != 0)) & (label != IGNORE_INDEX) & (mask < class_count)
    pair_indices = label[is_counted].astype(np.intp) * class_count + mask[is_counted]
    confusion = np.bincount(pair_indices, minlength=class_count**2).reshape(class_count, class_count)
    label_sizes = confusion.sum(axis=1)[1:, None]
    predicted_sizes = confusion.sum(axis=0)[1:]
    dice = 2 * confusion[1:, 1:] / np.maximum(label_sizes + predicted_sizes, 1)
    return np.where(label_sizes > 0, dice, np.nan).astype(np.float32)


def find_class_permutation(dice_matrices: Sequence[np.ndarray], classes: Sequence[str]) -> dict[str, Any] | None:
    """Return the reassignment of label classes that scores far higher than the identity, or None.

    Args:
        dice_matrices: the result of `compute_dice_matrix` for each case.
        classes: class names, without the background.

    Returns:
        "mapping" from a label's class to the predicted class that it matches, and the mean Dice of those classes
        without ("dice") and with ("permuted_dice") the mapping.
    """
    case_dice = np.stack(dice_matrices)
    mean_dice = np.nansum(case_dice, axis=0) / np.maximum(np.isfinite(case_dice).sum(axis=0), 1)
    rows, columns = linear_sum_assignment(mean_dice, maximize=True)
    is_permuted = mean_dice[rows, columns] - mean_dice[rows, rows] >= _MIN_DICE_GAIN
    if not is_permuted.any():
        return None
    rows = rows[is_permuted]
    columns = columns[is_permuted]
    return {
        "mapping": {classes[row]: classes[column] for row, column in zip(rows.tolist(), columns.tolist(), strict=True)},
        "dice": float(mean_dice[rows, rows].mean()),
        "permuted_dice": float(mean_dice[rows, columns].mean()),
    }


def describe_class_permutation(permutation: Mapping[str, Any]) -> str:
    """Return the warning for a result of `find_class_permutation` that has the additional key "site"."""
    site = f" of site {permutation['site']}" if permutation["site"] else ""
    mapping = ", ".join(f"{source} -> {target}" for source, target in permutation["mapping"].items())
    return (
        f"The labels{site} probably number the classes differently than the masks do. With the permutation {mapping} "
        f"(class read from the label -> class of the mask), the Dice of these classes is about "
        f"{100 * permutation['permuted_dice']:.0f} instead of {100 * permutation['dice']:.0f}. The scores are "
        "computed without it. Name the label values in a dataset.json or a label table, and evaluate again."
    )
