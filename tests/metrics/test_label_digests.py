import nibabel as nib
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bundles.metrics.label_digests import compute_label_digests
from tests.utils.phantoms import AFFINE, create_block_label


@given(st.permutations(range(3)), st.lists(st.sampled_from([1, -1]), min_size=3, max_size=3), st.sampled_from("CF"))
def test_label_digest_is_independent_of_array_layout(axes, signs, order):
    label = create_block_label(4)
    reoriented_image = nib.Nifti1Image(label, AFFINE).as_reoriented(np.column_stack([axes, signs]))
    reoriented_label = np.array(reoriented_image.dataobj, order=order)

    digests = compute_label_digests(reoriented_label, reoriented_image.affine, 4)

    assert digests == compute_label_digests(label, AFFINE, 4)
