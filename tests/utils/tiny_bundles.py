"""Small bundles for tests, and functions that run them."""

import json
import subprocess
import sys

import torch
from ignite.engine import Events
from monai.bundle import ConfigParser
from monai.engines import IterationEvents
from monai.transforms import Compose, NormalizeIntensityd

import bundles
from bundles.cli import main
from bundles.config.catalog import BUNDLES_DIR, copy_bundle, read_class_names
from bundles.config.template import infer_modality, render_config
from bundles.models.factory import build_network
from bundles.models.metadata import ModelMetadata
from bundles.models.recipe import Recipe
from bundles.models.store import Model
from bundles.transforms.restore import convert_tensor_to_mask
from bundles.utils.errors import unwrap_config_errors

PREPROCESSING = {
    "synapse": {"modality": "ct", "window": [-125, 275], "spacing": 2.0, "tile_size": 32},
    "acdc": {"modality": "mri", "spacing": 2.0, "tile_size": 64},
    "busi": {"modality": "picture", "size": 64},
    "isic": {"modality": "picture", "size": 64},
    "stare": {"modality": "picture", "fundus_diameter": 80, "tile_size": 32},
}
CONFIG_NAMES = {"training": ["train"], "evaluation": ["train", "evaluate"], "inference": ["inference"]}


def create_tiny_bundle(name, directory, model=True):
    """Copy the bundle `name` into `directory` with a `compact` preset that trains in seconds, and return its root.

    With `model`, the bundle gets the weights of `build_brightness_network`.
    """
    bundle_root = copy_bundle(BUNDLES_DIR / name, directory / name, weights=False)
    config_path = bundle_root / "configs/train.json"
    config = json.loads(config_path.read_text())
    preprocessing = PREPROCESSING[config["layout"]]
    preset = config["presets"]["compact"]
    preset |= {
        "network": {"name": "UNet", "features": [4, 4]},
        "preprocessing": preprocessing,
        "patch_size": None if "size" in preprocessing else 32,
        "samples_per_slice": 1,
        "batch_size": 4,
        "epochs": 2,
        "val_interval": 1,
        "weight_averaging_fraction": 0,
        "coarse_to_fine": False,
        "max_slice_step_mm": None,
        "min_component_ratio": 0,
    }
    if config["duplicates"]:
        config["duplicates"] = 0.999
    config_path.write_text(json.dumps(config))

    metadata_path = bundle_root / "configs/metadata.json"
    version = {"version": "0.1.0", "changelog": {"0.1.0": "A toy"}}
    metadata_path.write_text(json.dumps(json.loads(metadata_path.read_text()) | version))
    (bundle_root / "docs/README.md").write_text("A toy.")
    if model:
        classes = read_class_names(bundle_root)
        metadata = ModelMetadata(classes=classes, preset="compact", recipe=Recipe(**preset), seed=0)
        Model.from_network(build_brightness_network(metadata), metadata).save_to_directory(bundle_root / "models")
    return bundle_root


@torch.no_grad()
def build_brightness_network(metadata):
    """Return a network that predicts class k where the first channel is nearest to k / (class_count - 1)."""
    network = build_network(metadata.recipe, len(metadata.classes))
    for module in network.modules():
        if isinstance(module, torch.nn.Conv2d):
            center = module.kernel_size[0] // 2
            module.weight.zero_()
            module.bias.zero_()
            module.weight[0, 0, center, center] = 1
    head = network.decoder.head.conv
    if head.out_channels == 1:
        head.bias[0] = -0.5
    else:
        class_intensities = torch.linspace(0, 1, len(metadata.classes))
        head.weight[:, 0, 0, 0] = 2 * class_intensities
        head.bias[:] = -(class_intensities**2)
    return network


class StepRecorder:
    """A custom handler that saves the output and the learning rates of each training step to `path`."""

    def __init__(self, path):
        self.path = path
        self.steps = []

    def attach(self, trainer):
        trainer.add_event_handler(IterationEvents.LOSS_COMPLETED, self.record_step)
        trainer.add_event_handler(Events.COMPLETED, lambda: torch.save(self.steps, self.path))

    def record_step(self, trainer):
        step = {str(key): value.detach() for key, value in trainer.state.output.items()}
        step["learning_rates"] = [group["lr"] for group in trainer.optimizer.param_groups]
        self.steps.append(step)


def build_image_transform(settings):
    """Return the preprocessing of `settings`, up to slices with intensities in [0, 1]."""
    config = render_config("inference.json", infer_modality(settings.model_dump()))
    skipped_targets = ("bundles.CorrectIlluminationd", "bundles.StackAdjacentSlicesd", "bundles.NormalizeChannelsd")
    steps = [step for step in config["preprocessing"]["transforms"] if step["_target_"] not in skipped_targets]
    transforms = ConfigParser({"settings": settings, "steps": steps}).get_parsed_content("steps")
    return Compose([*transforms, NormalizeIntensityd("image", 0, 255)])


def build_case_transform(settings, classes):
    """Return the transform that training applies to a case."""
    steps = [
        bundles.ResolveCased(settings.is_2d, classes),
        build_image_transform(settings),
        bundles.LoadLabeld(settings.modality, classes),
        bundles.ResampleLabeld(),
    ]
    return unwrap_config_errors()(Compose(steps))


def get_original_label(item):
    """Return the label map on the grid of the image file, from an item of `build_case_transform`."""
    return convert_tensor_to_mask(item.get("original_label", item["label"]))


def run_cli(*arguments):
    """Run `medseg` in this process, and return its exit status."""
    return main([str(argument) for argument in arguments])


def list_config_files(bundle_root, run_id, configs=None, overlays=()):
    """Return the paths of the config files of `run_id`, or of those named in `configs`, followed by `overlays`."""
    paths = [bundle_root / "configs" / f"{name}.json" for name in configs or CONFIG_NAMES[run_id]]
    return [str(path) for path in (*paths, *overlays)]


def build_bundle_command(bundle_root, run_id, *options, configs=None, overlays=()):
    """Return the arguments of Python for `monai.bundle run`. An empty `run_id` selects MONAI's default."""
    config_files = list_config_files(bundle_root, run_id, configs, overlays)
    run_ids = [run_id] if run_id else []
    return ["-m", "monai.bundle", "run", *run_ids, "--config_file", str(config_files), *map(str, options)]


def run_python(*arguments, check=True, **options):
    """Run Python in a subprocess, and return the `CompletedProcess`. With `check`, assert exit status 0."""
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    if check:
        assert result.returncode == 0, result.stderr[-3000:]
    return result


def load_weights(path):
    """Return the network's state dict from a model file or a checkpoint."""
    state = torch.load(path, weights_only=True)
    return state.get("network", state)


def have_equal_weights(first_path, second_path):
    """Return whether two model files or checkpoints hold identical weights."""
    first = load_weights(first_path)
    second = load_weights(second_path)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)
