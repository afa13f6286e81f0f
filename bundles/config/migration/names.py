"""The names of config version 2 and model format 1, and their current equivalents."""

import re
from collections.abc import Mapping
from typing import Any

from bundles.utils.errors import UserError

RECIPE_KEYS = {
    "one_logit": "sigmoid_output",
    "patch": "patch_size",
    "foreground": "foreground_sample_prob",
    "focus": "roi_sample_prob",
    "skip_empty": "skip_empty_labels",
    "encoder_rate": "encoder_lr_scale",
    "warmup": "warmup_fraction",
    "averaged": "weight_averaging_fraction",
    "min_component": "min_component_ratio",
    "second_look": "coarse_to_fine",
    "half_weights": "save_fp16",
}
PREPROCESSING_KEYS = {"field": "fundus_diameter", "tile": "tile_size", "local_contrast": "illumination_correction"}
AUGMENTATION_KEYS = {
    "flip": "flip_and_rotate90",
    "mirror": "horizontal_flip",
    "rotation": "rotate_degrees",
    "rolling": "large_rotation_prob",
    "transunet": "transunet_policy",
    "zoom": "zoom_range",
    "stretch": "anisotropic_scale",
    "shift": "translate_fraction",
    "elastic": "elastic_magnitude",
    "fading": "contrast_washout_prob",
    "filling": "organ_intensity_shift_prob",
    "pasting": "cutmix_prob",
    "colour": "color_jitter",
    "blur": "blur_prob",
    "noise": "noise_std",
    "occlusion": "edge_cutout_prob",
}
CALIBRATION_KEYS = {
    "features": "feature_pca",
    "found": "dice_coefficients",
    "absent": "absence_coefficients",
    "usual_distance": "median_ood_distance",
    "usual_confidence": "median_confidence",
    "may_be_empty": "allow_empty_mask",
    "only_fundus": "fundus_only",
    "cases": "case_count",
}

# Each former export of `bundles`, and the exports that replace it.
EXPORTS: dict[str, tuple[str, ...]] = {
    "LoadSlicesd": ("LoadMedicalImaged",),
    "LoadCased": ("LoadMedicalImaged", "LoadLabeld"),
    "LoadScand": ("LoadMedicalImaged",),
    "CropToContentd": ("CropToBodyd", "CropToFundusd", "CropToImageRegiond"),
    "GreyLevelsd": ("QuantizeIntensityd",),
    "EvenLightd": ("CorrectIlluminationd",),
    "Neighboursd": ("StackAdjacentSlicesd",),
    "DropSmallPiecesd": ("RemoveSmallComponentsd",),
    "KeepAbdomend": ("RestrictToAbdomend",),
    "PrepareForLabeld": ("FormatForMonaiLabeld",),
    "FindFilesd": ("ResolveCased",),
    "SliceLabeld": ("ResampleLabeld",),
    "ValidationDice": ("SiteAveragedDice",),
    "SegmentationJob": ("SegmentationSaver",),
    "Evaluation": ("EvaluationSaver",),
    "Experiment": ("resolve_run_config",),
    "RunState": ("ProgressHandler",),
    "Batches": ("PatchDataLoader",),
    "CachedCases": ("CompressedCacheDataset",),
    "CaseLoader": ("CaseDataLoader",),
    "SliceSegmenter": ("BatchedSliceInferer",),
    "MixedPrecision": ("AutocastInferer",),
    "MainLogits": ("PrimaryOutputHandler",),
    "Schedule": ("WarmupCosineScheduleHandler",),
    "AverageWeights": ("WeightAveragingHandler",),
    "Calibrate": ("ConfidenceCalibrationHandler",),
    "KeepBest": ("FinalValidationHandler", "BestModelSaver", "ModelInstaller"),
    "Progress": ("TrainingStatsHandler",),
    "Checkpoints": ("ResumeCheckpointHandler",),
    "bundle_root": ("get_workflow_context",),
    "default_device": ("get_default_device",),
    "cases_at_once": ("get_case_batch_size",),
    "loads_checkpoint": ("has_checkpoint_loader",),
    "fitting_model": ("load_compatible_model",),
    "fitted_loss": ("adapt_loss",),
    "data_parallel": ("wrap_distributed",),
    "find_split": ("load_split",),
    "run_training": ("connect_monai_handlers",),
}
# The renamed arguments of the built-in components, by their former class.
ARGUMENTS = {
    "DropSmallPiecesd": {"share": "min_size_ratio"},
    "LoadLabeld": {"codes": "label_codes"},
    "CachedCases": {"skip_empty": "skip_empty_labels"},
    "CaseLoader": {"progress": "show_progress", "keep": "select"},
    "AverageWeights": {"share": "fraction"},
    "Checkpoints": {"seconds": "interval_seconds"},
}
_EXPRESSIONS = {
    "bundles.loads_checkpoint()": "bundles.has_checkpoint_loader(@context)",
    "bundles.bundle_root()": "@context.bundle_root",
    "bundles.initialize()": "bundles.initialize(@context)",
    "bundles.initialize(several_processes=True)": "bundles.initialize(@context, require_distributed=True)",
    "bundles.run_training(@train#trainer, @run_state, @train#handlers + @validate#handlers)": "@train#trainer.run()",
    "@settings.in_levels(@settings.mean)": "@settings.channel_means",
    "@settings.in_levels(@settings.std)": "@settings.channel_stds",
    "@settings.pictures": "@settings.is_2d",
    "preprocessing.pictures": "preprocessing.is_2d",
    "@model.loaded_into": "@model.load_weights_into",
    "@cases.select": "@cases.select_cases",
    "@model.record": "@model.metadata",
    "@experiment.recipe": "@recipe",
    "@experiment.classes": "@classes",
    "@experiment.seed": "@experiment.metadata.seed",
    "@job.items()": "@saver.list_inputs()",
    "@job.unless_done": "@saver.filter_pending_case",
    "@job": "@saver",
}
_ATTRIBUTES = {
    "@recipe.": RECIPE_KEYS,
    "@settings.": PREPROCESSING_KEYS,
    "@recipe.preprocessing.": PREPROCESSING_KEYS,
    "@recipe.augmentation.": AUGMENTATION_KEYS,
    "bundles.": {old: new[0] for old, new in EXPORTS.items() if len(new) == 1},
}


