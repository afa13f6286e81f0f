"""The values that command lines pass to a bundle's config."""

import shlex
from pathlib import Path

import pytest

from tests.utils.phantoms import create_2d_phantom, load_array, save_image
from tests.utils.tiny_bundles import run_cli


@pytest.mark.parametrize(
    ("command_line", "expected_overrides"),
    [
        ("segment fm_unet_busi x", {"tta": False, "previews": True, "output_dir": "segmentations"}),
        ("segment fm_unet_busi x --tta", {"tta": True}),
        ("segment fm_unet_busi x --tta True", {"tta": True}),
        ("segment fm_unet_busi x --tta false --previews=False", {"tta": False, "previews": False}),
        ("segment --tta fm_unet_busi --probabilities x", {"tta": True, "probabilities": True, "dataset_dir": "x"}),
        ("segment fm_unet_busi x -o 2024", {"output_dir": "2024"}),
        ("segment fm_unet_busi x --output-dir=a=b --skip-finished 0", {"output_dir": "a=b", "skip_finished": False}),
        ("segment fm_unet_busi -- --tta", {"dataset_dir": "--tta", "tta": False}),
        ("segment fm_unet_busi x --model_dir \"['a','b']\"", {"model_dir": [Path("a"), Path("b")]}),
        ("train --dataset_dir x fm_unet_busi", {"dataset_dir": "x", "install": None}),
        ("train fm_unet_busi --install x", {"dataset_dir": "x", "install": True}),
        ("train fm_unet_busi x --install auto", {"install": "auto"}),
        ("train fm_unet_busi x --learning_rate 1e-3 --epochs 2", {"learning_rate": 0.001, "epochs": 2}),
        ("train fm_unet_busi x --network_args \"{'csi': False}\"", {"network_args": {"csi": False}}),
        ("train fm_unet_busi x --network_args '{\"csi\": false}'", {"network_args": {"csi": False}}),
        ("train fm_unet_busi x --network_args '{name: UNet}'", {"network_args": {"name": "UNet"}}),
    ],
)
def test_command_line_is_converted_to_overrides(command_line, expected_overrides, monkeypatch):
    overrides = {}
    monkeypatch.setattr("bundles.config.runner.run_bundle", lambda *args, **kwargs: overrides.update(kwargs))

    assert run_cli(*shlex.split(command_line)) == 0

    assert {key: overrides[key] for key in expected_overrides} == expected_overrides


@pytest.mark.parametrize("name", ["1e3", "$1+1", "@model", "%x", "a#b", "[1, 2]"])
def test_directory_name_is_not_evaluated(name, tiny_bundles):
    save_image(f"{name}/x.png", create_2d_phantom()[0])

    assert run_cli("segment", tiny_bundles["busi"], name, "--output_dir", name) == 0

    assert load_array(f"{name}/x_seg.png").any()


def test_measure_passes_paths_to_app(tiny_bundles, monkeypatch):
    calls = []
    monkeypatch.setattr("bundles.apps.measure.measure_masks", lambda *args: calls.append(args))

    assert run_cli("measure", tiny_bundles["acdc"], "images", "masks", "-o", "out", "--orientation", "LPS") == 0

    assert calls == [(tiny_bundles["acdc"], Path("images"), Path("masks"), Path("out"), "LPS")]
