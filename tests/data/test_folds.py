"""Dividing cases into cross-validation folds."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bundles import load_split
from bundles.data.case import Case
from bundles.data.folds import assign_folds
from bundles.io.image import ImageSource
from bundles.utils.errors import UserError
from tests.utils.evaluation import write_lesion_dataset
from tests.utils.phantoms import create_synthetic_dataset

GROUPS = st.lists(st.tuples(st.integers(1, 3), st.sampled_from("ab"), st.sampled_from("xyz")), min_size=6)
FOLD_COUNTS = st.integers(2, 5)


def create_cases(groups):
    return [
        Case(f"{group}-{index}", ImageSource(Path()), (), str(group), site=site, diagnosis=diagnosis)
        for group, (case_count, site, diagnosis) in enumerate(groups)
        for index in range(case_count)
    ]


@given(GROUPS, FOLD_COUNTS)
def test_assign_folds_keeps_groups_together(groups, fold_count):
    cases = assign_folds(create_cases(groups), fold_count)

    assert len({(case.group, case.fold) for case in cases}) == len(groups)


@given(GROUPS, FOLD_COUNTS, st.data())
def test_assign_folds_ignores_case_order(groups, fold_count, data):
    cases = create_cases(groups)

    assert set(assign_folds(data.draw(st.permutations(cases)), fold_count)) == set(assign_folds(cases, fold_count))


@given(GROUPS, FOLD_COUNTS)
def test_assign_folds_balances_strata(groups, fold_count):
    cases = assign_folds(create_cases(groups), fold_count)

    max_group_size = max(case_count for case_count, *_ in groups)
    for stratum in {(case.site, case.diagnosis) for case in cases}:
        counts = Counter(case.fold for case in cases if (case.site, case.diagnosis) == stratum)
        assert np.ptp([counts[fold] for fold in range(fold_count)]) <= max_group_size


def test_acdc_folds_partition_non_test_patients_by_diagnosis():
    # Patient 2 is a test patient. Patients 21 and 22 have another diagnosis than the others.
    dataset_dir = create_synthetic_dataset("acdc", "data", (1, 2, 4, 19, 21, 22))

    splits = [load_split(dataset_dir, False, "acdc", folds=2, fold=fold) for fold in range(2)]

    assert {case.name for case in splits[0].train} == {case.name for case in splits[1].val}
    assert [len(split.test) for split in splits] == [2, 2]
    assert len(splits[0].train + splits[0].val) == 10
    assert [sum(case.group > "patient020" for case in split.val) for split in splits] == [2, 2]


@pytest.fixture
def explicit_folds():
    """Write a dataset whose datalist and `splits_final.json` each define two folds."""
    write_lesion_dataset("data", range(5))
    datalist = [{"image": f"images/{n}.png", "label": f"labels/{n}.png", "fold": int(n > 0)} for n in range(5)]
    Path("data/list.json").write_text(json.dumps(datalist))
    Path("data/splits_final.json").write_text(json.dumps([{"val": ["3"]}, {"val": ["0", "1", "2", "4"]}]))


@pytest.mark.usefixtures("explicit_folds")
@pytest.mark.parametrize(("dataset", "expected_name"), [("data/list.json", "images/0.png"), ("data", "3")])
def test_load_split_preserves_explicit_folds(dataset, expected_name):
    assert [case.name for case in load_split(dataset, True, folds=2, fold=0).val] == [expected_name]


@pytest.mark.usefixtures("explicit_folds")
@pytest.mark.parametrize(
    ("dataset", "folds", "fold", "expected_message"),
    [
        ("data", 3, 0, "has 2 folds"),
        ("data/list.json", 3, 0, "only 2"),
        ("data", 2, 2, "0 to 1"),
        ("data", None, 1, "`--folds`"),
    ],
)
def test_load_split_rejects_invalid_folds(dataset, folds, fold, expected_message):
    with pytest.raises(UserError, match=expected_message):
        load_split(dataset, True, folds=folds, fold=fold)
