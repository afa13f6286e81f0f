"""Tests for BraTS-style datasets, which have one file for each MRI sequence."""

import pytest

from bundles.data.case_discovery import find_cases
from bundles.utils.errors import InputError
from tests.utils.dataset_layouts import create_placeholder_files, get_names


def create_case_files(prefix, suffixes):
    create_placeholder_files(*(f"{prefix}{suffix}.nii.gz" for suffix in suffixes))


@pytest.mark.parametrize("directory", ["", "a/"])
@pytest.mark.parametrize(
    "suffixes",
    [
        ("_t1", "_t1ce", "_t2", "_flair", "_seg"),
        ("-t1n", "-t1c", "-t2w", "-t2f", "-seg"),
        ("_T2", "_T2_FLAIR", "_mask"),
    ],
)
def test_sequences_become_channels_in_fixed_order(directory, suffixes):
    create_case_files(f"{directory}a", suffixes)
    (case,) = find_cases("data", False)
    paths = [*case.image.files, case.labels[0].path]

    assert [path.name for path in paths] == [f"a{suffix}.nii.gz" for suffix in suffixes]


def test_sequences_with_separate_labels_stay_separate():
    create_case_files("a", ("_t1", "_t1_mask", "_t2", "_t2_mask"))

    assert get_names(find_cases("data", False)) == ["a_t1", "a_t2"]


def test_case_with_other_sequences_is_rejected():
    create_case_files("a", ("_t1", "_t2", "_seg"))
    create_case_files("b", ("_t1", "_t2", "_seg"))
    create_case_files("c", ("_t1", "_flair", "_seg"))

    with pytest.raises(InputError, match="t1, flair, but other cases have t1, t2"):
        find_cases("data", False)
