"""Which model a bundle holds after a training run."""

import shlex

import pytest
import torch
from monai.engines import IterationEvents

from bundles import load_model
from bundles.config.runner import run_bundle
from bundles.models.store import Model
from tests.utils.phantoms import create_2d_phantom, create_synthetic_dataset, save_image
from tests.utils.tiny_bundles import create_tiny_bundle, run_cli
from tests.utils.training_runs import prepend_handler, write_overlay


class FixedWeightsHandler:
    """Loads `state_dict` after each optimizer step, so that the trained model has known masks."""

    def __init__(self, state_dict):
        self.state_dict = state_dict

    def attach(self, trainer):
        trainer.add_event_handler(IterationEvents.MODEL_COMPLETED, self.load_weights)

    def load_weights(self, trainer):
        trainer.network.load_state_dict(self.state_dict)


@pytest.fixture
def bundle_root(tmp_path):
    """A bundle whose path has a space, which a printed command must quote."""
    return create_tiny_bundle("fm_unet_isic", tmp_path / "my bundles")


def parse_install_command(text):
    """Return the arguments of the last `medseg install` command in `text`."""
    return shlex.split(text[text.rindex("medseg install") :].splitlines()[0])[1:]


def raise_model_threshold(bundle_root, offset, metadata=None):
    """Raise the intensity threshold of the bundle's model from 0.5 by `offset`, and return the modified model."""
    model = load_model(bundle_root / "models")
    with torch.no_grad():
        model.network.decoder.head.conv.bias -= offset
    modified = Model.from_network(model.network, metadata or model.metadata)
    modified.save_to_directory(bundle_root / "models")
    return modified


def write_case(seed, group, is_dim=False):
    """Write a phantom, and return its datalist entry. Its lesion has intensity 0.86, or 0.63 with `is_dim`."""
    image, label = create_2d_phantom(seed)
    if is_dim:
        image[label > 0] -= 60
    image_path = save_image(f"images/{seed}.png", image)
    label_path = save_image(f"labels/{seed}.png", label)
    return {"image": str(image_path), "label": str(label_path), "group": group}


def train_against_weaker_model(bundle_root, validation_cases):
    """Train a model that finds every lesion, while the bundle's misses the dim ones. Return the bundle's old model."""
    handler = FixedWeightsHandler(load_model(bundle_root / "models").get_state_dict())
    baseline = raise_model_threshold(bundle_root, 0.25)
    datalist = {"training": [write_case(100, "training")], "validation": validation_cases}
    dataset = write_overlay(datalist, "cases.json")
    options = prepend_handler(bundle_root, handler)
    run_bundle(bundle_root, "training", dataset_dir=dataset, output_dir="run", epochs=1, **options)
    return baseline


def test_model_that_is_better_on_every_patient_is_installed(bundle_root):
    train_against_weaker_model(bundle_root, [write_case(seed, f"patient{seed}", is_dim=True) for seed in range(4)])
    assert load_model(bundle_root / "models") == load_model("run")


def test_model_that_is_better_on_one_of_four_patients_is_not_installed(bundle_root, capsys):
    cases = [write_case(seed, f"patient{seed}", is_dim=seed == 0) for seed in range(4)]
    baseline = train_against_weaker_model(bundle_root, cases)
    assert load_model(bundle_root / "models") == baseline
    # The differences 1, 0, 0, 0 have a standard error of 0.25, and the t quantile for 3 degrees of freedom is 3.1824.
    assert "+0.2500 (95% interval -0.5456 to +1.0456)" in capsys.readouterr().err


def test_model_that_is_better_on_the_only_patient_is_not_installed(bundle_root, capsys):
    baseline = train_against_weaker_model(bundle_root, [write_case(seed, "patient", is_dim=True) for seed in range(4)])
    assert load_model(bundle_root / "models") == baseline
    assert "+1.0000 (no interval" in capsys.readouterr().err


def test_trained_model_replaces_one_that_predicts_nothing(bundle_root):
    raise_model_threshold(bundle_root, 10)
    dataset_dir = create_synthetic_dataset("isic", "data", range(1, 21))
    assert run_cli("train", bundle_root, dataset_dir, "-o", "run", "--epochs", 10, "--learning_rate", 0.02) == 0
    assert load_model(bundle_root / "models") == load_model("run")


def test_model_is_kept_if_it_was_trained_on_every_validation_case(bundle_root, capsys):
    cases = [write_case(seed, f"patient{seed}") for seed in range(4)]
    dataset = write_overlay({"training": cases, "validation": []}, "all_cases.json")
    run_bundle(bundle_root, "training", dataset_dir=dataset, output_dir="all", epochs=1, install=False)
    handler = FixedWeightsHandler(load_model(bundle_root / "models").get_state_dict())
    baseline = raise_model_threshold(bundle_root, 10, load_model("all").metadata)
    dataset = write_overlay({"training": cases[:1], "validation": cases[1:]}, "cases.json")

    run_bundle(bundle_root, "training", dataset_dir=dataset, output_dir="run", **prepend_handler(bundle_root, handler))

    assert load_model("run").metadata.validation["dice"] == 1
    assert load_model(bundle_root / "models") == baseline
    assert "no validation case that neither" in capsys.readouterr().err


def test_worse_model_is_not_installed(bundle_root, capsys):
    baseline = load_model(bundle_root / "models")
    assert run_cli("train", bundle_root, create_synthetic_dataset("isic", "data"), "--output_dir", "run") == 0
    assert load_model(bundle_root / "models") == baseline
    dice = load_model("run").metadata.validation["dice"]
    assert f"the new model has Dice {dice:.4f} and the bundle's 1.0000" in capsys.readouterr().err


def test_printed_commands_install_either_model(bundle_root, capsys):
    baseline = load_model(bundle_root / "models")
    assert run_cli("train", bundle_root, create_synthetic_dataset("isic", "data"), "--output_dir", "run") == 0
    assert run_cli(*parse_install_command(capsys.readouterr().err)) == 0
    assert load_model(bundle_root / "models") == load_model("run")
    assert run_cli(*parse_install_command(capsys.readouterr().out)) == 0
    assert load_model(bundle_root / "models") == baseline


def test_install_command_rejects_a_model_of_other_classes(bundle_root, tiny_bundles, capsys):
    assert run_cli("install", bundle_root, tiny_bundles["acdc"] / "models") == 1
    assert "is a bundle for lesion, but the model is for right ventricle" in capsys.readouterr().err
