"""MONAI's and PyTorch's components in a bundle's training, added by overlays."""

import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
from monai.bundle import ConfigWorkflow
from monai.losses import DiceFocalLoss

from bundles import Segmenter, UserError, load_model
from tests.utils.phantoms import AFFINE, create_mri_phantom, create_synthetic_dataset, load_array, save_image
from tests.utils.tiny_bundles import list_config_files, run_cli
from tests.utils.training_runs import (
    OVERLAYS_DIR,
    create_recorder_overlay,
    read_csv_rows,
    read_json_file,
    run_monai_bundle,
    train_with_overlays,
    write_overlay,
)

NETWORK_OVERLAY = OVERLAYS_DIR / "network.json"
MEAN_DICE = {"_target_": "MeanDice", "output_transform": "$monai.handlers.from_engine(['pred', 'label'])"}
STEP_LR = {"_target_": "torch.optim.lr_scheduler.StepLR", "optimizer": "@optimizer", "step_size": 1, "gamma": 0.5}
SCHEDULER_OVERLAY = {
    "+train#handlers": [{"_target_": "LrScheduleHandler", "lr_scheduler": STEP_LR}],
    "validate#key_metric": {"monai_dice": MEAN_DICE | {"include_background": False, "num_classes": 4}},
}


@pytest.mark.parametrize(
    ("overlay", "expected_message"),
    [
        ({"+train#preprocessing#transforms": [{"_target_": "RandFlipd", "keys": "image"}]}, "random_transforms"),
        ({"loss": {"_target_": "DiceLoss", "softmax": True}}, "`sigmoid_output` to False"),
        ({"network_args": {"name": "monai.FlexibleUNet", "pretrained": True}}, "file or a download"),
        ({"network_args": {"name": "monai.SegResNett"}}, "Did you mean 'monai.SegResNet'"),
    ],
)
def test_unusable_component_is_rejected(overlay, expected_message, tiny_bundles):
    with pytest.raises(UserError, match=expected_message):
        train_with_overlays(tiny_bundles["busi"], overlay)


@pytest.mark.parametrize(
    ("transform", "cached_channel_count"),
    [
        ({"_target_": "Flipd", "keys": "image", "spatial_axis": 0}, 1),
        ({"_target_": "NormalizeIntensityd", "keys": "image", "channel_wise": True}, 3),
    ],
)
def test_cache_returns_the_output_of_custom_preprocessing(transform, cached_channel_count, tiny_bundles):
    overlay = write_overlay({"+preprocessing#transforms": [transform], "presets#compact#preprocessing#context_mm": 5})
    config_files = list_config_files(tiny_bundles["acdc"], "training", overlays=[overlay])
    workflow = ConfigWorkflow(config_files, dataset_dir=create_synthetic_dataset("acdc", "data"))
    workflow.initialize()

    dataset = workflow.parser.get_parsed_content("train#dataset")

    expected = dataset.transform(dataset.data[0])
    torch.testing.assert_close(dataset[0]["image"].as_tensor(), expected["image"].as_tensor(), atol=0.01, rtol=0)
    assert dataset.cases[0].image.intensities.shape[1] == cached_channel_count
    center_channel = expected["image"][1]
    assert torch.equal(expected["label"][0] > 0, center_channel > center_channel.min() + 0.2)


@pytest.fixture(scope="module")
def randomized_samples(tmp_path_factory, tiny_bundles):
    """The images and labels of 32 samples of a single slice, after only the documented random transforms."""
    with chdir(tmp_path_factory.mktemp("random_transforms")):
        image, label = create_mri_phantom()
        save_image("data/images/a.nii", image[..., -1:])
        save_image("data/labels/a.nii", label[..., -1:])
        whole_slices = {"presets#compact#augmentation": {}, "presets#compact#patch_size": 64}
        overlays = (OVERLAYS_DIR / "transforms.json", whole_slices, create_recorder_overlay())
        train_with_overlays(tiny_bundles["acdc"], *overlays, dataset_dir="data", epochs=8)
        steps = torch.load("steps.pt")
    return torch.cat([step["image"] for step in steps]), torch.cat([step["label"] for step in steps])


