from dataclasses import replace

import numpy as np
import pytest

from bundles.quality.assessment import assess_quality
from bundles.quality.confidence import fit_calibration
from bundles.quality.inheritance import MAX_ADDED_REFERENCES, correct_drift, extend_calibration
from bundles.quality.statistics import PredictionStatistics

CHANNEL_COUNT = 128


def build_site(seed, offset, count):
    """Statistics with unit-variance features, whose center is `offset` from the origin in each channel."""
    rng = np.random.default_rng(seed)
    center = offset * rng.choice([-1, 1], CHANNEL_COUNT)
    features = center + rng.normal(size=(count, 1, CHANNEL_COUNT))
    return [PredictionStatistics(np.array([0.05]), np.array([0.9]), np.ones(1), np.zeros(1), rows) for rows in features]


def add_scores(cases, dice=0.85):
    return [(statistics, [dice]) for statistics in cases]


def count_ood_cases(calibration, cases):
    return sum("unfamiliar" in assess_quality(calibration, statistics).flags for statistics in cases)


def extend_with_site(calibration, site):
    return extend_calibration(calibration, site[:16], add_scores(site[16:20]), [])


@pytest.fixture(scope="module")
def parent():
    cases = build_site(0, 0, 220)
    return fit_calibration(cases[:200], add_scores(cases[200:]), [])


def test_extension_admits_only_known_sites(parent):
    new_site = build_site(1, 3, 40)
    assert count_ood_cases(parent, new_site) == 40

    extended_calibration = extend_with_site(parent, new_site)

    assert count_ood_cases(extended_calibration, new_site[20:] + build_site(2, 0, 20)) == 0
    assert count_ood_cases(extended_calibration, build_site(3, 2, 20)) == 20


def test_drift_correction_keeps_old_site_in_distribution(parent):
    def apply_drift(cases):
        return [replace(statistics, features=1.2 * statistics.features + 3) for statistics in cases]

    new_site = build_site(1, 1, 16)
    old_site = apply_drift(build_site(2, 0, 20))
    assert count_ood_cases(parent, old_site) == 20

    corrected_calibration = correct_drift(parent, new_site, apply_drift(new_site))

    assert count_ood_cases(corrected_calibration, old_site) == 0
    assert count_ood_cases(corrected_calibration, apply_drift(build_site(3, 2, 20))) == 20


def test_repeated_extension_drops_only_redundant_references(parent):
    calibration = parent
    for seed in [1, 2, *[3] * 6]:
        calibration = extend_with_site(calibration, build_site(seed, 3, 20))

    assert len(calibration.added_references) == MAX_ADDED_REFERENCES
    for seed, offset in [(1, 3), (2, 3), (3, 3), (4, 0)]:
        assert count_ood_cases(calibration, build_site(seed, offset, 30)[20:]) == 0


def test_regression_starts_from_parent_coefficients(parent):
    pessimistic_parent = parent.model_copy(update={"dice_coefficients": (-3.0, 0.8, 0.0, -1.0)})
    site = build_site(1, 0, 20)
    parent_confidence = assess_quality(pessimistic_parent, site[-1]).confidence

    extended_calibration = extend_calibration(pessimistic_parent, site[:16], add_scores(site[16:17]), [])

    assert parent_confidence < assess_quality(extended_calibration, site[-1]).confidence < parent_confidence + 0.2
