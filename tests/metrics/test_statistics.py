import numpy as np
import pytest

from bundles.metrics.statistics import estimate_mean


def test_bootstrap_interval_resamples_groups():
    group_scores = np.random.default_rng(0).normal(0.8, 0.1, 100)
    rows = [{"group": group, "class": "a", "dice": dice} for group, dice in enumerate(group_scores) for _ in range(5)]

    lower, upper = estimate_mean(rows, "dice")["interval"]

    standard_error = group_scores.std() / np.sqrt(len(group_scores))
    assert (upper - lower) / 2 == pytest.approx(1.96 * standard_error, rel=0.1)
