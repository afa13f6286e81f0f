"""Segmentation of the same volume in different formats, orientations and shapes."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

from bundles import Segmenter
from bundles.io.mask_writer import write_mask
from bundles.io.nifti import read_nifti
from tests.utils.phantoms import AFFINE, compute_dice, create_ct_phantom, create_mri_phantom, load_array, save_image
from tests.utils.tiny_bundles import run_cli
from tests.utils.volumes import ORIENTATIONS, assert_same_grid, create_rotated_affine

VOLUME, LABEL = create_ct_phantom()


def create_nifti(array=VOLUME, affine=AFFINE, image_class=nib.Nifti1Image, **header_fields):
    image = image_class(array, affine, dtype=array.dtype)
    for name, value in header_fields.items():
        image.header[name] = value
    return image


def create_scaled_nifti():
    image = create_nifti(((VOLUME + 1000) * 2).astype(np.uint16))
    image.header.set_slope_inter(0.5, -1000)
    return image


def create_qform_nifti():
    image = create_nifti()
    image.set_qform(AFFINE, 1)
    image.set_sform(None, 0)
    return image


def create_nifti_with_extension():
    image = create_nifti()
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"x" * 500))
    return image


NIFTI_VARIANTS = {
    "int16": create_nifti,
    "int32": lambda: create_nifti(VOLUME.astype(np.int32)),
    "int64": lambda: create_nifti(VOLUME.astype(np.int64)),
    "float32": lambda: create_nifti(VOLUME.astype(np.float32)),
    "float64": lambda: create_nifti(VOLUME.astype(np.float64)),
    "nifti2": lambda: create_nifti(image_class=nib.Nifti2Image),
    "scaled": create_scaled_nifti,
    "big-endian": lambda: nib.Nifti1Image(VOLUME, AFFINE, create_nifti().header.as_byteswapped(">")),
    "qform": create_qform_nifti,
    "extension": create_nifti_with_extension,
    "meters": lambda: create_nifti(affine=np.diag([0.001, 0.001, 0.001, 1]) @ AFFINE, xyzt_units=1),
    "oblique": lambda: create_nifti(affine=create_rotated_affine([10, -15, 20]) @ AFFINE),
    "non-orthonormal": lambda: create_nifti(affine=AFFINE + np.eye(4, k=1) * 0.002),
    "trailing axis": lambda: create_nifti(VOLUME[..., None]),
}


@pytest.mark.parametrize("variant", NIFTI_VARIANTS)
def test_nifti_variant_gives_label_on_input_grid(variant, tiny_bundles):
    nib.save(NIFTI_VARIANTS[variant](), "ct.nii.gz")

    assert run_cli("segment", tiny_bundles["synapse"], "ct.nii.gz", "--output_dir", "out") == 0

    mask = nib.load("out/ct_seg.nii.gz")
    image = nib.load("ct.nii.gz")
    assert mask.shape == image.shape
    assert mask.get_data_dtype() == np.uint8
    assert np.array_equal(mask.affine, image.affine)
    assert np.array_equal(load_array("out/ct_seg.nii.gz").squeeze(), LABEL)
    if variant not in ("nifti2", "non-orthonormal"):  # ITK cannot open these inputs
        assert_same_grid("out/ct_seg.nii.gz", "ct.nii.gz")


@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".mha", ".mhd"])
def test_itk_format_gives_label_on_input_grid(suffix, tiny_bundles):
    nifti_path = save_image("ct.nii", VOLUME, create_rotated_affine([5, 10, 15]) @ AFFINE)
    sitk.WriteImage(sitk.ReadImage(str(nifti_path)), f"ct{suffix}")
    assert run_cli("segment", tiny_bundles["synapse"], f"ct{suffix}", "--output_dir", "out") == 0
    assert np.array_equal(load_array("out/ct_seg.nii.gz"), LABEL)
    assert_same_grid("out/ct_seg.nii.gz", f"ct{suffix}")


def test_mask_follows_all_48_orientations(tiny_bundles):
    segmenter = Segmenter(tiny_bundles["synapse"])
    for orientation in ORIENTATIONS:
        nib.save(create_nifti().as_reoriented(orientation), "ct.nii")
        assert np.array_equal(segmenter("ct.nii"), nib.apply_orientation(LABEL, orientation))


@pytest.mark.parametrize("region", [np.s_[:, :, 2:3], np.s_[:, :, 2], np.s_[10:30, :, :], np.s_[:, 5:17, 1:]])
def test_cropped_volume_gives_cropped_label(region, tiny_bundles):
    path = save_image("ct.nii", VOLUME[region])
    assert run_cli("segment", tiny_bundles["synapse"], path, "--output_dir", "out") == 0
    assert np.array_equal(load_array("out/ct_seg.nii.gz"), LABEL[region])


def test_wide_volume_with_thin_slices_is_segmented(tiny_bundles):
    volume = np.tile(VOLUME, (3, 2, 1)).repeat(5, 2)
    expected = np.tile(LABEL, (3, 2, 1)).repeat(5, 2)
    assert np.array_equal(Segmenter(tiny_bundles["synapse"])(volume, np.diag([2, 2, 1, 1])), expected)


def test_cine_gives_mask_for_each_frame(tiny_bundles):
    volumes, labels = zip(*map(create_mri_phantom, range(3)), strict=True)
    path = save_image("cine.nii.gz", np.stack(volumes, -1))
    assert run_cli("segment", tiny_bundles["acdc"], path, "--output_dir", "out") == 0
    assert np.array_equal(load_array("out/cine_seg.nii.gz"), np.stack(labels, -1))


@given(
    st.sampled_from(ORIENTATIONS),
    st.tuples(st.floats(0.6, 2.5), st.floats(0.6, 2.5), st.floats(0.5, 8)),
    st.tuples(st.integers(60, 110), st.integers(60, 110), st.integers(1, 5)),
    st.tuples(*[st.floats(-20, 20)] * 3),
)
def test_mask_preserves_arbitrary_geometry(tiny_bundles, orientation, spacing, shape, degrees):
    label = np.zeros(shape, np.uint8)
    label[5 : shape[0] // 2, shape[1] // 3 : -4, : shape[2] // 2 + 1] = 1
    volume = np.where(label, -75, -124).astype(np.int16)
    affine = create_rotated_affine(degrees) @ np.diag([*spacing, 1])
    nib.save(create_nifti(volume, affine).as_reoriented(orientation), "ct.nii")

    mask = Segmenter(tiny_bundles["synapse"])("ct.nii")
    write_mask(Path("mask.nii.gz"), mask, read_nifti(Path("ct.nii")), 9, "test")

    assert_same_grid("mask.nii.gz", "ct.nii")
    assert compute_dice(load_array("mask.nii.gz"), nib.apply_orientation(label, orientation)) > 0.93
