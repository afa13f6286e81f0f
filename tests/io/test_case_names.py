"""Parsing of case names."""

import pytest

from bundles.io.case_names import get_cine_id


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("patient001_frame01", "patient001"),
        ("patient001_frame01_0000.nii.gz", "patient001"),
        ("study/a_ES_0000", "study/a"),
        ("a_frame_0000", "a"),
        ("a/ed.nrrd", "a"),
        ("ED", ""),
        ("a_ED_2019", None),
        ("patient001_0000", None),
        ("fused", None),
    ],
)
def test_cine_id_is_the_text_before_the_cardiac_phase(name, expected):
    assert get_cine_id(name) == expected
