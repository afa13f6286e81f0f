"""MONAI's datasets, loaders, evaluators and inversion in place of this package's."""

import json
from pathlib import Path

import numpy as np
import pytest
from monai.transforms import AsDiscreted, Compose, Invertd

from bundles import Segmenter, UserError, load_model
from bundles.config.runner import create_workflow, run_bundle
from bundles.transforms.restore import convert_tensor_to_mask
from tests.utils.phantoms import (
    create_2d_phantom,
    create_ct_phantom,
    create_fundus_phantom,
    create_mri_phantom,
    create_synthetic_dataset,
    load_array,
    save_image,
)
from tests.utils.tiny_bundles import have_equal_weights

TRAIN_CACHE_DATASET = {
    "train#dataset": {"_target_": "CacheDataset", "data": "$@cases.train", "transform": "@train#preprocessing"}
}
VALIDATION_CACHE_DATASET = {
    "validate#dataset": {"_target_": "CacheDataset", "data": "$@cases.val", "transform": "@validate#preprocessing"}
}
VALIDATION_DATA_LOADER = {"validate#dataloader": {"_target_": "DataLoader", "dataset": "@validate#dataset"}}
SUPERVISED_EVALUATOR = VALIDATION_DATA_LOADER | {
    "validate#evaluator": {
        "_target_": "SupervisedEvaluator",
        "device": "@device",
        "val_data_loader": "@validate#dataloader",
        "network": "@network",
        "inferer": "@validate#inferer",
        "postprocessing": "@validate#postprocessing",
        "key_val_metric": "@validate#key_metric",
        "val_handlers": "@validate#handlers",
    }
}
SUBSTITUTIONS = {
    "train_cache_dataset": TRAIN_CACHE_DATASET,
    "validation_cache_dataset": VALIDATION_CACHE_DATASET,
    "validation_data_loader": VALIDATION_DATA_LOADER,
    "supervised_evaluator": SUPERVISED_EVALUATOR,
}
INVERTING_POSTPROCESSING = [
    {
        "_target_": "Invertd",
        "keys": "pred",
        "transform": "@preprocessing",
        "orig_keys": "image",
        "nearest_interp": False,
    },
    {"_target_": "AsDiscreted", "keys": "pred", "argmax": True},
]


def write_overlay(content):
    Path("overlay.json").write_text(json.dumps(content))
    return "overlay.json"


@pytest.fixture(scope="module", params=["acdc", "busi"])
def reference_run(request, tiny_bundles, tmp_path_factory):
    """A bundle, its data, and the directory of a run with the built-in components."""
    directory = tmp_path_factory.mktemp("reference")
    bundle_root = tiny_bundles[request.param]
    dataset_dir = create_synthetic_dataset(request.param, directory / "data")
    run_bundle(
        bundle_root, "training", dataset_dir=dataset_dir, output_dir=directory / "run", install=False, finetune=True
    )
    return bundle_root, dataset_dir, directory / "run"


@pytest.mark.parametrize("name", SUBSTITUTIONS)
def test_substituted_component_reproduces_the_run(name, reference_run):
    bundle_root, dataset_dir, reference_dir = reference_run
    overlay = write_overlay(SUBSTITUTIONS[name])

    run_bundle(
        bundle_root, "training", overlay, dataset_dir=dataset_dir, output_dir="run", install=False, finetune=True
    )

    assert have_equal_weights("run/checkpoint.pt", reference_dir / "checkpoint.pt")
    expected_dice = load_model(reference_dir).metadata.validation["dice"]
    assert expected_dice > 0.2
    assert load_model("run").metadata.validation["dice"] == pytest.approx(expected_dice, abs=1e-3)


def test_supervised_evaluator_runs_the_evaluation_config(tiny_bundles):
    dataset_dir = create_synthetic_dataset("acdc", "data")
    overlay = write_overlay(SUPERVISED_EVALUATOR)
    run_bundle(tiny_bundles["acdc"], "evaluation", overlay, dataset_dir=dataset_dir, output_dir="scores")
    assert json.loads(Path("scores/summary.json").read_text())["mean"]["dice"] == 1


def test_stock_training_loader_is_rejected_with_the_alternatives(tiny_bundles):
    overlay = write_overlay({"train#dataloader": {"_target_": "DataLoader", "dataset": "@train#dataset"}})
    with pytest.raises(UserError, match=r"must be bundles\.PatchDataLoader"):
        run_bundle(tiny_bundles["busi"], "training", overlay, dataset_dir=create_synthetic_dataset("busi", "data"))


@pytest.mark.parametrize(("layout", "create_phantom"), [("acdc", create_mri_phantom), ("synapse", create_ct_phantom)])
def test_invertd_restores_the_mask_of_a_volume(layout, create_phantom, tiny_bundles):
    image, label = create_phantom()
    overlay = write_overlay({"postprocessing#transforms": INVERTING_POSTPROCESSING})
    run_bundle(tiny_bundles[layout], "inference", overlay, dataset_dir=save_image("x.nii", image))
    np.testing.assert_array_equal(load_array("segmentations/x_seg.nii.gz"), label)


@pytest.mark.parametrize("layout", ["acdc", "synapse", "busi", "stare"])
def test_invertd_agrees_with_restored_after_resampling(layout, tiny_bundles):
    oblique_affine = np.array([[0, -1.3, 0, 5], [-1.5, 0, 0, 7], [0, 0, 5, 0], [0, 0, 0, 1]])
    path = {
        "acdc": lambda: save_image("x.nii", create_mri_phantom()[0], oblique_affine),
        "synapse": lambda: save_image("x.nii", create_ct_phantom()[0], oblique_affine),
        "busi": lambda: save_image("x.png", create_2d_phantom(0, (90, 120))[0]),
        "stare": lambda: save_image("x.png", create_fundus_phantom(100, (120, 150))[0]),
    }[layout]()
    parser = create_workflow(tiny_bundles[layout], "inference", **{"settings#mean": [0.01]}).parser
    preprocessing, inferer, network = map(parser.get_parsed_content, ("preprocessing", "inferer", "network"))
    inferer.restore = False
    item = preprocessing({"image": path})
    item["pred"] = inferer(item["image"][None], network)[0]
    restored = convert_tensor_to_mask(parser.get_parsed_content("postprocessing")(item)["pred"])
    discretize = AsDiscreted("pred", argmax=True) if len(item["pred"]) > 1 else AsDiscreted("pred", threshold=0.0)

    inverted = Compose([Invertd("pred", preprocessing, "image", nearest_interp=False), discretize])(item)["pred"]

    assert restored.any()
    assert np.mean(convert_tensor_to_mask(inverted) == restored) > 0.995


def test_trainer_property_runs_with_an_overlay_and_records_its_config(tiny_bundles):
    network = {
        "_target_": "SegResNet",
        "spatial_dims": 2,
        "in_channels": 1,
        "out_channels": 4,
        "blocks_down": [1, 1],
        "blocks_up": [1],
    }
    overlay = write_overlay({"network_def": network})
    dataset_dir = create_synthetic_dataset("acdc", "data")
    options = {"dataset_dir": dataset_dir, "output_dir": "run", "install": False, "workflow_type": "train"}
    workflow = create_workflow(tiny_bundles["acdc"], "training", overlay, **options)

    workflow.initialize()
    workflow.trainer.run()

    assert json.loads(Path("run/config.json").read_text())["network_def"] == network
    assert type(Segmenter("run", overlay=overlay).network).__name__ == "SegResNet"
