"""Tests for the SNOMED CT codes of the shipped classes."""

import pytest

from bundles.config.catalog import BUNDLE_NAMES, BUNDLES_DIR, read_class_names
from bundles.io.writers.segments import SNOMED_CODES


def test_snomed_codes_cover_shipped_classes():
    class_names = {name for bundle in BUNDLE_NAMES for name in read_class_names(BUNDLES_DIR / bundle)[1:]}

    assert class_names == SNOMED_CODES.keys()


def test_snomed_codes_are_in_dicom_dictionary():
    pytest.importorskip("pydicom", minversion="3")
    from pydicom.sr.codedict import codes

    dictionary_values = {code.value for code in codes.SCT.concepts.values()}
    code_values = {value for class_codes in SNOMED_CODES.values() for value, _ in class_codes}

    assert code_values <= dictionary_values
