"""`Segmenter.predict` and `Segmenter.predict_all`."""

import csv
import io
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from monai.transforms import LoadImage
from PIL import Image

from bundles import Segmenter, UserError
from tests.utils.phantoms import create_2d_phantom, create_ct_phantom, save_image, write_dicom_series
from tests.utils.tiny_bundles import run_cli

ROTATED_AFFINE = np.array([[0, -2.0, 0, 15], [2, 0, 0, -20], [0, 0, 5, 100], [0, 0, 0, 1]])
LOADERS = {
    "path": str,
    "simpleitk": sitk.ReadImage,
    "meta_tensor": LoadImage(),
    "channel_first_meta_tensor": LoadImage(ensure_channel_first=True),
}
VOLUME_LOADERS = LOADERS | {"nibabel": nib.load}
RASTER_LOADERS = LOADERS | {"pil": lambda path: Image.open(io.BytesIO(Path(path).read_bytes()))}


@pytest.fixture(scope="module")
def ct_segmenter(tiny_bundles):
    return Segmenter(tiny_bundles["synapse"], precision="fp32")


@pytest.fixture(scope="module")
def lesion_segmenter(tiny_bundles):
    return Segmenter(tiny_bundles["busi"], precision="fp32")


@pytest.mark.parametrize("loader_name", VOLUME_LOADERS)
def test_volume_gives_its_label_on_its_grid_from_any_library(loader_name, ct_segmenter):
    image, label = create_ct_phantom()
    result = ct_segmenter.predict(VOLUME_LOADERS[loader_name](str(save_image("ct.nii.gz", image, ROTATED_AFFINE))))
    np.testing.assert_array_equal(result.mask, label)
    np.testing.assert_allclose(result.affine, ROTATED_AFFINE, atol=1e-5)


@pytest.mark.parametrize("loader_name", RASTER_LOADERS)
def test_2d_image_gives_the_mask_of_its_array_from_any_library(loader_name, lesion_segmenter):
    image, _ = create_2d_phantom(0, (64, 96))
    result = lesion_segmenter.predict(RASTER_LOADERS[loader_name](str(save_image("x.png", image))))
    assert result.mask.any()
    np.testing.assert_array_equal(result.mask, lesion_segmenter(image))


def test_saved_mask_overlays_its_dicom_series(ct_segmenter):
    image, label = create_ct_phantom()
    write_dicom_series(Path("series"), image, ROTATED_AFFINE)
    series = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames("series"))
    mask = sitk.ReadImage(ct_segmenter.predict("series").save("mask.nii.gz"))

    resampled = sitk.GetArrayFromImage(sitk.Resample(mask, series, interpolator=sitk.sitkNearestNeighbor))

    liver_intensities = sitk.GetArrayFromImage(series)[resampled == 5]
    np.testing.assert_array_equal(np.sort(liver_intensities), np.sort(image[label == 5]))


@pytest.mark.parametrize(("name", "message"), [("ct.nii.gz", "is the input image"), ("mask.png", "must end with")])
def test_save_rejects_the_input_path_or_a_wrong_suffix(name, message, ct_segmenter):
    result = ct_segmenter.predict(save_image("ct.nii.gz", create_ct_phantom()[0]))
    with pytest.raises(UserError, match=message):
        result.save(name)


def test_probabilities_have_the_mask_as_their_argmax(ct_segmenter):
    image, label = create_ct_phantom()
    probabilities = ct_segmenter.predict(image, ROTATED_AFFINE, probabilities=True).probabilities
    np.testing.assert_allclose(probabilities.sum(-1), 1, atol=1e-5)
    chosen = np.take_along_axis(probabilities, label[..., None], -1)[..., 0]
    np.testing.assert_allclose(chosen, probabilities.max(-1), atol=1.01 / 255)


def test_measurements_equal_the_table_of_the_segment_command(ct_segmenter, tiny_bundles):
    path = save_image("ct.nii.gz", create_ct_phantom()[0])
    assert run_cli("segment", tiny_bundles["synapse"], path, "--precision", "fp32") == 0
    table = list(csv.DictReader(Path("segmentations/measurements.csv").read_text("utf-8-sig").splitlines()))

    rows = ct_segmenter.predict(path).measurements

    assert [set(row) for row in rows] == [set(row) for row in table]
    assert [row["flag"] for row in rows] == [row["flag"] for row in table]
    expected_values = [float(row["value"] or "nan") for row in table]
    np.testing.assert_allclose(np.array([row["value"] for row in rows], float), expected_values, rtol=0.01, atol=0.06)


def test_predict_all_names_the_images_of_a_directory_in_order(lesion_segmenter):
    phantoms = [create_2d_phantom(seed) for seed in range(20)]
    for index, (image, _) in enumerate(phantoms):
        save_image(f"images/site/{index:02}.png", image)
    results = list(lesion_segmenter.predict_all("images"))
    assert [result.name for result in results] == [f"site/{index:02}" for index in range(20)]
    np.testing.assert_array_equal([result.mask for result in results], [label for _, label in phantoms])


def test_predict_all_yields_earlier_results_before_an_error(lesion_segmenter):
    results = lesion_segmenter.predict_all([create_2d_phantom()[0], "missing.png", create_2d_phantom()[0]])
    np.testing.assert_array_equal(next(results).mask, create_2d_phantom()[1])
    with pytest.raises(UserError, match=r"missing\.png"):
        next(results)


def test_list_of_paths_is_rejected_with_the_method_to_use(lesion_segmenter):
    with pytest.raises(UserError, match="predict_all"):
        lesion_segmenter.predict(["a.png", "b.png"])


def test_result_displays_as_a_colored_preview(ct_segmenter):
    preview = np.array(
        Image.open(io.BytesIO(ct_segmenter.predict(create_ct_phantom()[0], ROTATED_AFFINE)._repr_jpeg_()))
    )
    assert np.ptp(preview, axis=2).max() > 50
