from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bundles.quality.confidence import estimate_confidence, fit_calibration
from bundles.quality.statistics import PredictionStatistics


def create_scored_prediction(rng, class_count):
    """Return random statistics, and Dice scores that are close to their soft Dice."""
    class_fractions, soft_dice, max_probabilities = rng.uniform(0.05, 0.95, (3, class_count))
    features = rng.normal(size=(2, 8)).astype(np.float32)
    statistics = PredictionStatistics(class_fractions, soft_dice, max_probabilities, np.zeros(1), features)
    return statistics, np.clip(soft_dice + rng.normal(0, 0.05, class_count), 0, 1).tolist()


@given(st.integers(0, 2**32), st.integers(1, 4), st.integers(3, 12))
def test_lower_soft_dice_lowers_confidence(seed, class_count, case_count):
    rng = np.random.default_rng(seed)
    training, clean, degraded = (
        [create_scored_prediction(rng, class_count) for _ in range(case_count)] for _ in range(3)
    )
    calibration = fit_calibration([statistics for statistics, _ in training], clean, degraded)
    statistics, _ = create_scored_prediction(rng, class_count)
    degraded_statistics = replace(statistics, soft_dice=statistics.soft_dice / 2)

    assert 0 < estimate_confidence(calibration, degraded_statistics) < estimate_confidence(calibration, statistics) < 1


@pytest.mark.parametrize(("case_count", "outlier_scale", "expected"), [(99, 1, 1.8), (200, 1, 1.5), (200, 10, 1.8)])
def test_ood_threshold_is_lowered_only_for_many_homogeneous_cases(case_count, outlier_scale, expected):
    rng = np.random.default_rng(0)
    cases = []
    for index in range(2 * case_count):
        statistics, dice = create_scored_prediction(rng, 1)
        features = rng.normal(size=(1, 128)) * (outlier_scale if index % 10 == 0 else 1)
        cases.append((replace(statistics, features=features.astype(np.float32)), dice))

    calibration = fit_calibration([statistics for statistics, _ in cases[:case_count]], cases[case_count:], [])

    assert calibration.ood_warning_score == expected
