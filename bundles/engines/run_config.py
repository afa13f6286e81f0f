"""Resolving the configuration of a training run: from a preset, a model to fine-tune, or a run to resume."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bundles.config import catalog
from bundles.config.context import WorkflowContext
from bundles.config.migration.names import RECIPE_KEYS, rename_keys, upgrade_recipe
from bundles.config.provenance import (
    REQUIRED_COMPONENTS,
    Components,
    check_components_match,
    describe_custom_components,
)
from bundles.config.workflow import has_checkpoint_loader
from bundles.data.distillation import merge_teacher_fingerprints
from bundles.data.splits import StoredSplit
from bundles.engines.run_directory import CONFIG_FILE, RUN_FILE, SPLIT_FILE
from bundles.io.label_values import derive_label_values
from bundles.models.compatibility import check_config_modality
from bundles.models.ensemble import ModelDirectories, load_models
from bundles.models.metadata import ModelMetadata
from bundles.models.recipe import CUSTOM, Recipe
from bundles.models.store import Model, load_model
from bundles.utils.errors import (
    FLAG_VALUES,
    InputError,
    UserError,
    create_unknown_name_error,
    parse_flag,
    wrap_read_errors,
)
from bundles.utils.files import exists, read_json

FINETUNE_LR_SCALE = 0.1
FINETUNE_WARMUP_FRACTION = 0.1

_LENGTH_KEYS = ("epochs", "minutes")
_UNLIMITED_EPOCHS = 10**6
# A resumed run needs the same custom components under these keys, which determine its weights.
_RESUME_COMPONENTS = (
    *REQUIRED_COMPONENTS,
    *("loss", "optimizer", "train#inferer", "train#random_transforms", "validate#key_metric"),
)


@dataclass(frozen=True)
class RunOptions:
    """The options that `run.json` stores beside the metadata, so that a run can be resumed.

    Attributes:
        dataset: the training data, with absolute paths.
        pretrained: whether the encoder starts from ImageNet weights, or the file that holds them.
        finetune: the directory of the model to start from, or False.
        teacher: the directory or directories of the teacher, if there is one.
        install: True, False, or "auto" to install the model only if it is better than the bundle's.
        orientation: the axis codes of volumes whose header has none.
    """

    dataset: Any
    pretrained: bool | str
    finetune: bool | str
    teacher: Any = None
    install: bool | str = "auto"
    orientation: str | None = None


@dataclass(frozen=True)
class RunConfig:
    """Everything that determines a training run.

    Attributes:
        metadata: the metadata of the model that will be trained, without its results.
        options: the other options that the run stores.
        dataset: the argument for `load_split`. For a resumed run, it includes the stored split.
        teacher_model: the model to distill, if any.
    """

    metadata: ModelMetadata
    options: RunOptions
    dataset: Any
    teacher_model: Model | None

    @property
    def max_epochs(self) -> int:
        """The trainer's number of epochs. It is never reached if only a time budget is given."""
        return self.metadata.recipe.epochs or _UNLIMITED_EPOCHS


