"""Tests for splitting the cases of one or several sites."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bundles import UserError, load_split
from bundles.data.splits import StoredSplit
from tests.utils.dataset_layouts import (
    create_entry,
    get_groups,
    get_subset_names,
    get_subset_sizes,
    load_datalist_split,
)
from tests.utils.phantoms import create_2d_phantom, save_image

GROUPED_ENTRIES = st.lists(st.integers(0, 9), min_size=1, max_size=30).map(
    lambda groups: [create_entry(index, group=group) for index, group in enumerate(groups)]
)


def write_site(name, seeds, suffix="png"):
    for seed in seeds:
        image, label = create_2d_phantom(seed)
        save_image(f"{name}/images/{name}{seed}.{suffix}", image)
        save_image(f"{name}/labels/{name}{seed}.png", label)
    return name


def get_seeds(cases):
    return {int(case.name[-1]) for case in cases}


@given(GROUPED_ENTRIES)
def test_split_partitions_cases_by_group(entries):
    split = load_split(entries, True)
    assert get_groups(split.train).isdisjoint(get_groups(split.val))
    assert split.train
    assert len(split.train + split.val) == len(entries)


@given(GROUPED_ENTRIES)
def test_validation_requires_three_groups(entries):
    group_count = len({entry["group"] for entry in entries})
    assert bool(load_split(entries, True).val) == (group_count >= 3)


@given(GROUPED_ENTRIES, st.data())
def test_split_is_independent_of_case_order(entries, data):
    shuffled_entries = data.draw(st.permutations(entries))
    assert set(load_split(shuffled_entries, True).val) == set(load_split(entries, True).val)


def test_validation_defaults_to_fraction_of_training_cases(caplog):
    split = load_datalist_split({"training": [create_entry(name) for name in "abcde"]})
    assert get_subset_sizes(split) == [4, 1, 0]
    assert "Using 1 of the training cases for validation" in caplog.text


def test_near_duplicates_preserve_explicit_subsets(caplog):
    for name in "abcde":
        save_image(f"data/{name}.png", create_2d_phantom()[0])
    content = {"training": list(map(create_entry, "abc")), "validation": list(map(create_entry, "de"))}

    split = load_datalist_split(content, duplicates=0.95)

    assert get_subset_names(split) == [["a.png", "b.png", "c.png"], ["d.png", "e.png"], []]
    assert get_groups(split.train).isdisjoint(get_groups(split.val))
    assert "6 image pairs in different subsets are near-duplicates" in caplog.text


def test_sites_are_split_independently():
    sites = [write_site("north", range(10)), write_site("south", range(20, 25))]
    split = load_split(sites, True)
    for site in sites:
        expected_images = [case.image for case in load_split(site, True).val]
        assert [case.image for case in split.val if case.site == site] == expected_images
    assert len(split.train) == 12


def test_case_names_start_with_site_name():
    split = load_split([write_site("north", [0]), write_site("south", [1])], True)
    assert get_subset_names(split) == [["north/north0", "south/south1"], [], []]


def test_duplicate_site_names_raise_error():
    with pytest.raises(UserError, match="north and other/north have the same name"):
        load_split(["north", "other/north"], True)


@pytest.mark.parametrize(("suffix", "duplicates"), [("png", None), ("bmp", 0.9999)])
def test_cross_site_copies_stay_in_one_subset(suffix, duplicates):
    sites = [write_site("north", range(10)), write_site("south", range(10), suffix)]
    assert get_seeds(load_split("north", True).val) != get_seeds(load_split("south", True).val)

    split = load_split(sites, True, None, duplicates)

    assert split.val
    assert get_seeds(split.train).isdisjoint(get_seeds(split.val))
    assert len(split.select_cases("all")) == 20


def test_validation_excludes_copy_of_explicit_training_case():
    write_site("all", range(2))
    first, second = ({"image": f"all/images/all{seed}.png", "label": f"all/labels/all{seed}.png"} for seed in range(2))
    Path("one.json").write_text(json.dumps({"training": [first], "validation": [second]}))
    Path("two.json").write_text(json.dumps({"training": [second], "validation": []}))
    assert get_subset_sizes(load_split(["one.json", "two.json"], True)) == [2, 0, 0]


def test_stored_split_restores_subsets():
    write_site("north", range(5))
    names = {"train": ["north3", "north0"], "val": ["north1", "north2", "north4"]}
    Path("split.json").write_text(json.dumps(names))
    split = load_split(StoredSplit("north", Path("split.json")), True)
    assert get_subset_names(split) == [names["train"], names["val"], []]
