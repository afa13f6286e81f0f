"""The networks that a recipe may name."""

import json
import shutil

import pytest

from bundles import Segmenter
from tests.utils.phantoms import AFFINE, create_2d_phantom, create_mri_phantom, create_synthetic_dataset, save_image
from tests.utils.tiny_bundles import run_cli
from tests.utils.training_runs import read_json_file, train_with_overlays

MONAI_NETWORK_ARGS = {
    "SegResNet": {},
    "AttentionUnet": {},
    "DynUNet": {},
    "BasicUNetPlusPlus": {},
    "UNETR": {"hidden_size": 24, "mlp_dim": 24, "num_heads": 2},
    "SwinUNETR": {"feature_size": 12},
}


@pytest.mark.parametrize("name", MONAI_NETWORK_ARGS)
def test_monai_network_loads_without_an_overlay(name, tiny_bundles):
    run_dir = train_with_overlays(
        tiny_bundles["acdc"],
        {"presets#compact#patch_size": 64},
        dataset_dir=create_synthetic_dataset("acdc", "data", [1]),
        network_args={"name": f"monai.{name}", **MONAI_NETWORK_ARGS[name]},
        precision="fp32",
        minutes=1e-4,
    )
    segmenter = Segmenter(run_dir)
    image, label = create_mri_phantom()
    assert type(segmenter.network).__name__ == name
    assert segmenter(image, AFFINE).shape == label.shape


@pytest.mark.parametrize(
    ("network_args", "rejected_value"),
    [
        ({"name": "os.system"}, "os.system"),
        ({"name": "FMUnet", "encoder": "hf-hub:a/b"}, "hf-hub:a/b"),
        ({"name": "FMUnet", "pretrained": True}, "True"),
    ],
)
def test_model_metadata_cannot_name_code_or_downloads(network_args, rejected_value, tiny_bundles, tmp_path, capsys):
    model_dir = shutil.copytree(tiny_bundles["busi"] / "models", tmp_path / "model")
    metadata = read_json_file(model_dir, "model.json")
    metadata["recipe"]["network"] = network_args
    (model_dir / "model.json").write_text(json.dumps(metadata))
    image_path = save_image("image.png", create_2d_phantom()[0])
    assert run_cli("segment", tiny_bundles["busi"], image_path, "--model_dir", model_dir) == 1
    assert rejected_value in capsys.readouterr().err