def resolve_run_config(
    context: WorkflowContext,
    bundle_root: str | Path,
    presets: Mapping[str, Any],
    preset: str | None = None,
    changes: Mapping[str, Any] | None = None,
    network_args: Mapping[str, Any] | None = None,
    seed: int | None = None,
    pretrained: bool | str = True,
    finetune: bool | str = False,
    dataset: Any = None,
    label_codes: Mapping[str, int] | None = None,
    orientation: str | None = None,
    resume: str | Path | None = None,
    teacher: ModelDirectories | None = None,
    install: bool | str | None = None,
) -> RunConfig:
    """Return the configuration of a run. This writes and downloads nothing, since `monai.bundle.load` calls it too.

    Args:
        context: the config's `@context`.
        bundle_root: the bundle's directory.
        presets: the bundle's recipes, by name.
        preset: the name of the preset. The default is "compact", or that of the model to fine-tune.
        changes: values that replace the recipe's, unless they are None.
        network_args: arguments that are merged into the recipe's network, or that replace it if they have a "name".
        seed: the seed of the weights and the samples. The default is 0.
        pretrained: True, False, or a file with the encoder's ImageNet weights.
        finetune: True to start from the bundle's model, or the directory of another model.
        dataset: the labelled data, in any form that `load_split` accepts.
        label_codes: the class index of each value in the label files, from which the values of masks are derived.
        orientation: the axis codes of volumes whose header has none.
        resume: the directory of a run to resume. Only its length can then change.
        teacher: the directory of a model to distill, or several directories for an ensemble.
        install: True, False or "auto". The default is what a resumed run was given, True in MONAI Label, or "auto".
    """
    classes = catalog.read_class_names(Path(bundle_root))
    components = describe_custom_components(context.config, "train")
    changes = {key: value for key, value in rename_keys(changes or {}, RECIPE_KEYS).items() if value is not None}
    if resume is None:
        parent_dir = _parse_path_or_flag(finetune)
        options = RunOptions(
            dataset=None,
            pretrained=_parse_path_or_flag(pretrained),
            finetune=str(Path(bundle_root, "models")) if parent_dir is True else parent_dir,
            install=has_checkpoint_loader(context) or "auto",
        )
        parent = load_model(str(options.finetune)).metadata if options.finetune else None
        metadata = _create_metadata(classes, components, presets, preset, changes, network_args or {}, seed, parent)
        metadata = metadata.model_copy(update={"label_values": derive_label_values(label_codes or {}, len(classes))})
    else:
        metadata, options = _read_run(Path(resume))
        if teacher and not options.teacher:
            raise UserError(f"The run in {resume} has no teacher. Only its length can change.")
        requested = {"preset": preset, "seed": seed, **changes, **(network_args or {})}
        metadata = _update_resumed_metadata(Path(resume), metadata, classes, components, requested)
    check_config_modality(metadata.recipe.preprocessing, context.config["modality"])

    given_options = {
        "dataset": _make_paths_absolute(dataset),
        "teacher": _make_paths_absolute(teacher),
        "install": install if install in (None, "auto") else parse_flag("install", install),
        "orientation": orientation,
    }
    options = replace(options, **{key: value for key, value in given_options.items() if value is not None})
    teacher_model = load_models(options.teacher) if options.teacher else None
    if teacher_model:
        metadata = merge_teacher_fingerprints(metadata, teacher_model.metadata)
    split_source = options.dataset
    if resume is not None and not dataset and split_source and exists(split_path := Path(resume, SPLIT_FILE)):
        split_source = StoredSplit(split_source, split_path.absolute())
    return RunConfig(metadata, options, split_source, teacher_model)


def resolve_recipe(
    presets: Mapping[str, Any],
    preset: str,
    changes: Mapping[str, Any],
    network_args: Mapping[str, Any],
    parent: ModelMetadata | None = None,
    is_same_task: bool = True,
) -> Recipe:
    """Return the recipe of a new run. The arguments are those of `resolve_run_config`.

    Args:
        parent: the metadata of the model to fine-tune, if any.
        is_same_task: whether the run has the classes of `parent`. If not, it inherits only the network.
    """
    if parent is not None:
        values = _derive_finetuning_recipe(presets, parent, is_same_task)
    elif preset in presets:
        values = upgrade_recipe(presets[preset])
    else:
        raise create_unknown_name_error("preset", preset, presets)
    values["network"] = dict(network_args) if "name" in network_args else {**values["network"], **network_args}
    return _apply_changes(values, changes)


def _create_metadata(
    classes: tuple[str, ...],
    components: Components,
    presets: Mapping[str, Any],
    preset: str | None,
    changes: Mapping[str, Any],
    network_args: Mapping[str, Any],
    seed: int | None,
    parent: ModelMetadata | None,
) -> ModelMetadata:
    if parent is not None:
        if preset not in (None, parent.preset):
            raise UserError(
                f"The model to fine-tune has the preset {parent.preset!r}, not {preset!r}. "
                "Leave out `--preset`, or add `--finetune False`."
            )
        required_keys = [key for key in REQUIRED_COMPONENTS if key in parent.components]
        check_components_match(parent.components, components, required_keys, "The model to fine-tune")
    preset = parent.preset if parent else preset or "compact"
    if "network" in components:
        network_args = {"name": CUSTOM}
    is_same_task = parent is None or parent.classes == classes
    values = {
        "classes": classes,
        "preset": preset,
        "recipe": resolve_recipe(presets, preset, changes, network_args, parent, is_same_task),
        "seed": seed or 0,
        "components": components,
        "trained_on": parent.trained_on if parent else (),
    }
    return ModelMetadata.parse_values(values, "The options")


