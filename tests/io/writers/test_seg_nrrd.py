"""Tests for writing 3D Slicer segmentations, which slicerio and SimpleITK read back."""

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from tests.utils.exported_files import resample_to_reference, run_segment
from tests.utils.label_files import ABDOMINAL_CLASSES, write_exif_image
from tests.utils.phantoms import create_2d_phantom, load_array, save_image

slicerio = pytest.importorskip("slicerio")


@pytest.fixture
def segmentation(ct_output_dir):
    return slicerio.read_segmentation(str(ct_output_dir / "ct.seg.nrrd"))


def test_voxels_equal_mask(segmentation, ct_output_dir):
    assert np.array_equal(segmentation["voxels"], load_array(ct_output_dir / "ct_seg.nii.gz"))


def test_geometry_matches_mask(ct_output_dir):
    mask_path = ct_output_dir / "ct_seg.nii.gz"

    assert np.array_equal(resample_to_reference(ct_output_dir / "ct.seg.nrrd", mask_path), load_array(mask_path))


def test_segment_names_are_class_names(segmentation):
    assert [segment["name"] for segment in segmentation["segments"]] == list(ABDOMINAL_CLASSES[1:])


def test_terminology_includes_laterality(segmentation):
    assert segmentation["segments"][2]["terminology"]["typeModifier"] == ["SCT", "7771000", "Left"]


def test_file_excludes_patient_identifiers(ct_output_dir):
    assert b"SECRET" not in (ct_output_dir / "ct.seg.nrrd").read_bytes()


def test_2d_mask_is_written_in_stored_pixel_order(tiny_bundles):
    pixels, stored_label = create_2d_phantom(shape=(64, 80))
    path = write_exif_image("rotated.png", pixels, orientation=6)

    run_segment(tiny_bundles["busi"], path, "--formats", "seg_nrrd")

    stored_mask = slicerio.read_segmentation("out/rotated.seg.nrrd")["voxels"][..., 0].T
    assert np.array_equal(np.rot90(stored_mask, -1), load_array("out/rotated_seg.png") > 0)
    assert (stored_mask == stored_label).mean() > 0.99


def test_category_uses_slicer_code(segmentation):
    assert segmentation["segments"][0]["terminology"]["category"] == ["SCT", "123037004", "Anatomical Structure"]


@pytest.mark.parametrize(("name", "expected_spacing"), [("a.jpg", 25.4 / 96), ("a.webp", 1)])
def test_raster_mask_has_itk_spacing(name, expected_spacing, tiny_bundles):
    Image.fromarray(create_2d_phantom()[0]).save(name, dpi=(96, 96))

    run_segment(tiny_bundles["busi"], name, "--formats", "seg_nrrd")

    assert sitk.ReadImage("out/a.seg.nrrd").GetSpacing()[:2] == pytest.approx((expected_spacing,) * 2)


@pytest.mark.parametrize(
    ("image_stem", "mask_stem", "frame_index"),
    [("still", "still", 0), ("fundus", "fundus", 0), ("jpeg_clip", "jpeg_clip_frame002", 1)],
)
def test_2d_dicom_mask_overlays_itk_image(image_stem, mask_stem, frame_index, ultrasound_output_dir):
    image = sitk.ReadImage(ultrasound_output_dir.parent / f"in/{image_stem}.dcm")

    mask = sitk.ReadImage(ultrasound_output_dir / f"{mask_stem}.seg.nrrd")

    expected_point = image.TransformIndexToPhysicalPoint((50, 40, frame_index))
    assert mask.TransformIndexToPhysicalPoint((50, 40, 0)) == pytest.approx(expected_point)


@pytest.mark.parametrize("singleton_axis", [0, 2])
def test_single_slice_mask_overlays_itk_image(singleton_axis, tiny_bundles):
    path = save_image("a.nii.gz", np.expand_dims(create_2d_phantom()[0][..., 0].T, singleton_axis))

    run_segment(tiny_bundles["busi"], path, "--formats", "seg_nrrd")

    expected = np.expand_dims(load_array("out/a_seg.png").T > 0, singleton_axis)
    assert expected.any()
    assert np.array_equal(resample_to_reference("out/a.seg.nrrd", path), expected)
