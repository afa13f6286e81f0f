"""Tests for reading 3D Slicer segmentations."""

import nibabel as nib
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.utils.label_files import CARDIAC_CLASSES, read_volume_label, write_seg_nrrd
from tests.utils.phantoms import AFFINE, create_mri_phantom, save_image
from tests.utils.volumes import ORIENTATIONS

IMAGE, LABEL = create_mri_phantom()
SEGMENT_NAMES = ("Right_Ventricle", "MYO", "ventricle L")


@given(st.permutations([1, 2, 3]), st.sampled_from(ORIENTATIONS), st.booleans(), st.booleans())
def test_segments_are_mapped_by_name_for_any_storage_layout(permutation, orientation, has_layers, crop):
    reoriented = nib.Nifti1Image(LABEL, AFFINE).as_reoriented(orientation)
    label = np.asarray(reoriented.dataobj)
    if has_layers:
        layers = [label == class_index for class_index in permutation]
        segments = [(name, 1, permutation.index(index)) for index, name in enumerate(SEGMENT_NAMES, start=1)]
    else:
        layers = [np.array([0, *permutation])[label]]
        segments = [(name, value, 0) for name, value in zip(SEGMENT_NAMES, permutation, strict=True)]
    path = write_seg_nrrd("a.seg.nrrd", layers, segments, reoriented.affine, crop)

    assert np.array_equal(read_volume_label([path], save_image("image.nii", IMAGE), CARDIAC_CLASSES), LABEL)
