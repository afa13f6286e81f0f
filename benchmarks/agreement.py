"""The agreement between the masks of two inference settings."""

from collections.abc import Iterable

import numpy as np

from bundles.metrics.segmentation import compare_masks


def compute_pooled_dice(mask_pairs: Iterable[tuple[np.ndarray, np.ndarray]], class_count: int) -> float:
    """Return the Dice of the voxel counts summed over all pairs and classes. `class_count` includes the background."""
    comparisons = [comparison for pair in mask_pairs for comparison in compare_masks(*pair, class_count)]
    intersection_count = sum(comparison.intersection_count for comparison in comparisons)
    return (
        2 * intersection_count / sum(comparison.predicted_count + comparison.true_count for comparison in comparisons)
    )
