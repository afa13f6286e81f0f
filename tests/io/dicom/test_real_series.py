"""Reading of real DICOM series, which works with pydicom 2 and 3."""

import pytest

from tests.utils.dicom_files import read_single_image


def test_tilted_head_ct_is_resampled_to_finest_spacing(real_data_dir):
    image = read_single_image(real_data_dir / "head_ct")
    assert image.shape == (512, 512, 37)
    assert len(image.acquired_positions) == 28
    assert image.affine[:3, 2] == pytest.approx([0, 0, 4.22], abs=0.01)
