"""Tests for grouping cases by patient."""

import pytest

from bundles import load_split
from tests.utils.dataset_layouts import create_placeholder_files, get_groups, load_datalist_split

SURNAMES = ("ames", "bo", "cruz", "dahl")
DIAGNOSES = ("benign", "malignant", "normal", "normal")


@pytest.mark.parametrize("use_datalist", [False, True])
@pytest.mark.parametrize(
    ("pattern", "expected_group_count"),
    [
        ("images/patient{patient}/scan{index}.png", 4),
        ("site1/P{patient}/visit{index}/images/x.png", 4),
        ("images/{surname}/{index}.png", 4),
        ("images/Image_0{patient}{laterality}.png", 4),
        ("images/hospital{patient}/{patient}{index}.png", 8),
        ("images/{diagnosis}/{patient}{index}.png", 8),
    ],
)
def test_groups_follow_patient_identifiers(pattern, expected_group_count, use_datalist):
    entries = []
    for patient, (surname, diagnosis) in enumerate(zip(SURNAMES, DIAGNOSES, strict=True)):
        for index, laterality in enumerate("LR"):
            image = pattern.format(
                patient=patient, index=index, surname=surname, laterality=laterality, diagnosis=diagnosis
            )
            label = image.replace("images", "labels")
            create_placeholder_files(image, label)
            entries.append({"image": image, "label": label})

    split = load_datalist_split(entries) if use_datalist else load_split("data", True)

    assert len(get_groups(split.select_cases("all"))) == expected_group_count
    assert split.val
    assert get_groups(split.train).isdisjoint(get_groups(split.val))
