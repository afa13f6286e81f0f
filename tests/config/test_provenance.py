"""A run records the components of its own config, whatever other bundles contain."""

import json

import pytest

from bundles import Segmenter, load_model
from bundles.config import catalog
from bundles.config.runner import run_bundle
from tests.utils.phantoms import create_synthetic_dataset
from tests.utils.tiny_bundles import create_tiny_bundle

SMOOTHING = {"_target_": "GaussianSmoothd", "keys": "image", "sigma": 0.5}
LOSS = {"_target_": "DiceCELoss", "softmax": True, "to_onehot_y": True}


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A directory of shipped bundles, in which a user has edited the Synapse bundle's training config."""
    for name in ("fif_unet_synapse", "fif_unet_acdc"):
        create_tiny_bundle(name, tmp_path / "checkout", model=False)
    config_path = tmp_path / "checkout/fif_unet_synapse/configs/train.json"
    config = json.loads(config_path.read_text())
    config["loss"] = LOSS
    config["preprocessing"]["transforms"].append(SMOOTHING)
    config_path.write_text(json.dumps(config))
    monkeypatch.setattr(catalog, "BUNDLES_DIR", tmp_path / "checkout")
    return tmp_path / "checkout"


def train_bundle(name):
    dataset_dir = create_synthetic_dataset(name.split("_")[2], "data")
    run_bundle(catalog.find_bundle(name), "training", dataset_dir=dataset_dir, output_dir="run", install=False)
    return load_model("run").metadata


@pytest.mark.usefixtures("checkout")
def test_edited_bundle_records_its_edits():
    components = train_bundle("fif_unet_synapse").components
    assert components["loss"] == {"class": "DiceCELoss", "args": {"softmax": True, "to_onehot_y": True}}
    assert components["preprocessing"][-1] == {"class": "GaussianSmoothd", "args": {"sigma": 0.5}}


@pytest.mark.usefixtures("checkout")
def test_unedited_bundle_is_unaffected_by_edits_of_another():
    assert train_bundle("fif_unet_acdc").components == {}
    assert Segmenter("run").classes[1] == "right ventricle"
