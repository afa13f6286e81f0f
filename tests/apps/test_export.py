"""`medseg export`."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from bundles import load_model
from bundles.apps.pipeline_description import describe_pipeline
from bundles.config.catalog import BUNDLE_NAMES, BUNDLES_DIR
from bundles.engines.pipeline import InferencePipeline
from bundles.models.factory import build_network
from bundles.models.store import Model
from tests.utils.network_inputs import SMALL_FEATURES
from tests.utils.tiny_bundles import run_cli

FIF_UNET = {"name": "shared_networks.FIFUNet", "encoder": "test_resnet", "features": SMALL_FEATURES}
FM_UNET = {"name": "shared_networks.FMUnet", "features": [4, 4], "presence": True}


@pytest.mark.parametrize(
    ("bundle_name", "network_args", "input_shape"),
    [("busi", FIF_UNET, (1, 3, 64, 64)), ("stare", FM_UNET, (3, 3, 48, 64))],
    ids=["FIFUNet with fixed size", "FMUnet with dynamic size"],
)
def test_exports_match_torch(bundle_name, network_args, input_shape, tiny_bundles):
    torch.manual_seed(0)
    bundle_root = tiny_bundles[bundle_name]
    metadata = load_model(bundle_root / "models").metadata
    metadata = metadata.model_copy(update={"recipe": metadata.recipe.model_copy(update={"network": network_args})})
    Model.from_network(build_network(metadata.recipe, len(metadata.classes)), metadata).save_to_directory(Path("model"))

    assert run_cli("export", bundle_root, "--model_dir", "model") == 0

    program_path = Path(f"{bundle_root.name}.pt2")
    onnx_path = Path(f"{bundle_root.name}.onnx")
    images = torch.randn(input_shape)
    (onnx_logits,) = onnxruntime.InferenceSession(onnx_path).run(None, {"image": images.numpy()})
    with torch.no_grad():
        expected_logits = load_model("model").network(images)
        assert torch.equal(torch.export.load(program_path).module()(images), expected_logits)
    np.testing.assert_allclose(onnx_logits, expected_logits, atol=1e-4, rtol=1e-3)
    assert os.fsencode(BUNDLES_DIR) not in program_path.read_bytes() + onnx_path.read_bytes()
    assert json.loads(Path(f"{onnx_path}.json").read_text())["classes"] == list(metadata.classes)


def test_export_warns_without_onnxruntime(tiny_bundles, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)

    assert run_cli("export", tiny_bundles["busi"]) == 0

    assert "no build for Python 3.15" in caplog.text


def test_export_preserves_files_of_other_model(tiny_bundles, capsys):
    contents = {Path("fm_unet_busi.onnx"): "model", Path("fm_unet_busi.onnx.json"): '{"weights_sha256": "0"}'}
    for path, content in contents.items():
        path.write_text(content)

    assert run_cli("export", tiny_bundles["busi"]) == 1

    assert "is not from this model" in capsys.readouterr().err
    assert {path: path.read_text() for path in Path().iterdir()} == contents


@pytest.mark.parametrize("name", BUNDLE_NAMES)
def test_description_lists_transforms_of_inference_config(name, tiny_bundles):
    bundle_root = tiny_bundles[name.split("_")[2]]
    pipeline = InferencePipeline.from_config(bundle_root, bundle_root / "models", torch.device("cpu"))

    steps_before, _ = describe_pipeline(pipeline.model.metadata)

    described_names = [step.partition("(")[0].removeprefix("bundles.") for step in steps_before]
    assert described_names == [type(transform).__name__ for transform in pipeline.preprocessing.transforms]


def test_description_has_resolved_arguments(tiny_bundles):
    steps_before, steps_after = describe_pipeline(load_model(tiny_bundles["synapse"] / "models").metadata)

    assert "window=(-125.0, 275.0)" in " ".join(steps_before)
    assert "tile_size=32" in steps_after[0]
    assert "argmax" in steps_after[1]
