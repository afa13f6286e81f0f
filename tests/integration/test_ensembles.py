"""Segmenting with several models."""

from pathlib import Path

import monai.bundle
import numpy as np
import pytest

from bundles import Segmenter, load_model
from bundles.models.store import Model
from tests.utils.phantoms import load_array, save_image
from tests.utils.tiny_bundles import run_cli

RAMP = np.tile(np.arange(64, dtype=np.uint8) * 4, (64, 1))


def write_biased_models(bundle_root, offset):
    """Save two copies of the bundle's model, whose last logit is shifted by `-offset` and `offset`."""
    biases = {"low": -offset, "high": offset}
    for directory, bias in biases.items():
        model = load_model(bundle_root / "models")
        model.network.decoder.head.conv.bias.data[-1] += bias
        Model.from_network(model.network, model.metadata).save_to_directory(Path(directory))
    return list(biases)


@pytest.mark.parametrize(
    ("bundle_name", "file_name", "image", "offset"),
    [("busi", "a.png", RAMP, 0.2), ("synapse", "a.nii.gz", (RAMP[..., None] * 1.6 - 124).astype("f4"), 0.03)],
)
def test_ensemble_averages_probabilities(bundle_name, file_name, image, offset, tiny_bundles):
    path = save_image(file_name, image)
    model_dirs = write_biased_models(tiny_bundles[bundle_name], offset)
    expected_mask = Segmenter(tiny_bundles[bundle_name])(path)

    assert (Segmenter(model_dirs)(path) != expected_mask).mean() < 0.02
    for model_dir in model_dirs:
        assert (Segmenter(model_dir)(path) != expected_mask).mean() > 0.02


def test_monai_bundle_run_accepts_model_list(tiny_bundles):
    path = save_image("a.png", RAMP)
    model_dirs = write_biased_models(tiny_bundles["busi"], 0.2)
    config_file = str(tiny_bundles["busi"] / "configs/inference.json")

    monai.bundle.run("inference", config_file=config_file, dataset_dir="a.png", model_dir=model_dirs, output_dir="out")

    assert np.array_equal(load_array("out/a_seg.png") > 0, Segmenter(model_dirs)(path))


def test_ensemble_rejects_member_with_other_classes(tiny_bundles, capsys):
    model_dirs = [str(tiny_bundles[name] / "models") for name in ("busi", "acdc")]

    assert run_cli("segment", tiny_bundles["busi"], save_image("a.png", RAMP), "--model_dir", model_dirs) == 1
    assert "other classes" in capsys.readouterr().err
