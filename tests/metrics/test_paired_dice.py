"""The paired difference in Dice."""

import pytest

from bundles.metrics.paired_dice import compare_paired_dice


def test_cases_of_one_group_count_as_one_sample():
    comparison = compare_paired_dice([("a", [(0.2, 0.4)]), ("a", [(0.4, 0.6)]), ("b", [(0.9, 0.9)])])

    assert (comparison.case_count, comparison.group_count) == (3, 2)
    assert (comparison.dice_before, comparison.dice_after) == pytest.approx((0.6, 0.7))


def test_removed_false_positive_counts_as_improvement():
    assert compare_paired_dice([("a", [(0.0, None), (None, None)])]).difference == 1


@pytest.mark.parametrize(
    ("scores_after", "expected_outcome"),
    [
        ((0.6, 0.61, 0.62), "better"),
        ((0.4, 0.41, 0.42), "worse"),
        ((0.4, 0.7, 0.8), "inconclusive"),
        ((0.5, 0.5), "inconclusive"),
        ((0.9,), "inconclusive"),
    ],
)
def test_outcome_follows_interval(scores_after, expected_outcome):
    cases = [(str(index), [(0.5, score)]) for index, score in enumerate(scores_after)]

    assert compare_paired_dice(cases).outcome == expected_outcome