class OutdatedConfigError(UserError):
    """A config uses the interface of an earlier release.

    Args:
        export_name: the former export of `bundles` that the config names, if it is known.
    """

    def __init__(self, export_name: str = "") -> None:
        message = (
            "This config is from a release before 0.4.0. Convert its bundle with `medseg upgrade BUNDLE_DIRECTORY`."
        )
        if export_name:
            message += f" In an overlay, replace bundles.{export_name} with {' or '.join(EXPORTS[export_name])}."
        super().__init__(message)


def rename_keys(values: Any, renames: Mapping[str, str]) -> Any:
    """Return the mapping `values` with current key names. Anything else is returned unchanged.

    If both names of a key are present, the former name's value is kept, since it can only be an override.
    """
    if not isinstance(values, Mapping):
        return values
    renamed = {renames.get(key, key): value for key, value in values.items()}
    return renamed | {renames[key]: value for key, value in values.items() if key in renames}


def upgrade_recipe(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Return a recipe or a preset of any release with the current key names and values."""
    upgraded: dict[str, Any] = rename_keys(recipe, RECIPE_KEYS)
    # Before version 0.3.0, the loss determined the number of output channels.
    upgraded.setdefault("sigmoid_output", str(upgraded.get("loss")).startswith("bce_dice"))
    for section, renames in (("preprocessing", PREPROCESSING_KEYS), ("augmentation", AUGMENTATION_KEYS)):
        if section in upgraded:
            upgraded[section] = rename_keys(upgraded[section], renames)
    for key in ("loss", "optimizer"):
        if upgraded.get(key) == "own":
            upgraded[key] = "custom"
    if upgraded.get("network") == {"name": "own"}:
        upgraded["network"] = {"name": "custom"}
    return upgraded


def upgrade_references(value: Any) -> Any:
    """Return a config value in which all references, expressions and targets use the current names."""
    if isinstance(value, dict):
        return {key: upgrade_references(member) for key, member in value.items()}
    if isinstance(value, list):
        return [upgrade_references(member) for member in value]
    if not isinstance(value, str) or not value.startswith(("$", "@", "bundles.")):
        return value
    for old, new in _EXPRESSIONS.items():
        value = re.sub(rf"{re.escape(old)}(?!\w)", new, value)
    for prefix, renames in _ATTRIBUTES.items():
        for old, new in renames.items():
            value = re.sub(rf"(?<![\w.]){re.escape(prefix + old)}\b", prefix + new, value)
    return value
