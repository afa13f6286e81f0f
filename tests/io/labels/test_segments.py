"""Tests for mapping named segments to classes and resolving their overlaps."""

import numpy as np
import pytest

from bundles import UserError
from tests.utils.label_files import CARDIAC_CLASSES, read_volume_label, write_seg_nrrd
from tests.utils.phantoms import create_mri_phantom, save_image

IMAGE, LABEL = create_mri_phantom()
EPICARDIAL_MASK = np.isin(LABEL, (2, 3))
LAYERED_SEGMENTS = [("left ventricle", 1, 0), ("myocardium", 1, 1)]
DEFAULT_NAMED_SEGMENTS = [(f"Segment_{value}", value, 0) for value in (1, 2, 3)]
LABEL_WITH_EXTRA_STRUCTURE = np.where(np.indices(LABEL.shape)[1] > 30, 4, LABEL)
SEGMENTS_WITH_EXTRA_STRUCTURE = [(name, value, 0) for value, name in enumerate([*CARDIAC_CLASSES[1:], "Vorhof ü"], 1)]


def read_segments(layers, segments, classes=CARDIAC_CLASSES):
    path = write_seg_nrrd("a.seg.nrrd", layers, segments)
    return read_volume_label([path], save_image("image.nii", IMAGE), classes)


def test_smaller_segment_takes_precedence_in_overlap():
    assert np.array_equal(read_segments([LABEL == 3, EPICARDIAL_MASK], LAYERED_SEGMENTS), LABEL * EPICARDIAL_MASK)


def test_completely_covered_segment_is_rejected():
    with pytest.raises(UserError, match="'myocardium' completely covered"):
        read_segments([EPICARDIAL_MASK, EPICARDIAL_MASK], LAYERED_SEGMENTS)


def test_default_names_are_mapped_by_value():
    assert np.array_equal(read_segments([LABEL], DEFAULT_NAMED_SEGMENTS), LABEL)


def test_default_names_are_foreground_for_binary_bundle():
    assert np.array_equal(read_segments([LABEL], DEFAULT_NAMED_SEGMENTS, ("background", "lesion")), LABEL > 0)


def test_default_name_that_contradicts_value_is_rejected():
    with pytest.raises(UserError, match="gives Segment_3 the value 2"):
        read_segments([LABEL.clip(0, 2)], [("Segment_1", 1, 0), ("Segment_3", 2, 0)])


def test_unknown_name_is_background_if_all_classes_are_named():
    assert np.array_equal(read_segments([LABEL_WITH_EXTRA_STRUCTURE], SEGMENTS_WITH_EXTRA_STRUCTURE), LABEL)


def test_unknown_name_is_rejected_if_class_is_missing():
    label = np.where(LABEL_WITH_EXTRA_STRUCTURE == 1, 0, LABEL_WITH_EXTRA_STRUCTURE)

    with pytest.raises(UserError, match=r"a.seg.nrrd: names 'Vorhof ü', but the bundle's classes are right ventricle"):
        read_segments([label], SEGMENTS_WITH_EXTRA_STRUCTURE[1:])