def _derive_finetuning_recipe(presets: Mapping[str, Any], parent: ModelMetadata, is_same_task: bool) -> dict[str, Any]:
    values = parent.recipe.model_dump()
    preset_recipe = Recipe.parse_values(presets.get(parent.preset, values), f"The preset {parent.preset}")
    if is_same_task:
        values |= {key: getattr(preset_recipe, key) for key in ("loss", "optimizer") if values[key] == CUSTOM}
        values["learning_rate"] = preset_recipe.learning_rate * FINETUNE_LR_SCALE
        values["warmup_fraction"] = FINETUNE_WARMUP_FRACTION
    else:
        values = preset_recipe.model_dump() | {"network": values["network"]}
        if not preset_recipe.sigmoid_output:
            values["network"].pop("presence", None)
    return values | {"epochs": preset_recipe.epochs, "minutes": None}


def _apply_changes(values: Mapping[str, Any], changes: Mapping[str, Any]) -> Recipe:
    """Return the recipe with `changes`. A length in one unit removes the recipe's limit in the other."""
    no_limits = dict.fromkeys(_LENGTH_KEYS) if changes.keys() & _LENGTH_KEYS else {}
    return Recipe.parse_values({**values, **no_limits, **changes}, "The options")


def _read_run(run_dir: Path) -> tuple[ModelMetadata, RunOptions]:
    if not exists(run_dir / RUN_FILE):
        raise InputError(run_dir, f"has no {RUN_FILE}, so no run has started there. Leave out `--resume`.")
    with wrap_read_errors(run_dir / RUN_FILE, "a run's settings"):
        stored = read_json(run_dir / RUN_FILE)
        metadata = ModelMetadata.parse_values(stored.pop("record"), run_dir / RUN_FILE)
        if "install" not in stored and exists(run_dir / CONFIG_FILE):  # before 0.3.0, only the config held it
            is_disabled = str(read_json(run_dir / CONFIG_FILE).get("install")).lower() in ("false", "0")
            stored["install"] = False if is_disabled else "auto"
        return metadata, RunOptions(**stored)


def _update_resumed_metadata(
    run_dir: Path,
    metadata: ModelMetadata,
    classes: tuple[str, ...],
    components: Components,
    requested: Mapping[str, Any],
) -> ModelMetadata:
    """Return `metadata` with the `requested` length. Any other requested value must equal the stored one."""
    if metadata.classes != classes:
        raise InputError(run_dir, "is a run of another bundle: it has other classes.")
    check_components_match(metadata.components, components, _RESUME_COMPONENTS, f"The run in {run_dir}")
    values = metadata.recipe.model_dump()
    length = {key: requested[key] for key in _LENGTH_KEYS if key in requested}
    stored = {"preset": metadata.preset, "seed": metadata.seed, **values, **metadata.recipe.network}
    for key, value in requested.items():
        if key in length or value is None:
            continue
        if key in values:  # compared in validated form, since a nested value may omit defaults or use former keys
            value = Recipe.parse_values(values | {key: value}, "The options").model_dump()[key]
        if _convert_to_list(stored.get(key)) != _convert_to_list(value):
            raise UserError(f"The run in {run_dir} has {key} {stored.get(key)}. Only its length can change.")
    return metadata.model_copy(update={"recipe": _apply_changes(values, length)})


def _convert_to_list(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _make_paths_absolute(dataset: Any, is_path: bool = True) -> Any:
    """Return a directory, a list of sites or a list of cases with paths that are valid from any working directory."""
    if isinstance(dataset, Mapping):
        is_case = "image" in dataset
        return {
            key: _make_paths_absolute(value, not is_case or key in ("image", "label")) for key, value in dataset.items()
        }
    if isinstance(dataset, list | tuple):
        return [_make_paths_absolute(entry, is_path) for entry in dataset]
    return Path(dataset).absolute() if is_path and isinstance(dataset, str | Path) else dataset


def _parse_path_or_flag(value: Any) -> bool | str:
    if str(value).lower() in FLAG_VALUES:
        return FLAG_VALUES[str(value).lower()]
    path = Path(str(value)).expanduser().absolute()
    if not exists(path):
        raise InputError(path, "does not exist.")
    return str(path)