def test_random_transforms_are_sampled_independently(randomized_samples):
    images, labels = randomized_samples
    unique_labels, label_counts = labels.unique(dim=0, return_counts=True)
    # About half of the samples are sheared, each differently. Some of the others get an intensity artifact.
    assert 8 <= label_counts.max() <= 24
    assert len(unique_labels) > 8
    assert len(images.unique(dim=0)) > len(unique_labels)


def test_random_transforms_keep_labels_aligned_with_images(randomized_samples):
    images, labels = randomized_samples
    assert ((3 * images).round() == labels)[labels > 0].float().mean() > 0.75


@pytest.fixture(scope="module")
def custom_loss_run(tmp_path_factory, tiny_bundles):
    """A run with the documented loss and optimizer, a training metric, and a network with several outputs."""
    to_one_hot = {"_target_": "AsDiscreted", "keys": ["pred", "label"], "argmax": [True, False], "to_onehot": 4}
    overlay = {
        "train#postprocessing": to_one_hot,
        "train#key_metric": {"train_dice": MEAN_DICE},
        "presets#compact#network#mlf": True,
    }
    with chdir(tmp_path_factory.mktemp("custom_loss")):
        return train_with_overlays(tiny_bundles["acdc"], OVERLAYS_DIR / "loss.json", overlay, create_recorder_overlay())


def test_custom_loss_is_computed_on_the_primary_output(custom_loss_run):
    step = torch.load(custom_loss_run.with_name("steps.pt"))[-1]
    expected = DiceFocalLoss(softmax=True, to_onehot_y=True)(step["pred"].float(), step["label"])
    torch.testing.assert_close(step["loss"], expected)


def test_custom_optimizer_is_scheduled_from_its_learning_rate(custom_loss_run):
    steps = torch.load(custom_loss_run.with_name("steps.pt"))
    assert 0.04 < max(step["learning_rates"][0] for step in steps) <= 0.05


def test_checkpoint_holds_the_state_of_a_custom_optimizer(custom_loss_run):
    states = torch.load(custom_loss_run / "checkpoint.pt")["optimizer"]["state"].values()
    assert {key for state in states for key in state} == {"momentum_buffer"}


def test_history_has_the_training_metric(custom_loss_run):
    assert 0 < float(read_csv_rows(custom_loss_run / "history.csv")[-1]["train_dice"]) < 1


def test_metadata_records_custom_training_components(custom_loss_run):
    metadata = load_model(custom_loss_run).metadata
    assert metadata.components["loss"] == {"class": "DiceFocalLoss", "args": {"softmax": True, "to_onehot_y": True}}
    assert metadata.recipe.loss == "custom"
    assert metadata.recipe.optimizer == "custom"
    assert metadata.recipe.learning_rate == 0.05


def test_model_with_custom_loss_segments_without_an_overlay(custom_loss_run):
    image, label = create_mri_phantom()
    assert Segmenter(custom_loss_run)(image, AFFINE).shape == label.shape


@pytest.fixture(scope="module")
def early_stopped_run(tmp_path_factory, tiny_bundles):
    """A run of up to 9 epochs with `SCHEDULER_OVERLAY`, whose early-stopping score decreases in every epoch."""
    handler = {"_target_": "EarlyStopHandler", "patience": 2, "score_function": "$lambda engine: -engine.state.epoch"}
    with chdir(tmp_path_factory.mktemp("early_stop")):
        return train_with_overlays(tiny_bundles["acdc"], SCHEDULER_OVERLAY, {"+validate#handlers": [handler]}, epochs=9)


def test_custom_scheduler_sets_the_learning_rate_until_the_early_stop(early_stopped_run):
    history = read_csv_rows(early_stopped_run / "history.csv")
    assert [float(row["learning_rate"]) for row in history] == [0.002, 0.001, 0.0005]


def test_monai_metric_equals_the_built_in_dice(early_stopped_run):
    for row in read_csv_rows(early_stopped_run / "history.csv"):
        assert float(row["monai_dice"]) == pytest.approx(float(row["dice"]), abs=1e-4)


