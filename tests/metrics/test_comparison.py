from pathlib import Path

import pytest

from bundles.metrics.comparison import compare_evaluations
from bundles.utils.files import write_csv, write_json


def write_scores(directory, dice_by_case):
    rows = [
        {"case": case, "class": "lesion", "dice": dice, "group": case, "trained_on": False}
        for case, dice in dice_by_case.items()
    ]
    write_csv(Path(directory, "scores.csv"), rows)
    write_json(
        Path(directory, "summary.json"), {"convention": "default", "mean": {"dice": 0}, "per_class": {"lesion": {}}}
    )
    return Path(directory)


@pytest.mark.parametrize(
    ("dice_a", "dice_b"),
    [({"001": 0.5, "002": 0.7}, {"2": 0.8, "1": 0.6}), ({"01": 0.5, "1": 0.7}, {"1": 0.8, "01": 0.6})],
    ids=["stripped_by_spreadsheet", "distinct_cases"],
)
def test_names_with_leading_zeros_are_paired(dice_a, dice_b):
    table = compare_evaluations(write_scores("a", dice_a), write_scores("b", dice_b))

    assert "| 60.00 | 70.00 | 10.00 (10.00 to 10.00) |" in table


def test_unpaired_cases_are_named():
    table = compare_evaluations(write_scores("a", {"x": 0.5, "3-1": 0.1}), write_scores("b", {"x": 0.6, "3-Jan": 0.9}))

    assert "Left out 2 cases that only one of A and B holds out: 3-1, 3-Jan." in table
    assert "| 50.00 | 60.00 |" in table
