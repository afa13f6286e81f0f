"""Tests for parsing explicit lists of cases."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bundles import UserError, load_split
from tests.utils.dataset_layouts import (
    create_entry,
    get_groups,
    get_subset_names,
    get_subset_sizes,
    load_datalist_split,
)

SUBSETS = ("train", "val", "test")
SUBSET_GROUP_PAIRS = st.lists(st.tuples(st.sampled_from(SUBSETS), st.none() | st.integers(0, 3)), min_size=1)


def create_entry_lists(subset_group_pairs):
    entry_lists = {subset: [] for subset in SUBSETS}
    for index, (subset, group) in enumerate(subset_group_pairs):
        entry_lists[subset].append(create_entry(index, group=group))
    return entry_lists


def test_datalist_paths_are_relative_to_its_file():
    Path("data").mkdir()
    content = {"training": [create_entry("a")], "validation": [create_entry("c")]}
    Path("data/list.json").write_text(json.dumps(content), encoding="utf-8-sig")
    cases = load_split("data/list.json", True).select_cases("all")
    assert [case.image.path for case in cases] == [Path("data/a.png").absolute(), Path("data/c.png").absolute()]


def test_datalist_accepts_windows_separators():
    (case,) = load_datalist_split([{"Image": ".\\images\\a.png", "Mask": "labels\\a.png"}]).train
    assert case.image.path == Path("data/images/a.png").absolute()
    assert case.labels[0].path == Path("data/labels/a.png").absolute()


@pytest.mark.parametrize(
    "keys", [("train", "valid", "test"), ("Training", "Validation", "Testing"), ("tr", "dev", "ts")]
)
def test_datalist_accepts_subset_aliases(keys):
    content = {}
    for key, count in zip(keys, (5, 2, 1), strict=True):
        content[key] = [create_entry(f"{key}{index}") for index in range(count)]
    assert get_subset_sizes(load_datalist_split(content)) == [5, 2, 1]


@given(SUBSET_GROUP_PAIRS)
def test_datalist_preserves_explicit_subsets(subset_group_pairs):
    entry_lists = create_entry_lists(subset_group_pairs)
    expected = [[entry["image"] for entry in entries] for entries in entry_lists.values()]
    assert get_subset_names(load_split(entry_lists, True)) == expected


@given(SUBSET_GROUP_PAIRS.filter(lambda pairs: any(subset == "val" for subset, _ in pairs)))
def test_split_field_equals_subset_keys(subset_group_pairs):
    entries = [
        create_entry(index, group=group, split=subset) for index, (subset, group) in enumerate(subset_group_pairs)
    ]
    expected = get_subset_names(load_split(create_entry_lists(subset_group_pairs), True))
    assert get_subset_names(load_split(entries, True)) == expected


def test_datalist_skips_unlabeled_test_images(caplog):
    split = load_datalist_split({"training": [create_entry("a")], "test": ["x.png"]})
    assert split.test == []
    assert "Skipping 1 test images" in caplog.text


def test_datalist_normalizes_spreadsheet_group_values():
    groups = [None, None, "", float("nan"), 7, 7.0, " 7", 0, 0]
    split = load_datalist_split([create_entry(index, group=group) for index, group in enumerate(groups)])
    assert len(get_groups(split.select_cases("all"))) == 6


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ({"training": [create_entry("a")], "external": [create_entry("b")]}, 'got "external"'),
        ({"training": [create_entry("a")], "validation": "b.json"}, '"validation" must be a list'),
        ([create_entry("a", split="later")], "must be train, val or test, got 'later'"),
        ([{"image": "a.png", "label": None}], 'needs an "image" and a "label"'),
        ([{"image": 5, "label": "a.png"}], "must be paths, got 5"),
        ([{"image": "a.png", "label": []}], 'needs an "image" and a "label"'),
        ([], "lists no labeled cases"),
    ],
)
def test_invalid_datalist_raises_error(content, expected_message):
    with pytest.raises(UserError, match=f"cases.json: .*{expected_message}"):
        load_datalist_split(content)
