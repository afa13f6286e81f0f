import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from medpy.metric import binary
from monai import metrics

from bundles.io.labels import IGNORE_INDEX
from bundles.metrics.segmentation import (
    SURFACE_DICE_TOLERANCE,
    compare_masks,
    compute_default_scores,
    compute_transunet_scores,
)
from tests.utils.evaluation import create_random_blobs

SHAPE = (17, 22, 9)
SEEDS = st.integers(0, 999)
MEMORY_ORDERS = st.sampled_from("CF")


def create_masks(seed, count, ndim=3, order="C"):
    return [np.asarray(create_random_blobs(seed + index, SHAPE[:ndim]), order=order) for index in range(count)]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@given(SEEDS, st.lists(st.sampled_from([0.7, 1.0, 1.5, 3.0]), min_size=2, max_size=3), MEMORY_ORDERS)
def test_default_scores_match_monai(seed, spacing, order):
    mask, label = create_masks(seed, 2, len(spacing), order)

    for class_index, comparison in enumerate(compare_masks(mask, label, 3, spacing), start=1):
        tensors = [torch.from_numpy(array == class_index)[None, None] for array in (mask, label)]
        expected = {
            "dice": metrics.compute_dice(*tensors).item(),
            "iou": metrics.compute_iou(*tensors).item(),
            "hd95": metrics.compute_hausdorff_distance(*tensors, True, percentile=95, spacing=spacing).item(),
            "surface_dice": metrics.compute_surface_dice(
                *tensors, [SURFACE_DICE_TOLERANCE], True, spacing=spacing
            ).item(),
        }
        assert compute_default_scores(comparison, hd95_penalty=0) == pytest.approx(expected, abs=1e-5)


@given(SEEDS, st.integers(2, 3), MEMORY_ORDERS)
def test_transunet_scores_match_medpy(seed, ndim, order):
    mask, label = create_masks(seed, 2, ndim, order)

    for class_index, comparison in enumerate(compare_masks(mask, label, 3, [1.0] * ndim), start=1):
        regions = (mask == class_index, label == class_index)
        expected = {"dice": binary.dc(*regions), "hd95": binary.hd95(*regions)}
        assert compute_transunet_scores(comparison) == pytest.approx(expected)


@given(SEEDS)
def test_scores_are_independent_of_predictions_in_ignored_region(seed):
    mask, other_mask, label, region = create_masks(seed, 4)
    label[region > 0] = IGNORE_INDEX

    def compute_scores(prediction):
        return [compute_default_scores(comparison, 9) for comparison in compare_masks(prediction, label, 3, (1, 1, 2))]

    assert compute_scores(np.where(region > 0, other_mask, mask)) == compute_scores(mask)


@given(SEEDS)
def test_dice_excludes_ignored_voxels(seed):
    mask, label, region = create_masks(seed, 3)
    label[region > 0] = IGNORE_INDEX

    assert compare_masks(mask, label, 3)[0].dice == binary.dc(mask[region == 0] == 1, label[region == 0] == 1)


def test_boundary_of_ignored_region_is_not_surface():
    mask, label = np.zeros((2, 40, 40), np.uint8)
    mask[10:] = 1
    label[5:20] = 1
    label[20:] = IGNORE_INDEX

    (comparison,) = compare_masks(mask, label, 2, (1, 1))

    assert np.median(np.concatenate(comparison.distances)) == 5