def test_custom_key_metric_selects_the_model(early_stopped_run):
    best_dice = max(float(row["monai_dice"]) for row in read_csv_rows(early_stopped_run / "history.csv"))
    selection = load_model(early_stopped_run).metadata.validation["chosen_by"]
    assert selection["monai_dice"] == pytest.approx(best_dice, abs=1e-5)


def test_resumed_run_restores_a_custom_scheduler(early_stopped_run, tiny_bundles):
    shutil.copytree(early_stopped_run, "run")
    options = ("--resume", "run", "--epochs", 4, "--overlay", write_overlay(SCHEDULER_OVERLAY))
    assert run_cli("train", tiny_bundles["acdc"], *options) == 0
    assert torch.load("run/checkpoint.pt")["state"]["history"][-1]["learning_rate"] == 0.00025


@pytest.fixture(scope="module")
def custom_network_run(tmp_path_factory, tiny_bundles):
    """A run with the documented network and preprocessing. Its dataset is `data` beside it."""
    with chdir(tmp_path_factory.mktemp("custom_network")):
        return train_with_overlays(tiny_bundles["acdc"], NETWORK_OVERLAY, create_recorder_overlay())


def test_custom_preprocessing_reaches_the_training_batches(custom_network_run):
    first_step = torch.load(custom_network_run.with_name("steps.pt"))[0]
    assert first_step["image"].min() < 0  # the preset's intensities are in [0, 1]


def test_custom_network_is_saved_without_an_executable_config(custom_network_run):
    assert "convInit.conv.weight" in load_model(custom_network_run).get_state_dict()
    assert "_target_" not in (custom_network_run / "model.json").read_text()


def test_custom_network_gives_one_mask_in_config_or_segmenter(custom_network_run, tiny_bundles):
    image_path = save_image("mri.nii", create_mri_phantom()[0])
    options = {"dataset_dir": image_path, "model_dir": custom_network_run}
    run_monai_bundle(tiny_bundles["acdc"], "inference", NETWORK_OVERLAY, **options)
    expected = Segmenter(custom_network_run, overlay=NETWORK_OVERLAY)(image_path)
    assert np.array_equal(load_array("segmentations/mri_seg.nii.gz"), expected)


def test_custom_network_reproduces_its_validation_dice(custom_network_run, tiny_bundles):
    options = ("--model_dir", custom_network_run, "--overlay", NETWORK_OVERLAY, "--output_dir", "scores")
    assert run_cli("evaluate", tiny_bundles["acdc"], custom_network_run.with_name("data"), *options) == 0
    expected = load_model(custom_network_run).metadata.validation["dice"]
    assert read_json_file("scores/summary.json")["mean"]["dice"] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("command", ["segment", "evaluate"])
@pytest.mark.parametrize(
    ("overlay_keys", "expected_message"),
    [([], "this network: SegResNet("), (["network_def"], "NormalizeIntensityd()")],
)
def test_command_names_the_missing_custom_component(
    command, overlay_keys, expected_message, custom_network_run, tiny_bundles, capsys
):
    arguments = [command, tiny_bundles["acdc"], custom_network_run.with_name("data"), "--model_dir", custom_network_run]
    if overlay_keys:
        arguments += ["--overlay", write_overlay({key: read_json_file(NETWORK_OVERLAY)[key] for key in overlay_keys})]
    assert run_cli(*arguments) == 1
    assert expected_message in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--resume", "--finetune"])
def test_training_rejects_a_custom_network_without_its_overlay(option, custom_network_run, tiny_bundles, capsys):
    options = (option, custom_network_run, "--epochs", 3, "--install", False)
    assert run_cli("train", tiny_bundles["acdc"], custom_network_run.with_name("data"), *options) == 1
    assert "overlay" in capsys.readouterr().err
    assert not list(Path().rglob("model.pt"))


def test_segmenter_rejects_a_custom_network_without_its_overlay(custom_network_run):
    with pytest.raises(UserError, match="Give the same overlay"):
        Segmenter(custom_network_run)
