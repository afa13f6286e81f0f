"""MONAI's transforms and inferers in a bundle's inference, and the bundle's components in a MONAI pipeline."""

import traceback

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.data import DataLoader, Dataset, decollate_batch
from monai.engines import SupervisedEvaluator
from monai.transforms import Compose, LoadImaged

import bundles
from bundles import Segmenter, UserError, load_model
from tests.utils.phantoms import (
    AFFINE,
    create_2d_phantom,
    create_ct_phantom,
    create_mri_phantom,
    load_array,
    save_image,
)
from tests.utils.tiny_bundles import run_cli
from tests.utils.training_runs import run_monai_bundle, write_overlay

SIGMOID = {"_target_": "Activationsd", "keys": "pred", "sigmoid": True}
THRESHOLD = {"_target_": "AsDiscreted", "keys": "pred", "threshold": 0.5}


@pytest.mark.parametrize(
    "load_transform",
    [bundles.LoadMedicalImaged("image", "mri"), LoadImaged("image", ensure_channel_first=True)],
    ids=["LoadMedicalImaged", "LoadImaged"],
)
def test_components_work_in_a_supervised_evaluator(load_transform, tiny_bundles):
    model = load_model(tiny_bundles["acdc"] / "models")
    transforms = [
        load_transform,
        bundles.OrientSlicesd("image", "mri"),
        bundles.QuantizeIntensityd("image"),
        bundles.Resampled("image", spacing=2.0),
        lambda item: {"image": item["image"] / 255},
    ]
    items = [{"image": save_image(f"{seed}.nii", create_mri_phantom(seed)[0])} for seed in range(2)]
    loader = DataLoader(Dataset(items, Compose(transforms)), batch_size=2)
    inferer = bundles.BatchedSliceInferer(model.metadata.recipe)
    restore = bundles.Restored("pred")
    evaluator = SupervisedEvaluator("cpu", loader, model.network, inferer=inferer, postprocessing=restore)

    evaluator.run()

    assert decollate_batch(next(iter(loader)))[1]["image"].shape == (1, 36, 44, 6)
    assert len(evaluator.state.output) == 2
    for seed, output in enumerate(evaluator.state.output):
        assert np.array_equal(output["pred"][0], create_mri_phantom(seed)[1])
        np.testing.assert_allclose(output["pred"].affine, AFFINE)


def test_load_transform_keeps_the_dtype_of_a_ct():
    item = {"image": save_image("ct.nii", create_ct_phantom()[0])}
    assert bundles.LoadMedicalImaged("image", "ct")(item)["image"].dtype == torch.int16


def test_load_transform_does_not_fall_back_to_a_monai_reader():
    item = {"image": save_image("mri.nii", create_mri_phantom()[0])}
    with pytest.raises(UserError, match="not CT in Hounsfield units"):
        bundles.LoadMedicalImaged("image", "ct")(item)


@pytest.mark.parametrize(
    "overlay",
    [
        {"+preprocessing#transforms": [{"_target_": "Flipd", "keys": "image", "spatial_axis": [0, 2]}]},
        {"+preprocessing#transforms": [{"_target_": "CropForegroundd", "keys": "image", "source_key": "image"}]},
        {"inferer": {"_target_": "SlidingWindowInferer", "roi_size": [16, 16]}},
        {"inferer": {"_target_": "SlidingWindowInferer", "roi_size": [16, 16, 1]}},
        {"inferer": {"_target_": "SimpleInferer"}},
        {"postprocessing": {"_target_": "AsDiscreted", "keys": "pred", "argmax": True}},
        {"+postprocessing#transforms": [{"_target_": "AsDiscreted", "keys": "pred", "to_onehot": 4}]},
    ],
)
def test_mask_stays_aligned_with_its_image(overlay, tiny_bundles):
    image, label = create_mri_phantom()
    image_path = save_image("mri.nii", image)
    assert run_cli("segment", tiny_bundles["acdc"], image_path, "--overlay", write_overlay(overlay)) == 0
    assert np.array_equal(load_array("segmentations/mri_seg.nii.gz"), label)


@pytest.mark.parametrize("transforms", [[SIGMOID], [SIGMOID, THRESHOLD]])
def test_binary_probabilities_are_thresholded_at_one_half(transforms, tiny_bundles):
    segmenter = Segmenter(tiny_bundles["busi"], overlay=write_overlay({"postprocessing#transforms": transforms}))
    image, label = create_2d_phantom()
    assert np.array_equal(segmenter(image), label)


