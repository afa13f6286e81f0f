"""Creating a bundle for a new task from an existing bundle."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bundles.apps.dataset_analysis import DatasetStatistics, analyze_dataset
from bundles.config.catalog import copy_bundle, read_bundle_metadata
from bundles.config.template import format_config
from bundles.data.case_discovery import find_cases
from bundles.io.label_values import derive_label_values
from bundles.models.factory import build_network
from bundles.models.recipe import Recipe
from bundles.models.store import Model, load_model
from bundles.utils.errors import InputError
from bundles.utils.files import exists, read_json, write_json, write_text

_MAX_SLICE_PIXELS = 384  # along the longer edge of a median slice; larger slices get a coarser spacing
_MIN_WINDOW_HU = 200  # a narrower window would clip the surrounding tissue
_MIRRORING_AUGMENTATIONS = ("flip_and_rotate90", "horizontal_flip", "transunet_policy")
_CONTRAST_AUGMENTATIONS = ("contrast_washout_prob", "organ_intensity_shift_prob")


def create_bundle(
    bundle_root: Path,
    source_root: Path,
    dataset_dir: Path,
    use_weights: bool = False,
    class_names: Sequence[str] | None = None,
) -> DatasetStatistics:
    """Create a bundle whose classes and presets fit a dataset.

    Args:
        bundle_root: the directory to create.
        source_root: the directory of the bundle to start from.
        dataset_dir: the labeled data.
        use_weights: whether training starts from the weights of `source_root`, with a new head.
        class_names: the names of the foreground classes, instead of those derived from the dataset.

    Returns:
        The statistics of the dataset.

    Raises:
        UserError: if `bundle_root` exists or has an invalid name, or the dataset cannot be used.
    """
    if not re.fullmatch(r"\w[\w.-]*", bundle_root.name) or "_v" in bundle_root.name:
        raise InputError(
            bundle_root,
            "is not a valid bundle name. Use letters, digits, _ and -, but not '_v', MONAI's version separator.",
        )
    if exists(bundle_root):
        raise InputError(bundle_root, "exists already. Choose another name.")
    config = read_json(source_root / "configs" / "train.json")
    parent = load_model(source_root / "models") if use_weights else None
    settings = Recipe.parse_values(config["presets"]["compact"], source_root).preprocessing
    statistics = analyze_dataset(find_cases(dataset_dir, settings.is_2d), dataset_dir, settings, class_names)

    config["layout"] = None
    config["finetune"] = "$bundles.has_checkpoint_loader(@context)"
    config["label_codes"] = dict(statistics.label_keys)  # so that any subset of the data is read with the same classes
    for preset in config["presets"].values():
        _adapt_to_classes(preset, statistics)
        _adapt_to_images(preset, statistics)
    initial_model = _create_initial_model(parent, config["presets"], statistics.classes) if parent else None

    copy_bundle(source_root, bundle_root, weights=False)
    if initial_model:
        initial_model.save_to_directory(bundle_root / "start")
        config["finetune"] += " or str(@bundle_root) + '/start'"
    config_dir = bundle_root / "configs"
    write_text(config_dir / "train.json", format_config(config))
    for stage_path in config_dir.glob("train_stage*.json"):  # these trained the source bundle's model
        stage_path.unlink()
    metadata = _create_metadata(bundle_root.name, source_root, statistics, config["presets"]["compact"])
    write_json(config_dir / "metadata.json", metadata)
    _write_docs(bundle_root, source_root, _format_class_list(statistics, settings.is_2d), use_weights)
    return statistics


def _adapt_to_classes(preset: dict[str, Any], statistics: DatasetStatistics) -> None:
    """Remove the source task's assumptions about its structures from `preset`, in place."""
    preset["min_component_ratio"] = 0  # a structure may have several connected components
    preset["skip_empty_labels"] = False
    preset.pop("max_slice_step_mm", None)  # a structure may be thin
    preset.pop("max_stable_step_mm", None)
    preset.pop("coarse_to_fine", None)  # a structure may fill the image
    if len(statistics.classes) > 2 and preset["sigmoid_output"]:
        preset |= {"loss": "mutation", "sigmoid_output": False}
        preset["network"].pop("presence", None)
        preset.pop("pos_weight", None)
    disabled_augmentations: list[str] = []
    if statistics.has_laterality:
        disabled_augmentations += _MIRRORING_AUGMENTATIONS
    if "window" in preset["preprocessing"]:  # a structure may differ from others only in intensity
        disabled_augmentations += _CONTRAST_AUGMENTATIONS
    for name in disabled_augmentations:
        preset.setdefault("augmentation", {}).pop(name, None)


