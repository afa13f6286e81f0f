"""Structure names in the names of label files."""

from pathlib import Path

import pytest

from bundles.io.labels.structure_names import extract_structure_name


@pytest.mark.parametrize("label_name", ["a_liver.nii", "a_0000_liver.nii", "liver.nii"])
def test_structure_name_excludes_the_case_name_with_or_without_channel_suffix(label_name):
    assert extract_structure_name(Path(label_name), Path("a_0000.nii")) == "liver"
