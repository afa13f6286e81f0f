"""Geometry and header fields of NIfTI files."""

import gzip
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from bundles import Segmenter, UserError
from bundles.io.mask_writer import write_mask
from bundles.io.nifti import read_nifti
from tests.utils.phantoms import AFFINE, create_ct_phantom, create_mri_phantom

CT_VOLUME, CT_LABEL = create_ct_phantom()
MRI_VOLUME, MRI_LABEL = create_mri_phantom()


def write_acdc_style_file(spacing):
    """Write a volume whose affine has unit vectors, so that only `pixdim` holds the spacing."""
    header = nib.Nifti1Image(MRI_VOLUME, np.diag([-1, -1, 1, 1])).header
    header["pixdim"][1:4] = spacing
    nib.save(nib.Nifti1Image(MRI_VOLUME, None, header), "acdc.nii")
    return Path("acdc.nii")


def test_unit_affine_is_scaled_by_pixdim():
    path = write_acdc_style_file((1.5, 1.5, 10))
    assert read_nifti(path).spacing == sitk.ReadImage(str(path)).GetSpacing() == (1.5, 1.5, 10)


def test_nibabel_image_with_unit_affine_is_segmented(tiny_bundles):
    nibabel_image = nib.load(write_acdc_style_file((2, 2, 10)))
    assert np.array_equal(Segmenter(tiny_bundles["acdc"])(nibabel_image), MRI_LABEL)


def test_array_with_unit_affine_is_rejected(tiny_bundles):
    nibabel_image = nib.load(write_acdc_style_file((2, 2, 10)))
    with pytest.raises(UserError, match="lacks the spacing"):
        Segmenter(tiny_bundles["acdc"])(nibabel_image.get_fdata(), nibabel_image.affine)


def test_mask_inherits_only_geometry_fields():
    nibabel_image = nib.Nifti1Image(CT_VOLUME, AFFINE)
    for field_name in ("aux_file", "db_name", "intent_name", "descrip", "data_type"):
        nibabel_image.header[field_name] = b"SECRET"
    nibabel_image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"SECRET"))
    nib.save(nibabel_image, "a.nii")

    write_mask(Path("mask.nii.gz"), CT_LABEL, read_nifti(Path("a.nii")), 9, "test")

    assert b"SECRET" not in gzip.decompress(Path("mask.nii.gz").read_bytes())
    assert np.array_equal(nib.load("mask.nii.gz").affine, AFFINE)
