"""Overrides of a model's settings and of a preset."""

import monai.bundle
import pytest

from bundles import UserError
from bundles.config.migration.names import RECIPE_KEYS
from bundles.config.runner import create_workflow
from bundles.utils.errors import unwrap_config_errors
from tests.utils.phantoms import create_mri_phantom, save_image


def resolve_key(bundle_root, run_id, key, overrides):
    workflow = create_workflow(bundle_root, run_id, **overrides)
    with unwrap_config_errors():
        workflow.initialize()
        return workflow.parser.get_parsed_content(key)


@pytest.mark.parametrize(("overrides", "expected"), [({}, (36, 44)), ({"settings#spacing": 1.0}, (72, 88))])
def test_spacing_override_changes_the_resampled_size(overrides, expected, tiny_bundles):
    preprocessing = resolve_key(tiny_bundles["acdc"], "inference", "preprocessing", overrides)
    assert preprocessing({"image": save_image("x.nii", create_mri_phantom()[0])})["image"].shape[1:3] == expected


def test_top_level_spacing_option_is_rejected_with_the_correct_key(tiny_bundles):
    with pytest.raises(UserError, match="settings#spacing"), unwrap_config_errors():
        monai.bundle.run(config_file=str(tiny_bundles["acdc"] / "configs/inference.json"), spacing=1.0)


def test_override_that_changes_the_input_channels_is_rejected(tiny_bundles):
    with pytest.raises(UserError, match="change channels to 3"):
        resolve_key(tiny_bundles["acdc"], "inference", "settings", {"settings#context_mm": 5})


@pytest.mark.parametrize("prefix", ["presets#compact#", "experiment#changes#"])
@pytest.mark.parametrize(
    ("former_key", "value"), [("patch", 48), ("averaged", 0.4), ("encoder_rate", 0.5), ("second_look", True)]
)
def test_former_recipe_key_overrides_the_current_one(prefix, former_key, value, tiny_bundles):
    recipe = resolve_key(tiny_bundles["acdc"], "training", "recipe", {prefix + former_key: value})
    assert getattr(recipe, RECIPE_KEYS[former_key]) == value


def test_former_preprocessing_key_overrides_the_current_one(tiny_bundles):
    settings = resolve_key(tiny_bundles["acdc"], "training", "settings", {"presets#compact#preprocessing#tile": 96})
    assert settings.tile_size == 96
