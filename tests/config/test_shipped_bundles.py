"""The shipped bundles against MONAI's checks and tools, and against their configs."""

import os
import shutil
from pathlib import Path

import monai.bundle
import pytest
import torch

from bundles import load_model
from bundles.config.catalog import BUNDLE_NAMES, BUNDLES_DIR
from bundles.config.runner import create_workflow
from bundles.config.template import render_bundle_configs
from bundles.models.factory import get_size_multiple
from bundles.models.store import Model
from tests.utils.phantoms import create_fundus_phantom, save_image
from tests.utils.training_runs import read_json_file

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


@pytest.fixture(params=BUNDLE_NAMES)
def bundle_root(request):
    return BUNDLES_DIR / request.param


def get_inference_files(bundle_root):
    return {
        "meta_file": str(bundle_root / "configs/metadata.json"),
        "config_file": str(bundle_root / "configs/inference.json"),
    }


@pytest.mark.parametrize("workflow_type", ["train", "inference"])
def test_workflow_has_required_properties_without_writing_files(workflow_type, bundle_root):
    config_file = str(bundle_root / f"configs/{workflow_type}.json")
    workflow = monai.bundle.create_workflow(config_file=config_file, workflow_type=workflow_type)
    assert workflow.check_properties() == []
    assert not list(Path().iterdir())


def test_network_has_the_shapes_of_its_metadata(bundle_root):
    monai.bundle.verify_net_in_out("network_def", device="cpu", **get_inference_files(bundle_root))


def test_torchscript_export_equals_the_network(bundle_root):
    weights_file = str(bundle_root / "models/model.pt")
    monai.bundle.ckpt_export("network_def", "model.ts", weights_file, **get_inference_files(bundle_root))
    model = load_model(bundle_root / "models")
    images = torch.randn(1, model.preprocessing.channels, 64, 96, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(torch.jit.load("model.ts").eval()(images), model.network(images), atol=1e-4, rtol=1e-4)


@pytest.mark.skipif("MEDSEG_SCHEMA" not in os.environ, reason="MEDSEG_SCHEMA does not name MONAI's metadata schema")
def test_metadata_conforms_to_the_monai_schema(bundle_root):
    schema_file = shutil.copy(os.environ["MEDSEG_SCHEMA"], ".")
    monai.bundle.verify_metadata(str(bundle_root / "configs/metadata.json"), schema_file)


def test_changelog_lists_the_current_version(bundle_root):
    metadata = read_json_file(bundle_root, "configs/metadata.json")
    assert metadata["version"] in metadata["changelog"]


@pytest.mark.parametrize("workflow_type", ["train", "inference"])
def test_monai_load_returns_the_installed_network(workflow_type, tiny_bundles):
    bundle_dir = tiny_bundles["acdc"].parent
    network = monai.bundle.load("fif_unet_acdc", workflow_type=workflow_type, bundle_dir=bundle_dir, device="cpu")
    torch.testing.assert_close(network.state_dict(), load_model(tiny_bundles["acdc"] / "models").network.state_dict())
    assert not list(Path().iterdir())


def test_stage_overlays_resolve_to_the_shipped_recipe(bundle_root):
    shipped = load_model(bundle_root / "models")
    overlays = sorted(bundle_root.glob("configs/train_stage*.json"))
    if overlays[0].name != "train_stage1.json":
        overlays.insert(0, None)
    parent_dir = None
    for index, overlay in enumerate(overlays):
        parser = create_workflow(bundle_root, "training", overlay, finetune=parent_dir).parser
        metadata = parser.get_parsed_content("experiment").metadata
        parent_dir = Path(f"stage{index}")
        parent = Model(metadata.model_copy(update={"sha256": shipped.metadata.sha256}), shipped.weights)
        parent.save_to_directory(parent_dir)
    assert metadata.recipe == shipped.metadata.recipe
    assert metadata.seed == shipped.metadata.seed
    assert metadata.classes == shipped.metadata.classes


def test_default_preset_has_the_shipped_architecture(bundle_root):
    shipped = load_model(bundle_root / "models").metadata.recipe
    default = create_workflow(bundle_root, "training").parser.get_parsed_content("recipe")
    assert default.network == shipped.network
    assert default.preprocessing == shipped.preprocessing


def test_model_card_names_the_shipped_weights(bundle_root):
    assert load_model(bundle_root / "models").metadata.sha256[:12] in (bundle_root / "docs/README.md").read_text()


def test_shipped_model_is_calibrated(bundle_root):
    assert load_model(bundle_root / "models").metadata.calibration.case_count >= 3


def test_configs_equal_the_template(bundle_root):
    for path, text in render_bundle_configs(bundle_root).items():
        assert path.read_text("utf-8") == text, f"{path} is outdated. Run `make configs`."


def test_weight_files_are_within_the_size_limits():
    byte_counts = [(BUNDLES_DIR / name / "models/model.pt").stat().st_size for name in BUNDLE_NAMES]
    assert max(byte_counts) <= 13e6
    assert sum(byte_counts) <= 42e6


@pytest.mark.parametrize(("diameter", "shape"), [(300, (320, 400)), (1400, (1200, 1500))])
def test_fundus_photograph_takes_one_forward_pass(diameter, shape):
    parser = create_workflow(BUNDLES_DIR / "fm_unet_stare", "inference").parser
    image_path = save_image("fundus.bmp", create_fundus_phantom(diameter, shape)[0])
    image = parser.get_parsed_content("preprocessing")({"image": image_path})["image"]
    network = torch.nn.Conv2d(len(image), 1, 1)
    network.size_multiple = get_size_multiple(parser.get_parsed_content("network_def"))
    batch_sizes = []
    network.register_forward_hook(lambda _module, _inputs, logits: batch_sizes.append(len(logits)))

    parser.get_parsed_content("inferer")(image[None], network)

    assert batch_sizes == [1]