@pytest.mark.parametrize(
    ("overlay", "expected_message"),
    [
        ({"+postprocessing#transforms": [{"_target_": "Activationsd", "keys": "pred"}]}, "needs logits"),
        ({"preprocessing#transforms#2": {"_target_": "Flipd", "keys": "image"}}, "must come after"),
    ],
)
def test_misplaced_transform_is_rejected(overlay, expected_message, tiny_bundles):
    image_path = save_image("lesion.png", create_2d_phantom()[0])
    with pytest.raises(UserError, match=expected_message):
        run_monai_bundle(tiny_bundles["busi"], "inference", overlay, dataset_dir=image_path)


@pytest.fixture
def postprocessed_label(tiny_bundles):
    """The label of `mri.nii`, which has a false-positive component, after inference with MONAI's components."""
    image, label = create_mri_phantom()
    image[-3:-1, :2, 0] = 180
    saver = {"_target_": "SaveImaged", "keys": "pred", "output_dir": "saved"}
    overlay = {
        "inferer": {"_target_": "SliceInferer", "roi_size": [32, 32], "spatial_dim": 2, "sw_batch_size": 4},
        "postprocessing#transforms": [
            {"_target_": "Activationsd", "keys": "pred", "softmax": True},
            saver | {"output_postfix": "probabilities", "resample": False},
            {"_target_": "bundles.Restored", "keys": "pred"},
            {"_target_": "KeepLargestConnectedComponentd", "keys": "pred", "applied_labels": [1, 2, 3]},
            saver | {"output_postfix": "mask"},
        ],
    }
    run_monai_bundle(tiny_bundles["acdc"], "inference", overlay, dataset_dir=save_image("mri.nii", image))
    return label


def test_transform_after_restored_changes_the_written_mask(postprocessed_label, tiny_bundles):
    assert not np.array_equal(Segmenter(tiny_bundles["acdc"])("mri.nii"), postprocessed_label)
    assert np.array_equal(load_array("segmentations/mri_seg.nii.gz"), postprocessed_label)


def test_save_image_after_restored_writes_the_mask_on_the_input_grid(postprocessed_label):
    assert np.array_equal(load_array("saved/mri/mri_mask.nii.gz"), postprocessed_label)
    np.testing.assert_allclose(nib.load("saved/mri/mri_mask.nii.gz").affine, AFFINE)


@pytest.mark.usefixtures("postprocessed_label")
def test_save_image_before_restored_writes_aligned_probabilities():
    probabilities = nib.as_closest_canonical(nib.load("saved/mri/mri_probabilities.nii.gz"))
    np.testing.assert_allclose(probabilities.get_fdata().sum(-1), 1, atol=1e-5)
    np.testing.assert_allclose(probabilities.affine, AFFINE, atol=1e-5)


def segment_with_sliding_window(bundle_root, roi_size):
    overlay = {"inferer": {"_target_": "SlidingWindowInferer", "roi_size": [roi_size, roi_size]}}
    run_monai_bundle(bundle_root, "inference", overlay, dataset_dir="images")


def test_sliding_window_inferer_segments_2d_images_of_several_sizes(tiny_bundles):
    phantoms = [create_2d_phantom(0, (64, 64)), create_2d_phantom(1, (128, 64))]
    for index, (image, _) in enumerate(phantoms):
        save_image(f"images/{index}.png", image)
    segment_with_sliding_window(tiny_bundles["busi"], 32)

    segmenter = Segmenter(tiny_bundles["busi"], precision="fp32")
    for index, (image, label) in enumerate(phantoms):
        mask = load_array(f"segmentations/{index}_seg.png") > 0
        assert np.array_equal(mask, segmenter(image))
        assert np.mean(mask == label) > 0.98


def test_changed_window_size_reaches_the_network_despite_an_existing_mask(tiny_bundles):
    save_image("images/lesion.png", create_2d_phantom()[0])
    segment_with_sliding_window(tiny_bundles["busi"], 32)
    with pytest.raises(RuntimeError) as error_info:
        segment_with_sliding_window(tiny_bundles["busi"], 31)
    assert "31x31" in "".join(traceback.format_exception(error_info.value))