def _adapt_to_images(preset: dict[str, Any], statistics: DatasetStatistics) -> None:
    """Fit the channels, window, spacing and patch size of `preset` to the dataset, in place."""
    settings = preset["preprocessing"]
    settings.pop("image_channels", None)
    settings.pop("sequences", None)
    if len(statistics.channel_names) > 1:
        settings.pop("context_mm", None)
        settings["image_channels"] = len(statistics.channel_names)
        if statistics.sequences:
            settings["sequences"] = list(statistics.sequences)
    if "window" in settings:
        low, high = statistics.intensity_range
        margin = max(0.1 * (high - low), (_MIN_WINDOW_HU - (high - low)) / 2)
        settings["window"] = [round(low - margin), round(high + margin)]
    if "spacing" in settings:
        settings["spacing"] = _round_spacing(max(statistics.pixel_mm, statistics.extent_mm / _MAX_SLICE_PIXELS))
        slice_size = max(32 * round(statistics.extent_mm / settings["spacing"] / 32 + 0.49), 64)
        settings["tile_size"] = min(settings["tile_size"], slice_size)
        preset["patch_size"] = min(preset["patch_size"], slice_size)
    if "context_mm" in settings:
        settings["context_mm"] = _round_spacing(max(statistics.slice_mm, 2 * settings["spacing"]))


def _round_spacing(spacing_mm: float) -> float:
    """Round to three significant digits."""
    return float(f"{spacing_mm:.3g}")


def _create_initial_model(parent: Model, presets: Mapping[str, Any], classes: tuple[str, ...]) -> Model:
    """Return the weights of `parent` with the new recipe, which fine-tuning inherits if the classes are the same.

    Layers whose shape depends on a changed number of channels are initialized randomly.
    """
    parent_recipe = parent.metadata.recipe
    values = presets.get(parent.metadata.preset, presets["compact"]) | {"network": parent_recipe.network}
    if parent.metadata.classes != classes:  # the parent's head must still load, although it is not used
        values |= {"loss": parent_recipe.loss, "sigmoid_output": parent_recipe.sigmoid_output}
    recipe = Recipe.parse_values(values, "The new recipe")
    metadata = parent.metadata.model_copy(update={"recipe": recipe, "validation": None})
    if recipe.preprocessing.channels == parent.preprocessing.channels:
        return Model(metadata, parent.weights)
    network = build_network(recipe, len(metadata.classes))
    state = network.state_dict()
    compatible_state = {
        name: value
        for name, value in parent.get_state_dict().items()
        if name in state and state[name].shape == value.shape
    }
    network.load_state_dict(state | compatible_state)
    return Model.from_network(network, metadata)


def _create_metadata(
    name: str, source_root: Path, statistics: DatasetStatistics, preset: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the content of the new bundle's `metadata.json`."""
    metadata = read_bundle_metadata(source_root)
    task = _escape_config_syntax(f"Segmentation of {', '.join(statistics.classes[1:])}")
    metadata |= {
        "name": name,
        "task": task,
        "description": f"{task}.",
        "references": metadata["references"][:1],
        "version": "0.1.0",
        "changelog": {"0.1.0": f"Made from {source_root.name}"},
        "authors": "",
        "copyright": "",
        "data_source": "",
    }
    image_format = metadata["network_data_format"]["inputs"]["image"]
    if "context_mm" not in preset["preprocessing"] and preset["preprocessing"]["modality"] != "picture":
        image_format["num_channels"] = len(statistics.channel_names)
        image_format["channel_def"] = _create_channel_def(statistics.channel_names)
    output_format = metadata["network_data_format"]["outputs"]["pred"]
    output_format["channel_def"] = _create_channel_def(statistics.classes)
    if len(statistics.classes) > 2 or output_format["num_channels"] > 1:
        output_format["num_channels"] = len(statistics.classes)
        output_format["format"] = "labels"
    return metadata


def _create_channel_def(names: Sequence[str]) -> dict[str, str]:
    """Return a `channel_def` of MONAI's metadata schema."""
    return {str(index): _escape_config_syntax(name) for index, name in enumerate(names)}


def _escape_config_syntax(text: str) -> str:
    """Insert spaces so that MONAI does not parse `%fat` as a macro, `$fat` as code or `@fat` as a reference."""
    return re.sub(r"^(?=[%$@])|(?<=[%@])(?=#|::)", " ", text)


def _format_class_list(statistics: DatasetStatistics, is_2d: bool) -> str:
    """Return a Markdown list of each class's value in the masks, and its name."""
    class_count = len(statistics.classes)
    mask_values = derive_label_values(statistics.label_keys, class_count) or range(class_count)
    if is_2d and class_count == 2:
        mask_values = (0, 255)
    return "".join(f"- {value}: {name}\n" for value, name in zip(mask_values, statistics.classes, strict=True))


def _write_docs(bundle_root: Path, source_root: Path, class_list: str, use_weights: bool) -> None:
    """Write the templates of the model card and the data license."""
    origin = f"made with `medseg new` from {source_root.name}"
    data_license = "State the terms of the training data here.\n"
    if use_weights:
        origin += ", whose weights it starts from"
        source_license = (source_root / "docs" / "data_license.txt").read_text("utf-8")
        data_license += f"\nThe starting weights:\n\n{source_license}"
    write_text(
        bundle_root / "docs" / "README.md",
        f"# {bundle_root.name}\n\nA segmentation bundle, {origin}. For research only.\n\n## Classes\n\n{class_list}\n"
        "Describe the data, its terms and the scores before sharing it.\n",
    )
    write_text(bundle_root / "docs" / "data_license.txt", data_license)
