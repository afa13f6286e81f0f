"""Tests for the assignment of files to the MRI sequences of a model."""

from pathlib import Path

import pytest

from bundles.io.discovery import find_inputs, resolve_source
from tests.utils.dataset_layouts import create_placeholder_files

SEQUENCES = ("flair", "t1")


def create_case_files(*suffixes):
    create_placeholder_files(*(f"a{suffix}.nii.gz" for suffix in suffixes))


def test_sequences_are_selected_in_the_order_of_the_model():
    create_case_files("_t1", "_t1ce", "_t2", "_FLAIR", "_seg")

    (source,) = find_inputs(Path("data"), False, SEQUENCES).values()

    assert [path.name for path in source.files] == ["a_FLAIR.nii.gz", "a_t1.nii.gz"]
    assert resolve_source(Path("data/a_t1.nii.gz"), False, SEQUENCES).files == tuple(
        path.relative_to(Path.cwd()) for path in source.files
    )


@pytest.mark.parametrize(
    ("suffixes", "expected_message"),
    [
        (("_t1", "_t2"), "has the sequences t1, t2, but this model takes flair, t1"),
        (("_t1", "_t1w", "_flair"), "has several files for one sequence"),
    ],
)
def test_case_with_other_sequences_has_an_error(suffixes, expected_message):
    create_case_files(*suffixes)

    (source,) = find_inputs(Path("data"), False, SEQUENCES).values()

    assert expected_message in source.error_message


def test_sequences_are_not_joined_for_a_model_without_their_names():
    create_case_files("_t1", "_t2")

    assert len(find_inputs(Path("data"), False, 2)) == 2
